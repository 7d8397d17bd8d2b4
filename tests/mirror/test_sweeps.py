"""Sweeps that machines divide through the store."""

import json
import shutil
from pathlib import Path

import pytest

import runner
from runner.mirror.lease import Lease
from runner.mirror.store import open_store
from runner.rundir.provenance import read_attempts
from runner.sweep.mirrored_study import MirroredStudy
from runner.sweep.study import Study
from tests.mirror.machines import on, only_run, train

SEARCH = ["hydra/sweeper=search", "optimizer.lr=interval(0.001,0.1)", "train.eval_every=3"]


def scores(rows):
    return [(row["id"], row["step"], row["reason"], row["metrics"]) for row in rows]


def test_a_grid_skips_what_another_machine_has_and_takes_over_what_it_leaves(s3, monkeypatch):
    train("a", s3.url, "seed=0", "run.pause_at=4")
    held = only_run(s3.url)
    lease = Lease.take(held, held.read(), 600, "machine a", wait=True)
    train("a", s3.url, "seed=1")

    def release_once_the_last_trial_is_done(request):
        if any(run["seed"] == 2 for run in map(json.loads, map(Path.read_text, Path().glob("b/*/.config.json")))):
            s3.fault = None
            lease.release()

    s3.fault = release_once_the_last_trial_is_done
    rows = runner.multirun(on("b", s3.url, "seed=0,1,2"))
    assert [[attempt["step"] for attempt in read_attempts(row["dir"])] for row in rows] == [[0, 4], [0], [0]]
    assert scores(rows) == scores(runner.multirun(on("unbroken", None, "seed=0,1,2")))


def test_a_search_goes_on_from_the_store_as_if_it_had_stayed_on_one_machine(s3):
    pytest.importorskip("optuna")
    runner.multirun(on("a", s3.url, *SEARCH, "hydra.sweeper.n_trials=3"))
    shutil.rmtree("a")
    moved = runner.multirun(on("b", s3.url, *SEARCH, "hydra.sweeper.n_trials=5"))
    assert scores(moved) == scores(runner.multirun(on("unbroken", None, *SEARCH, "hydra.sweeper.n_trials=5")))
    assert "pruned" in [row["reason"] for row in moved[:3]]
    assert all(len(read_attempts(row["dir"])) == 1 for row in moved)


def entry(value):
    return {"values": {"x": value}, "state": "open", "cost": None, "rungs": {}}


def study_on(machine, url):
    return MirroredStudy(Path(machine, ".sweeps/search-0/study.json"), {}, url)


def test_two_machines_that_change_a_study_at_once_lose_neither_change(s3):
    open_store(s3.url).check_writable()
    first, second = study_on("a", s3.url), study_on("b", s3.url)
    interruptions = [lambda: second.update(lambda trials: trials.append(entry("b")))]

    def change(trials):
        while interruptions:
            interruptions.pop()()
        trials.append(entry("a"))

    first.update(change)
    assert first.trials() == second.trials() == [entry("b"), entry("a")]


def test_a_local_study_that_differs_is_kept_aside(s3, caplog):
    first, second = study_on("a", s3.url), study_on("b", s3.url)
    first.update(lambda trials: trials.append(entry("shared")))
    Study(first.path, {}).update(lambda trials: trials.append(entry("offline")))
    second.update(lambda trials: trials.append(entry("online")))
    assert first.trials() == [entry("shared"), entry("online")]
    assert "offline" in Path("a/.sweeps/search-0.old-1/study.json").read_text()
    assert "has other trials" in caplog.text
    first.restart()
    assert second.trials() == []


def test_a_search_that_has_gone_on_without_the_mirror_is_uploaded_when_it_is_read(s3):
    first = study_on("a", s3.url)
    for count in 1, 2:
        Study(first.path, {}).update(lambda trials: trials.append(entry("offline")))
        assert first.trials() == study_on("b", s3.url).trials() == [entry("offline")] * count
