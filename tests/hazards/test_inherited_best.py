"""Branches whose best weights are still their source's."""

from pathlib import Path

import pytest

import runner
from tests.resuming import SMALL, train

pytestmark = pytest.mark.usefixtures("project")

JOB = [*SMALL, "train.eval_every=4"]
NOTE = "No step of this run has done better than step 8 of its init.source"


@pytest.fixture
def source():
    return train(*JOB, "train.max_steps=8")


def branch(source, *overrides, step=8):
    start = [f"init.source={source['dir']}", f"init.step={step}", "init.parts=all"]
    return [*JOB, "train.max_steps=16", *start, *overrides]


def test_the_command_says_so_each_time_and_only_for_such_a_branch(cli, source):
    for _ in range(2):
        assert NOTE in cli(*branch(source, "optimizer.lr=5")).err
        assert NOTE not in cli(*branch(source)).err
    assert NOTE not in cli(*branch(source, "optimizer.lr=5", "init.parts=[model,optimizer,progress]")).err
    assert NOTE in cli(*branch(source, "optimizer.lr=5", "init.parts=[model,best]")).err
    assert NOTE not in cli(*branch(source, "train.max_steps=8", "init.parts=[model,best]")).err


def test_it_does_without_the_sources_result(cli, source):
    Path(source["dir"], "result.json").unlink()
    assert NOTE in cli(*branch(source, "optimizer.lr=5")).err


def test_a_sweep_without_the_source_predicts_with_the_best_weights_though_they_are_inherited(cli, source):
    board = cli("-m", *branch(source, "optimizer.lr=5", "run.root=branches", step="0,8")).out
    best, other = runner.list_runs("branches")
    assert (best.get("has_sources_best"), other.get("has_sources_best")) == (True, None)
    assert f"predict {best['dir']} " in board


def test_evaluate_says_so_for_the_best_weights_alone(cli, source):
    run = train(*branch(source, "optimizer.lr=5"))["dir"]
    assert [NOTE in cli("evaluate", run, *step).err for step in ([], ["--step=16"])] == [True, False]


def test_a_sweep_names_them_and_calls_none_of_their_configs_the_best(cli, source):
    board = cli("-m", *branch(source, "optimizer.lr=5,3")).out
    assert "The scores of #1, #2 are of weights from init.source" in board
    assert "Run the best config" not in board


def test_the_source_ranks_above_the_branches_that_repeat_its_score(cli, source):
    train(*branch(source, "optimizer.lr=5", "name=a"))
    first, second = runner.list_runs()
    assert (first["dir"], "has_sources_best" in first, second["has_sources_best"]) == (source["dir"], False, True)
    assert [line.rpartition(",")[2] for line in cli("list", "--csv").out.split()] == [
        "has_sources_best",
        "false",
        "true",
    ]


@pytest.mark.parametrize(("below", "renamed"), [("", False), ("/checkpoints/step-000000008", False), ("", True)])
def test_a_branch_of_the_best_seed_does_not_beat_the_mean_of_its_sources_config(cli, monkeypatch, below, renamed):
    best = min(
        (train(*JOB, "train.max_steps=8", f"seed={seed}") for seed in (0, 1)),
        key=lambda run: run["metrics"]["val/loss"],
    )
    train(*branch({"dir": best["dir"] + below}, "optimizer.lr=5"))
    if renamed:
        Path(best["dir"]).rename("outputs/winner")
    monkeypatch.chdir("outputs")
    command = cli("list", ".").out.partition("Run the best config:")[2]
    assert ("train.max_steps=8" in command, "init.source" in command) == (True, False)
