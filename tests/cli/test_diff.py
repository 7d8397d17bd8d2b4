import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scripts.make_fixture import FIXTURES
from tests.experiment.test_changes import CODED, COUNTER, TABLE, write_code, write_table
from tests.resuming import SMALL, train
from tests.runs import ENV, directory

pytestmark = pytest.mark.usefixtures("project")


def diff(cli, a, b):
    shown = cli("diff", directory(a), directory(b))
    assert (shown.status, shown.err) == (0, "")
    return shown.out.partition("\n\n")[2]


def test_config_code_data_and_versions_are_shown(cli):
    config = [*TABLE, *CODED, "run.resume=fork"]
    write_table(40), write_code(f"{COUNTER}RATE = 1\n")
    a = train(*config)
    write_table(41), write_code(f"{COUNTER}RATE = 2  # \x1b[2J\n")
    b = directory(train(*config, "seed=1"))
    provenance = json.loads((b / "provenance.json").read_text())
    versions = provenance["attempts"][0]["versions"]
    numpy, versions["numpy"] = versions["numpy"], "1.0"
    (b / "provenance.json").write_text(json.dumps(provenance))
    config, code, data, libraries = diff(cli, a, b).split("\n\n")
    assert config == "Config:\n  seed: 0 -> 1"
    assert "--- A/mine.py\n+++ B/mine.py\n" in code
    assert code.endswith("\n-RATE = 1\n+RATE = 2  # \\x1b[2J")
    assert (data, libraries) == ("Data and other inputs:\n  a.csv differs.", f"Versions:\n  numpy: {numpy} -> 1.0\n")


def test_equal_runs_are_said_to_be_equal_and_a_comment_to_be_no_change(cli):
    write_code(COUNTER)
    a, b = train(*CODED), train(*CODED, "run.root=other", "name=other")
    assert diff(cli, a, b) == "Nothing differs in config, code, data or library versions.\n"
    write_code(f"# Hello.{COUNTER}")
    assert "mine.py differs only in comments" in diff(cli, a, train(*CODED, "run.root=third"))


def test_patterns_that_match_more_than_two_runs_are_named_as_the_mistake(cli):
    refused = cli("diff", "a-1", "b-2", "b-2.old-1")
    assert (refused.status, "two runs, but got a-1, b-2, b-2.old-1." in refused.err) == (2, True)


def test_a_file_that_the_code_opened_by_itself_is_named(cli):
    net = "def net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Dropout(float(open('p').read())))"
    Path("reads.py").write_text(f"from torch import nn\n{net}")
    runs = []
    for rate in "0.1", "0.2":
        Path("p").write_text(rate)
        time.sleep(0.05)  # A file that changes while a run is built counts as that run's output.
        runs.append(train(*SMALL[2:], "model._target_=reads.net", f"run.root=with{rate}"))
    assert diff(cli, *runs) == "Used, but no part of the version:\n  p differs.\n"


def test_a_parent_that_went_on_and_a_resume_under_other_code_are_shown(cli):
    parent = directory(train(*SMALL, "run.pause_at=10"))
    config = [*CODED, f"init.source={parent}"]
    write_code(COUNTER)
    a = train(*config)
    train(*SMALL), train(*config, "run.root=b", "run.pause_at=5")
    write_code(f"{COUNTER}FIXED = True\n")
    shown = diff(cli, a, train(*config, "run.root=b"))
    assert f"init.source: {parent} at step 10 (hash" in shown
    assert f"-> {parent} at step 30 (hash" in shown
    assert "B, at step 5: mine.py has changed." in shown


def test_what_release_1_did_not_keep_or_a_run_has_lost_is_named(cli, project):
    write_code(COUNTER)
    a = directory(train(*CODED))
    old = Path(shutil.copytree(next(FIXTURES.glob("format-1/runs/*")), "old"))
    assert "Nothing differs in config" in diff(cli, old, old)
    assert "  rows.csv is only in A." in diff(cli, old, a)
    (old / "fingerprints.json").write_text(json.dumps({"data": {}, "code": {"mine.py": "0" * 64}}))
    assert "mine.py differs. Its lines cannot be shown, since there is no intact copy in A." in diff(cli, old, a)
    (old / "fingerprints.json").unlink()
    assert "Not compared:\n  Code and data: B has no intact fingerprints.json." in diff(cli, a, old)
    refused = cli("diff", a, project)
    assert (refused.status, "is not a run's directory" in refused.err) == (2, True)


def test_it_imports_neither_torch_nor_the_runs_code():
    write_code(COUNTER)
    run = directory(train(*CODED))
    code = "import sys; from runner.cli.main import main; print(main(['diff', '..', '..']), *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], env=ENV, cwd=run / "code", text=True).splitlines()
    status, *modules = words[-1].split()
    assert (status, {"torch", "numpy", "hydra", "mine"} & set(modules)) == ("0", set())


def test_data_under_another_name_is_said_to_be_the_same_only_if_it_is(cli):
    write_table(40)
    shutil.copy("a.csv", "e.csv")
    job = [*TABLE, "train.max_steps=1"]
    a, b = train(*job), train(*job, "data.path=e.csv")
    assert "A's a.csv and B's e.csv have the same content." in diff(cli, a, b)
    write_table(41)
    shown = diff(cli, train(*job, "run.root=later"), b)
    assert ("same content" in shown, "A's a.csv and B's e.csv have different content." in shown) == (False, True)


def test_two_folders_of_data_are_compared_file_by_file(cli):
    for folder, rows in ("old", 40), ("new", 41):
        Path(folder).mkdir()
        for name, count in ("same.csv", 40), ("grown.csv", rows):
            write_table(count)
            shutil.copy("a.csv", Path(folder, name))
    a, b = (train(*TABLE, "train.max_steps=1", f"data.path={folder}") for folder in ("old", "new"))
    assert "A's old and B's new have different content: grown.csv differs." in diff(cli, a, b)


def test_a_key_that_is_left_out_of_the_id_is_shown_with_its_default(cli):
    source = directory(train(*SMALL))
    a, b = (train(*SMALL, f"init.source={source}", *step) for step in ([], ["init.step=2"]))
    assert diff(cli, a, b).startswith("Config:\n  init.step: null -> 2\n")
