import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from runner.errors import RunError
from runner.state.checkpoints import Checkpoints
from scripts.crash_test import CONFIGS, outcome
from tests.resuming import SMALL, at_step, kill_at, train
from tests.runs import assert_same_run, directory, history, result

pytestmark = pytest.mark.usefixtures("project")

USERS = [*CONFIGS["workers, callback"].split(), "train.epochs=3", "run.workers=0"]


def unbroken(*overrides):
    return train(*overrides, "run.root=unbroken")


@pytest.mark.parametrize("name", ["everything", "accumulation, bf16", "CNN, crops, EMA"])
def test_a_run_that_is_killed_and_paused_ends_as_an_unbroken_one(name):
    config = [*CONFIGS[name].split(), "run.log_every=3"]
    expected = unbroken(*config, "run.workers=0")
    assert expected["reason"] == ("early_stop" if "patience" in CONFIGS[name] else "completed")
    kill_at(19, *config, "run.checkpoint.every_steps=7", "run.workers=2")
    assert train(*config, f"run.pause_at={expected['step'] - 11}", "run.workers=0")["status"] == "paused"
    resumed = train(*config, "run.workers=1")
    assert outcome(directory(resumed)) == outcome(directory(expected))


@pytest.mark.parametrize("step", [1, 9, 10, 11, 29])
def test_a_pause_before_at_or_after_an_epochs_edge_loses_and_repeats_nothing(step):
    paused = train(*SMALL, f"run.pause_at={step}")
    assert (paused["status"], paused["reason"], paused["step"]) == ("paused", "pause_at", step)
    assert_same_run(train(*SMALL, f"run.pause_at={step}"), unbroken(*SMALL))


def test_a_run_stopped_at_step_17_of_48_does_exactly_48():
    config, steps = [*SMALL, "train.max_steps=48"], []
    for _ in range(2):
        resumed = train(*config, "run.pause_at=17", callbacks=[lambda runner: steps.append(runner.step)])
    assert steps == list(range(1, 49))
    assert_same_run(resumed, unbroken(*config))


def test_a_kill_in_mid_epoch_leaves_each_row_seen_once_in_the_unbroken_order():
    class Watch:
        def __init__(self):
            self.rows = []

        def on_start(self, runner):
            runner.model.register_forward_pre_hook(self.see, with_kwargs=True)

        def see(self, module, arguments, named):
            (batch,) = arguments
            self.rows += batch["image"].flatten(1).tolist() if module.training else []

    config, whole, broken = [*SMALL, "train.epochs=1"], Watch(), Watch()
    train(*config, "run.root=unbroken", callbacks=[whole])
    kill_at(5, *config, "run.checkpoint.every_steps=4")
    resumed = train(*config, callbacks=[broken])
    assert len(set(map(tuple, whole.rows))) == len(whole.rows) == resumed["rows"]["train"]
    assert broken.rows == whole.rows[4 * 128 :]


@pytest.mark.parametrize("event", ["before_step", "after_epoch"])
def test_a_milestone_falls_on_the_same_step_wherever_the_run_is_stopped(event):
    config = [*SMALL, "train.epochs=6", "run.log_every=1", "scheduler=multistep", "scheduler.lr.milestones=[4]"]
    config += [f"scheduler.lr.event={event}", "optimizer.lr=0.01", "scheduler.lr.gamma=0.5"]
    for step in (35, 40, 45, 55, 60):
        resumed = train(*config, f"run.pause_at={step}")
    assert [line["schedule/lr"] for line in history(resumed)] == [0.01] * 40 + [0.005] * 20
    assert_same_run(resumed, unbroken(*config))


def test_patience_goes_on_counting():
    config = [*SMALL, "train.epochs=50", "train.patience=3", "optimizer.lr=0"]
    train(*config, "run.pause_at=30")
    ended = train(*config)
    assert (ended["reason"], ended["step"], ended["best_step"]) == ("early_stop", 40, 10)


def test_a_nan_score_is_never_the_best_across_a_resume(project):
    (project / "scored.py").write_text(
        "SCORES = [float('nan'), 0.9, 0.5, float('nan')]\n"
        "def score(predicted, truth):\n    return SCORES.pop(0) if SCORES else 0.0\n"
    )
    config = [*SMALL, "train.epochs=4", "+task.metrics.error._target_=scored.score", "train.monitor=val/error"]
    config += ["scheduler=plateau"]
    for step in (10, 20, 30, 40):
        ended = train(*config, f"run.pause_at={step}")
    assert (ended["best_step"], ended["metrics"]["val/error"]) == (30, 0.5)


def test_a_callbacks_state_may_hold_a_list_from_the_config(project):
    (project / "keeper.py").write_text(
        "from omegaconf import OmegaConf\n"
        "class Keeper:\n"
        "    def __call__(self, runner): pass\n"
        "    def state_dict(self): return OmegaConf.create({'sizes': [1, 2]})\n"
        "    def load_state_dict(self, state): Keeper.loaded = state\n"
    )
    for _ in range(2):
        train(*SMALL, "callbacks=[{_target_:keeper.Keeper}]", "run.pause_at=2")
    loaded = sys.modules["keeper"].Keeper.loaded
    assert (loaded, type(loaded["sizes"])) == ({"sizes": [1, 2]}, list)


def test_a_run_trained_compiled_resumes_uncompiled_and_says_so(monkeypatch, caplog):
    import torch

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="eager"))  # No C++ compiler.
    train(*SMALL, "run.compile=true", "run.pause_at=2")
    resumed = train(*SMALL)
    assert "run.compile True -> False" in caplog.text
    assert_same_run(resumed, unbroken(*SMALL))


def test_the_progress_bar_draws_nothing_from_the_training_generators(monkeypatch):
    expected = unbroken(*USERS)
    train(*USERS, "run.pause_at=5")
    for name in [name for name in sys.modules if name.partition(".")[0] == "rich"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert_same_run(train(*USERS), expected)
    assert "rich.live" in sys.modules


def test_a_moved_and_renamed_run_resumes(project):
    paused = directory(train(*SMALL, "run.pause_at=5"))
    (project / "moved").mkdir()
    shutil.move(paused, project / "moved" / f"other-{paused.name[-12:]}")
    steps = []
    resumed = train(*SMALL, "run.root=moved", callbacks=[lambda runner: steps.append(runner.step)])
    assert steps[0] == 6
    assert_same_run(resumed, unbroken(*SMALL))


def test_max_time_pauses_and_each_attempt_gets_further():
    for step in (1, 2):
        paused = train(*SMALL, "run.max_time=0.0001s")
        assert (paused["status"], paused["reason"], paused["step"]) == ("paused", "max_time", step)
    assert_same_run(train(*SMALL, "run.max_time=1h"), unbroken(*SMALL))


@pytest.fixture
def saves(monkeypatch):
    """The steps that were committed. No commit ends until `saves.disk` is set."""

    class Saves(list):
        disk = threading.Event()

    def save(self, step, state, real=Checkpoints.save):
        assert seen.disk.wait(60)
        seen.append(step)
        return real(self, step, state)

    seen = Saves()
    monkeypatch.setattr(Checkpoints, "save", save)
    return seen


def test_saves_go_by_steps_and_the_last_is_awaited(saves):
    saves.disk.set()
    ended = train(*SMALL, "run.checkpoint.every_steps=8", "run.checkpoint.every_seconds=null")
    assert saves == [8, 16, 24, 30]
    assert list(Checkpoints(directory(ended) / "checkpoints").committed()) == [24, 30]


def test_training_goes_on_while_a_save_waits_for_the_disk_and_the_clock_asks_for_more(saves):
    slow = train(*SMALL, "run.checkpoint.every_seconds=0", callbacks=[at_step(30, lambda _: saves.disk.set())])
    assert saves == [1, 30]
    assert_same_run(slow, unbroken(*SMALL))


def test_the_error_of_a_background_save_ends_the_run(monkeypatch):
    def refuse(*_):
        raise RunError("The disk is on fire.")

    paused = train(*SMALL, "run.pause_at=5")
    monkeypatch.setattr(Checkpoints, "save", refuse)
    with pytest.raises(RunError, match="on fire"):
        train(*SMALL, "run.pause_at=8")
    assert result(paused).items() >= {"status": "failed", "reason": "error", "step": 5}.items()


def test_a_tasks_constructor_draws_the_same_numbers_after_initializers_on_a_resume():
    Path("drawing.py").write_text(
        "import torch\n"
        "class Task:\n"
        "    def __init__(self): self.target = torch.randn(10)\n"
        "    def __call__(self, model, batch): return (model(batch) - self.target).square().mean()\n"
    )
    np.save("bias.npy", np.ones(10))
    initializer = "{weight:kaiming_normal,bias:{init_func:assign,param:{file:bias.npy}}}"
    job = ["model=layers", f"model.layers=[Flatten,{{layer:Linear,initializer:{initializer}}}]", "train.max_steps=4"]
    job += ["task=custom", "task._target_=drawing.Task"]
    unbroken = train(*job, "run.root=unbroken")
    train(*job, "run.pause_at=2")
    Path("bias.npy").unlink()
    assert_same_run(train(*job), unbroken)
