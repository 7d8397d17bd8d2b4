import os
import shutil
from pathlib import Path

import pytest

from runner.rundir import file_hashes
from runner.rundir.file_hashes import fingerprint_data


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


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
    for name, target in {"itself": "itself", "nowhere": "gone", "through": "../a.csv/inside"}.items():
        Path("images", name).symlink_to(target)
    assert fingerprint_data(["a.csv", "images", "absent"]) == before


@pytest.mark.parametrize("many", [1, 1000])
def test_any_change_in_a_folder_shows(monkeypatch, many):
    monkeypatch.setattr(file_hashes, "MANY_FILES", many)
    write({"d/cat/1": "a", "d/dog/2": "b"})
    seen = [fingerprint_data(["d"])]
    for change in (lambda: write({"d/cat/1": "c"}), lambda: os.rename("d/cat/1", "d/dog/1"), Path("d/dog/2").unlink):
        change()
        assert fingerprint_data(["d"]) not in seen
        seen.append(fingerprint_data(["d"]))


def test_large_data_is_read_once_even_by_another_process(monkeypatch):
    reads, hash_file = [], file_hashes._hash_file
    monkeypatch.setattr(file_hashes, "_hash_file", lambda path: reads.append(path) or hash_file(path))
    monkeypatch.setattr(file_hashes, "MIN_CACHE_AGE_SECONDS", 0)
    monkeypatch.setattr(file_hashes, "MANY_BYTES", 3)
    write({"small": "1", "large": "12345"})
    first = fingerprint_data(["small", "large"])
    assert fingerprint_data(["small", "large"]) == first
    monkeypatch.setattr(file_hashes, "_memory_cache", {})
    assert fingerprint_data(["small", "large"]) == first
    assert reads == ["small", "large", "small"]
    write({"large": "123456"})
    assert fingerprint_data(["large"])["large"] != first["large"]
