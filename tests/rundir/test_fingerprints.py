import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

from runner import atomic
from runner.errors import UsageError
from runner.rundir import fingerprints
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import check_fingerprints, fingerprint_code, fingerprint_data

DATA, CODE = {"a.csv": "1", "images": {"cat/1.png": "2"}}, {"net.py": "3"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def run():
    run = RunDirectory("run")
    run.path.mkdir()
    check_fingerprints(run, DATA, CODE, finished=False, force=False)
    (run.checkpoints / "step-01").mkdir(parents=True)
    return run


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_a_copied_project_matches_whatever_junk_it_gathers(tmp_path, monkeypatch):
    write({"a.csv": "1", "images/cat/1.png": "2"})
    before = fingerprint_data(["./a.csv", "images/", "absent"])
    assert before["absent"] is None
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "copy"))
    write(dict.fromkeys(["images/.DS_Store", "images/Thumbs.db", "images/out/.lock", "images/out/run.log"], ""))
    Path("images/cat/circle").symlink_to("..")
    assert fingerprint_data(["a.csv", "images", "absent"]) == before


@pytest.mark.parametrize("many", [1, 1000])
def test_any_change_in_a_folder_shows(monkeypatch, many):
    monkeypatch.setattr(fingerprints, "MANY_FILES", many)
    write({"d/cat/1": "a", "d/dog/2": "b"})
    seen = [fingerprint_data(["d"])]
    for change in (lambda: write({"d/cat/1": "c"}), lambda: os.rename("d/cat/1", "d/dog/1"), Path("d/dog/2").unlink):
        change()
        assert fingerprint_data(["d"]) not in seen
        seen.append(fingerprint_data(["d"]))


def test_large_data_is_read_once_even_by_another_process(monkeypatch):
    reads, hash_file = [], fingerprints._hash_file
    monkeypatch.setattr(fingerprints, "_hash_file", lambda path: reads.append(path) or hash_file(path))
    monkeypatch.setattr(fingerprints, "MIN_CACHE_AGE_SECONDS", 0)
    monkeypatch.setattr(fingerprints, "MANY_BYTES", 3)
    write({"small": "1", "large": "12345"})
    first = fingerprint_data(["small", "large"])
    assert fingerprint_data(["small", "large"]) == first
    monkeypatch.setattr(fingerprints, "_memory_cache", {})
    assert fingerprint_data(["small", "large"]) == first
    assert reads == ["small", "large", "small"]
    write({"large": "123456"})
    assert fingerprint_data(["large"])["large"] != first["large"]


def test_the_users_code_and_its_imports_are_found_without_running_them():
    write(
        {
            "mine/__init__.py": "raise SystemExit",
            "mine/net.py": "import os, numpy.linalg\nfrom . import blocks\ndef f():\n    from .deep.act import relu",
            "mine/blocks.py": "import helper\nfrom runner.task import Loss\nfrom mine.net import *",
            "mine/deep/act.py": "from ..broken import x",
            "mine/broken.py": "def (",
            "mine/unused.py": "",
            "helper.py": "a = 1\n",
        }
    )
    names = ["mine.net.Net.build", "torch.nn.Linear", "runner.task.Loss", "nowhere.Thing", "no name"]
    found = fingerprint_code(names)
    assert list(found) == [
        "helper.py",
        *(f"mine/{name}.py" for name in ("__init__", "blocks", "broken", "deep/act", "net")),
    ]
    assert "mine" not in sys.modules
    Path("helper.py").write_bytes(b"a = 1\r\n")
    assert fingerprint_code(names) == found
    write({"helper.py": "a = 2\n"})
    assert fingerprint_code(names) != found


@pytest.mark.parametrize(
    ("data", "code", "finished", "named"),
    [
        (DATA | {"a.csv": "x"}, CODE, False, "a.csv has changed"),
        (DATA | {"a.csv": None}, CODE, False, "a.csv is gone"),
        (DATA | {"images": {"cat/2.png": "2"}}, CODE, True, "images/cat/1.png is gone, images/cat/2.png is new"),
        (DATA, {"net.py": "x"}, True, "net.py has changed"),
    ],
)
def test_changes_are_refused_until_forced(run, data, code, finished, named):
    for _ in range(2):
        with pytest.raises(UsageError, match=f"{named}.*run.resume=force.*run.resume=restart"):
            check_fingerprints(run, data, code, finished=finished, force=False)
    check_fingerprints(run, data, code, finished=finished, force=True)
    if "a.csv is gone" not in named:
        check_fingerprints(run, data, code, finished=finished, force=False)


def test_changed_code_under_an_unfinished_run_is_warned_of_once(run, caplog):
    check_fingerprints(run, DATA, {"net.py": "x"}, finished=False, force=False)
    check_fingerprints(run, DATA, {"net.py": "x"}, finished=True, force=False)
    (message,) = caplog.messages
    assert all(part in message for part in ("net.py has changed", "run.resume=force", "run.resume=restart"))


def test_a_finished_run_outlives_its_data_and_needs_no_write_access(run, caplog, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(atomic, "write_text", refuse)
    check_fingerprints(run, DATA | {"a.csv": None}, CODE, finished=True, force=False)
    assert "a.csv is gone" in caplog.text
    check_fingerprints(run, DATA | {"a.csv": "x"}, CODE, finished=True, force=True)


def test_data_may_change_until_something_is_trained_on_it_and_may_be_downloaded(caplog):
    os.mkdir("run")
    check_fingerprints("run", {"a.csv": "bad", "download": None}, {}, finished=False, force=False)
    check_fingerprints("run", {"a.csv": "fixed", "download": None}, {}, finished=False, force=False)
    os.makedirs("run/checkpoints/step-01")
    check_fingerprints("run", {"a.csv": "fixed", "download": "1"}, {}, finished=False, force=False)
    assert not caplog.records
    with pytest.raises(UsageError, match="download has changed"):
        check_fingerprints("run", {"a.csv": "fixed", "download": "2"}, {}, finished=False, force=False)
