import json
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

from runner.sweep.space import Choice, Interval, propose
from runner.train.reporter import Reporter
from tests.runs import assert_same_run, result
from tests.sweep.sweep_helpers import (
    assert_same_runs,
    exit_code,
    kill_before_write,
    runs,
    starts,
    states,
    study,
    trials,
)

pytest.importorskip("optuna")


@pytest.fixture
def search(small):
    space = ["optimizer.lr=tag(log,interval(1e-4,1e-1))", "model.width=8,16"]
    halving = ["train.eval_every=2", "hydra.sweeper.prune_at=[0.25,0.5]"]
    return lambda count, *more: [
        *small,
        "hydra/sweeper=search",
        f"hydra.sweeper.n_trials={count}",
        *space,
        *halving,
        *more,
    ]


def test_killed_at_random_instants_and_extended_it_ends_as_an_unbroken_search(cli, search, spawn):
    rng = random.Random(0)
    for _ in range(5):
        assert exit_code(spawn(*search(9), first=kill_before_write(rng.randrange(8, 30)))) == -signal.SIGKILL
    assert cli(*search(9)).status == cli(*search(11)).status == cli(*search(11, "run.root=unbroken")).status == 0
    assert trials() == trials("unbroken")
    assert len(trials()) == 11
    assert {trial["state"] for trial in trials()} == {"finished", "pruned"}
    assert_same_runs("outputs", "unbroken")


def test_cut_off_between_its_last_checkpoint_and_its_result_a_pruned_trial_takes_no_further_step(
    cli, search, monkeypatch
):
    def cut(self, status, reason, scores, real=Reporter.finish):
        if reason == "pruned":
            raise KeyboardInterrupt
        return real(self, status, reason, scores)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Reporter, "finish", cut)
        cli(*search(3))
    assert cli(*search(3)).status == cli(*search(3, "run.root=unbroken")).status == 0
    assert_same_runs("outputs", "unbroken")


def test_a_pruned_trial_whose_outcome_the_study_still_lacks_is_not_started_again(cli, search):
    cli(*search(3))
    recorded, started, stored = trials(), starts(), json.loads(study().read_text())
    next(trial for trial in stored["trials"] if trial["state"] == "pruned")["state"] = "open"
    study().write_text(json.dumps(stored))
    assert cli(*search(3)).status == 0
    assert (trials(), starts()) == (recorded, started)


def test_a_pruned_trial_can_be_finished_alone_and_the_study_stays_as_it_was(cli, search, small):
    cli(*search(3))
    before = trials()
    pruned = next(trial for trial in before if trial["state"] == "pruned")
    path = runs()[pruned["run"]]
    assert (result(path)["status"], result(path)["reason"], result(path)["step"]) == ("paused", "pruned", 2)
    alone = [small[1], "train.eval_every=2", *(f"{key}={value}" for key, value in pruned["values"].items())]
    assert cli(*alone).status == cli(*alone, "run.root=alone").status == 0
    assert_same_run(path, runs("alone")[path.name])
    count = len(starts())
    assert cli(*search(3)).status == 0
    assert (trials(), len(starts())) == (before, count)


def test_a_metric_for_which_higher_is_better_is_maximized(cli, search):
    cli(*search(3, "train.monitor=val/accuracy"))
    first, *later = (trial["rungs"]["0.25"] for trial in trials())
    assert trials()[0]["cost"] == -result(runs()[trials()[0]["run"]])["metrics"]["val/accuracy"]
    assert later[0]["go_on"] == (later[0]["cost"] <= first["cost"])


def test_a_paused_trial_pauses_the_search_and_restart_starts_it_over(cli, search):
    assert cli(*search(2, "run.pause_at=3")).status == 0
    assert states() == [("paused", "pause_at", 3)]
    cli(*search(2))
    before = trials()
    assert cli(*search(2, "run.resume=restart")).status == 0
    assert [start["step"] for start in starts()] == [0, 3, 0, 0, 0]
    assert trials() == before


def test_each_point_of_a_small_space_is_tried_once_and_a_failed_trial_counts(cli, small):
    Path("raise-1").touch()
    swept = cli(*small, "hydra/sweeper=search", "seed=range(3)", "hydra.sweeper.prune_at=[]")
    assert swept.status == 1
    assert "its 3 trials are all" in swept.err
    by_seed = {trial["values"]["seed"]: trial["state"] for trial in trials()}
    assert by_seed == {"0": "finished", "1": "failed", "2": "finished"}


def test_two_processes_share_one_search(search, spawn):
    assert [exit_code(process) for process in [spawn(*search(5), name=name) for name in "ab"]] == [0, 0]
    assert len(trials()) == len(runs()) == sum(start["step"] == 0 for start in starts()) == 5
    assert Path("a.out").read_text() == Path("b.out").read_text()


def test_a_study_of_format_1_resumes_and_a_newer_or_damaged_one_is_left_alone(cli, search):
    cli(*search(1))
    assert study().parent.name == "search-079ba2065751"
    rungs = {"0.25": {"step": 2, "cost": -1.0, "go_on": True}}
    stored = [
        {"values": {"optimizer.lr": "0.01", "model.width": "8"}, "state": "finished", "cost": -1.0, "rungs": rungs},
        {"values": {"optimizer.lr": "0.02", "model.width": "16"}, "state": "open", "cost": None, "rungs": {}},
    ]
    study().write_text(json.dumps({"format": 1, "trials": stored}))
    assert "Trial 2/2: pruned at step 2" in cli(*search(2)).err
    for text, message in (('{"format": 2}', "newer release"), ('{"format": 1, "tri', "is damaged")):
        study().write_text(text)
        assert message in cli(*search(2)).err
        assert study().read_text() == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=tag(log,interval(0,1))", "above 0"),
        ("optimizer.lr=interval(1,0)", "lower end first"),
        ("model.width=tag(log,range(8,64))", "goes with an interval"),
        ("train.epochs=interval(1,9)", "whole number"),
        ("optimizer=adam,sdg", "Did you mean 'sgd'?"),
        ("hydra.sweeper.keep=3", "hydra.sweeper.keep"),
        ("train.monitor=null", "one metric"),
    ],
)
def test_a_mistake_in_the_search_is_found_before_it_starts(cli, search, override, message):
    swept = cli(*search(2, override))
    assert swept.status == 2
    assert message in swept.err
    assert not Path("outputs").exists()


def test_without_optuna_it_says_what_to_install(cli, search, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "pip install '.[search]'" in cli(*search(2)).err


def test_proposals_stay_in_the_space_and_move_toward_low_cost():
    space = {"x": Interval(0.999, 0.9999), "n": Interval(1, 1000, log=True, whole=True), "c": Choice(["a", "b"])}
    past = []
    for _ in range(40):
        values = propose(space, past, seed=0)
        assert 0.999 <= float(values["x"]) <= 0.9999
        assert 1 <= int(values["n"]) <= 1000
        past.append({"values": values, "state": "finished", "cost": abs(float(values["x"]) - 0.9992), "rungs": {}})
    costs = [trial["cost"] for trial in past]
    assert sum(costs[-8:]) < sum(costs[:8]) / 2


def test_trials_are_pruned_by_a_metric_that_a_callback_logs_in_the_same_step(cli, search):
    Path("mine.py").write_text("def note(run):\n    run.log({'mine': -run.metrics.get('val/loss', 0)})")
    logged = ["callbacks=[{_target_:mine.note,event:after_validation}]", "train.monitor=mine", "run.root=logged"]
    assert cli(*search(6)).status == cli(*search(6, *logged)).status == 0
    assert [trial["rungs"] for trial in trials("logged")] == [trial["rungs"] for trial in trials()]


def test_a_pruned_run_that_was_deleted_is_trained_up_to_its_rung_even_after_a_stop(cli, search):
    cli(*search(3))
    path = runs()[next(trial["run"] for trial in trials() if trial["state"] == "pruned")]
    pruned = result(path)
    shutil.rmtree(path)
    assert cli(*search(3, "run.pause_at=1")).status == cli(*search(3)).status == 0
    assert result(path) == pruned


@pytest.mark.parametrize("is_search", [False, True])
def test_a_restart_that_stops_says_that_later_trials_keep_their_old_runs(cli, search, small, is_search):
    sweep, warning = search(2) if is_search else [*small, "seed=0,1"], "has reached only the trials that began"
    for has_old_runs in False, True:
        Path("term-0").touch()
        assert (warning in cli(*sweep, "run.resume=restart").err) == has_old_runs
        assert cli(*sweep).status == 0
    Path("term-1").touch()  # This is the grid's last trial, and none of the search's.
    assert warning not in cli(*sweep, "run.resume=restart").err
