"""Branches whose best weights are still their source's."""

import pytest

import runner
from tests.resuming import SMALL, train

pytestmark = pytest.mark.usefixtures("project")

JOB = [*SMALL, "train.eval_every=4"]
NOTE = "No step of this run has done better than step 8 of its init.source"


@pytest.fixture
def source():
    return train(*JOB, "train.max_steps=8")


def branch(source, *overrides):
    return [*JOB, "train.max_steps=16", f"init.source={source['dir']}", "init.step=8", "init.parts=all", *overrides]


def test_the_command_says_so_each_time_and_only_for_such_a_branch(cli, source):
    for _ in range(2):
        assert NOTE in cli(*branch(source, "optimizer.lr=5")).err
        assert NOTE not in cli(*branch(source)).err
    assert NOTE not in cli(*branch(source, "optimizer.lr=5", "init.parts=[model,optimizer,progress]")).err
    assert NOTE in cli(*branch(source, "optimizer.lr=5", "init.parts=[model,best]")).err
    assert NOTE not in cli(*branch(source, "train.max_steps=8", "init.parts=[model,best]")).err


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


def test_a_branch_of_the_best_seed_does_not_beat_the_mean_of_its_sources_config(cli):
    best = min(
        (train(*JOB, "train.max_steps=8", f"seed={seed}") for seed in (0, 1)),
        key=lambda run: run["metrics"]["val/loss"],
    )
    train(*branch(best, "optimizer.lr=5"))
    command = cli("list").out.partition("Run the best config:")[2]
    assert ("train.max_steps=8" in command, "init.source" in command) == (True, False)
