import json
import signal
import statistics
from pathlib import Path

import pytest

import runner
from tests.editing import forget_imports, write
from tests.runs import result, wait_until
from tests.sweep.sweep_helpers import assert_same_runs, exit_code, kill_before_write, runs, starts, study, trials

pytest.importorskip("optuna")


@pytest.fixture
def search(small):
    def arguments(count, *more):
        space = ["optimizer.lr=tag(log,interval(1e-4,1e-1))", "train.eval_every=2", "hydra.sweeper.prune_at=[0.25]"]
        return [*small, "hydra/sweeper=search", f"hydra.sweeper.n_trials={count}", *space, *more]

    return arguments


SEEDS = ("seed=0,1", "hydra.sweeper.mean_over=seed")


def test_a_point_costs_its_mean_a_pruned_one_trains_once_and_a_kill_changes_nothing(cli, search, spawn):
    unbroken = cli(*search(4, *SEEDS, "run.root=unbroken"))
    assert unbroken.status == 0
    points = trials("unbroken")
    assert {point["state"] for point in points} == {"finished", "pruned"}
    for point in points:
        if point["state"] == "pruned":
            assert point["repeats"][1] is None
            continue
        losses = [result(runs("unbroken")[run["run"]])["metrics"]["val/loss"] for run in point["repeats"]]
        assert len(set(losses)) == 2
        assert point["cost"] == statistics.fmean(losses)
        assert f"optimizer.lr={point['values']['optimizer.lr']}: mean val/loss {point['cost']:.4g}" in unbroken.err
    assert len(starts()) == sum(1 + (point["state"] == "finished") for point in points)

    assert exit_code(spawn(*search(4, *SEEDS), first=kill_before_write(27))) == -signal.SIGKILL
    assert [(point["state"], point["repeats"][1]) for point in trials()] == [("open", None)]
    assert cli(*search(4, "seed=1,0", "hydra.sweeper.mean_over=[seed]")).status == 0
    assert trials() == points
    assert_same_runs("outputs", "unbroken")


def test_folds_are_averaged_unasked_and_a_failed_run_fails_its_point_until_it_is_fixed(search):
    arguments = search(1, *SEEDS, "data.split.folds=2", "data.split.fold=range(2)", "train.monitor=val/accuracy")[1:]
    Path("raise-1").touch()
    assert [row["status"] for row in runner.multirun(arguments)] == ["finished", "failed"] * 2
    assert (trials()[0]["state"], trials()[0]["cost"]) == ("failed", None)
    Path("raise-1").unlink()
    rows = runner.multirun(arguments)
    assert [(row["params"]["data.split.fold"], row["params"]["seed"]) for row in rows] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert trials()[0]["cost"] == -statistics.fmean(row["metrics"]["val/accuracy"] for row in rows)


def test_a_run_that_another_worker_has_started_stops_when_the_first_is_pruned(cli, search, spawn):
    cli(*search(1, *SEEDS))
    stored = json.loads(study().read_text())
    stored["trials"][0]["rungs"]["0.25"]["cost"] = 0.0  # No later point can beat this.
    study().write_text(json.dumps(stored))
    # The first process holds the point's first run before its rung, until the second is under way with the other.
    hold = """
import time
from runner.sweep.halving import SuccessiveHalving
def on_start(self, runner):
    open("held", "w").close()
    while not os.path.exists("waiting-1"):
        time.sleep(0.01)
SuccessiveHalving.on_start = on_start
"""
    Path("wait-1").touch()
    first = spawn(*search(2, *SEEDS), name="first", first=hold)
    wait_until(Path("held").exists)
    second = spawn(*search(2, *SEEDS), name="second")
    wait_until(lambda: trials()[1]["state"] == "pruned")
    Path("waiting-1").unlink()
    assert exit_code(first) == exit_code(second) == 0
    assert sorted(run["step"] for run in map(result, runs().values()) if run["reason"] == "pruned") == [2, 6]


def test_a_search_without_a_mean_keeps_the_id_that_earlier_releases_gave_its_study(cli):
    space = ["optimizer.lr=interval(0.001,0.1)", "seed=0,1", "train.max_steps=1", "model.width=8"]
    done = cli("-m", "hydra/sweeper=search", "hydra.sweeper.n_trials=1", *space)
    assert study().parent.name == "search-dc9b733b0eb8"
    assert trials()[0].keys() == {"values", "state", "cost", "rungs", "run"}
    assert "To average over it, add hydra.sweeper.mean_over=seed" in done.err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("seed=0,1 hydra.sweeper.mean_over=sed", "Did you mean 'seed'"),
        ("hydra.sweeper.mean_over=optimizer.lr", "not an interval"),
        ("data.split.folds=2 data.split.fold=range(3)", "must be from 0 to 1, but is 2"),
    ],
)
def test_a_mistake_in_a_mean_shows_before_anything_trains(cli, search, more, message):
    done = cli(*search(2, *more.split()))
    assert (done.status, runs()) == (2, {})
    assert message in done.err


def test_a_mean_is_of_one_version_although_only_a_later_run_of_its_point_had_a_score(search):
    arguments = search(1, *SEEDS, "run.resume=fork", "model._target_=net.net")[1:]
    net = "from torch import nn\ndef net(width):\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.{}())"
    write({"net.py": net.format("Tanh"), "raise-0": ""})
    assert [row["status"] for row in runner.multirun(arguments)] == ["failed", "finished"]
    forget_imports()
    write({"net.py": net.format("Identity")})
    Path("raise-0").unlink()
    losses = [row["metrics"]["val/loss"] for row in runner.multirun(arguments)]
    studies = [json.loads(path.read_text()) for path in Path("outputs/.sweeps").glob("search-*/study.json")]
    assert {stored["trials"][0]["cost"] for stored in studies} == {None, statistics.fmean(losses)}
