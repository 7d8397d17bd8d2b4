"""`runner.multirun` and `runner.list_runs`."""

import json
import os
import signal
from pathlib import Path

import pytest

import runner
from tests.editing import write
from tests.runs import assert_same_run

SMALL = ["model.width=4", "model.depth=1", "train.batch_size=256", "train.epochs=1"]


def test_multirun_returns_each_trial_and_list_runs_ranks_them(cli):
    trials = runner.multirun([*SMALL, "optimizer=sgd", "optimizer.lr=1e-5,1e30,0.1"])
    assert [trial.pop("params") for trial in trials] == [{"optimizer.lr": lr} for lr in (1e-5, 1e30, 0.1)]
    assert [trial["status"] for trial in trials] == ["finished", "failed", "finished"]
    assert "diverged" in trials[1]["error"]
    assert (
        runner.list_runs(Path("outputs")) == [trials[2], trials[0], trials[1]] == json.loads(cli("list", "--json").out)
    )
    assert runner.list_runs(sort="test/accuracy")[-1] == trials[1]


def test_a_search_returns_the_values_that_it_tried(project):
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=1", "optimizer.lr=interval(0.01,0.1)"]
    (trial,) = runner.multirun([*SMALL, *search])
    assert 0.01 <= trial["params"]["optimizer.lr"] <= 0.1
    assert trial["status"] == "finished"


def test_a_trial_that_exits_fails_alone_and_a_mistake_raises(project):
    write({"leave.py": "import sys\ndef leave(run):\n    if run.config.seed: sys.exit(3)"})
    trials = runner.multirun([*SMALL, "callbacks=[{_target_:leave.leave}]", "seed=1,0"])
    assert [(trial["state"], trial.get("error")) for trial in trials] == [
        ("failed", "SystemExit: 3"),
        ("finished", None),
    ]
    with pytest.raises(runner.UsageError, match=r"train\.epoch: there is no such key"):
        runner.multirun(["train.epoch=1,2"])
    with pytest.raises(TypeError, match="must be a list"):
        runner.multirun("seed=0,1")


def test_an_interrupted_sweep_saves_and_continues(project):
    code = f"import os\ndef stop(run):\n    if run.step == 2 and not os.path.exists('go'): os.kill({os.getpid()}, 2)"
    write({"stop.py": code})
    sweep, handler = [*SMALL, "callbacks=[{_target_:stop.stop}]", "seed=0,1"], signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        runner.multirun(sweep)
    assert signal.getsignal(signal.SIGINT) is handler
    assert [(run["state"], run["step"]) for run in runner.list_runs()] == [("paused", 2)]
    Path("go").touch()
    assert_same_run(runner.multirun(sweep)[0], runner.multirun([*sweep, "run.root=unbroken"])[0])
