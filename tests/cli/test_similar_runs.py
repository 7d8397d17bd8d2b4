import json
import shlex
from pathlib import Path

import pytest

from runner.cli.similar_runs import describe_similar_run
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import run_id
from runner.rundir.version import Version
from runner.user_code.snapshot import CodeSnapshot
from tests.editing import write


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(epochs=2, max_steps=None, lr=0.1, source=None):
    train, scheduler = {"epochs": epochs, "max_steps": max_steps}, {"lr": {"length": epochs}}
    return {"train": train, "optimizer": {"lr": lr}, "scheduler": scheduler, "init": {"source": source}}


def describe(config, overrides):
    return describe_similar_run("out", Version(config, CodeSnapshot(), [], lambda init: {}), overrides)


def finished(config):
    run = RunDirectory.find("out", "a", run_id(config))
    (run.checkpoints / "step-000000020").mkdir(parents=True)
    run.write_config(config)
    epochs = config["train"]["epochs"]
    run.write_result({"status": "finished", "step": 10 * epochs, "steps": 10 * epochs, "epoch": epochs})
    return run


def test_nothing_is_said_unless_another_run_is_nearly_identical():
    assert describe(config(), []) is None
    finished(config())
    assert describe(config(), []) is None
    assert describe(config() | {"model": dict.fromkeys("abcdef", 1)}, []) is None


def test_the_keys_that_differ_from_the_nearest_run_are_given():
    finished(config(epochs=9, lr=0.3))
    run = finished(config())
    note = describe(config(lr=0.2), [])
    assert note == f"This is a new run. It differs from {run} in:\n  optimizer.lr: 0.1 -> 0.2"


def test_a_larger_budget_gets_the_command_that_continues_the_longest_run():
    finished(config())
    run = finished(config(epochs=3))
    note = describe(config(epochs=4), ["name='a b'", "train.epochs=4", "init.parts=[model]"])
    assert "train.epochs: 3 -> 4" in note
    assert note.endswith(f"""python -m runner 'name='"'"'a b'"'"'' train.epochs=4 init.source={run} init.parts=all""")
    assert describe(config(epochs=4, source=f"./{run}"), []) is None


def test_a_fine_tuned_run_can_be_continued_although_its_source_is_nearly_identical():
    source = str(finished(config()))
    child = finished(config(source=source))
    assert f"init.source={child} " in describe(config(epochs=4, source=source), [])


@pytest.mark.parametrize(
    ("new", "continues"),
    [(config(max_steps=21), True), (config(max_steps=20), False), (config(1), False), (config(4, lr=0.2), False)],
)
def test_continuing_is_offered_only_if_the_budget_alone_grew(new, continues):
    finished(config())
    assert ("init.parts=all" in describe(new, [])) == continues


def test_the_command_that_continues_a_branch_starts_where_that_ended(cli):
    write({"alt/experiment/small.yaml": "# @package _global_\nmodel: {width: 8}\ntrain: {batch_size: 128}"})
    job = ["--config-dir", "alt", "experiment=small", "run.share=false"]
    source = cli(*job, "train.epochs=3").out.split()[-1]
    job += [f"init.source={source}", "init.step=25"]
    cli(*job, "train.epochs=1")
    command = cli(*job, "train.epochs=2").err.partition("from the beginning:\n")[2].splitlines()[0]
    assert cli(*shlex.split(command)[3:], "name=continued").status == 0
    (provenance,) = Path("outputs").glob("continued-*/provenance.json")
    assert json.loads(provenance.read_text())["attempts"][0]["step"] == 10


@pytest.mark.parametrize(("reason", "continues"), [("diverged", False), ("early_stop", True)])
def test_how_the_shorter_run_ended_decides_the_advice(reason, continues):
    run = finished(config())
    run.write_result(run.read_result() | {"reason": reason})
    note = describe(config(epochs=4), [])
    assert ("init.parts=all" in note, "raise train.patience" in note) == (continues, continues)


def test_a_fork_is_told_only_of_a_shorter_run():
    finished(config())
    versions = [Version(new, CodeSnapshot(), [], lambda init: {}) for new in (config(lr=0.2), config(epochs=4))]
    assert [bool(describe_similar_run("out", version, [], is_fork=True)) for version in versions] == [False, True]
