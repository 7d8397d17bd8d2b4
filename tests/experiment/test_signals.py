"""Real processes: signals, the lock, and kills."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from runner.data import workers
from runner.data.schema import Split
from runner.errors import Interrupted
from scripts.crash_test import CONFIGS, outcome
from tests.resuming import SMALL, at_step, train
from tests.runs import COMMAND, ENV, REPO, assert_same_run, directory, history, result, wait_until
from tests.tensorboard_server import TensorBoard

pytestmark = pytest.mark.usefixtures("project")

GATE = """
import os, time

def hold():
    open("waiting", "w").close()
    while os.path.exists("waiting"):
        time.sleep(0.01)

def wait(runner):
    if str(runner.step) == os.environ.get("GATE"):
        hold()
"""
GATED = [*CONFIGS["workers, callback"].split(), "callbacks=[{_target_:gate.wait}]", "train.epochs=4"]
GATED += ["run.log_every=1", "run.workers=0"]


@contextlib.contextmanager
def held_at(step, *overrides):
    """A run with two workers, which stays within this step until the file `waiting` is deleted."""
    Path("waiting").unlink(missing_ok=True)
    options = {"env": ENV | {"GATE": str(step)}, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*COMMAND, *GATED, "run.workers=2", *overrides], **options) as process:
        try:
            wait_until(lambda: os.path.exists("waiting") or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def ending(process):
    """Workers inherit stderr, so this also waits for the last of them."""
    _, err = process.communicate(timeout=60)
    assert "Traceback" not in err
    return process.returncode, err


@pytest.fixture
def unbroken(project):
    (project / "gate.py").write_text(GATE)
    return train(*GATED, "run.root=unbroken")


def test_a_signal_to_the_process_or_its_group_finishes_the_step_saves_and_ends_the_workers(unbroken, cli):
    run = Path("outputs", directory(unbroken).name)
    sendings = [(5, os.kill, signal.SIGUSR1), (9, os.killpg, signal.SIGTERM), (20, os.killpg, signal.SIGINT)]
    for step, send, number in sendings:
        with held_at(step) as process:
            for resume in ("auto", "restart"):
                second = cli(*GATED, f"run.resume={resume}")
                assert (second.status, f"in use by process {process.pid} on" in second.err) == (2, True)
            send(process.pid, number)
            os.unlink("waiting")
            status, err = ending(process)
        assert (status, f"Saved at step {step}" in err) == (128 + number, True)
        assert result(run).items() >= {"status": "paused", "reason": "signal", "step": step}.items()
    assert outcome(directory(train(*GATED))) == outcome(directory(unbroken))


def test_a_second_ctrl_c_leaves_at_once(unbroken):
    with held_at(5) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        assert ending(process)[0] == 130
    assert_same_run(train(*GATED), unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_second_ctrl_c_also_ends_a_worker_that_hangs_as_it_is_forked(project):
    (project / "gate.py").write_text(GATE + "os.register_at_fork(after_in_child=hold)")
    with held_at(0) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        assert ending(process)[0] == 130


@pytest.mark.parametrize("event", ["start", "after_validation", "end"])
def test_a_signal_outside_a_step_is_not_lost(event):
    callback = type("Signal", (), {f"on_{event}": lambda *_: signal.raise_signal(signal.SIGUSR1)})()
    with pytest.raises(Interrupted):
        train(*SMALL, callbacks=[callback])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert_same_run(train(*SMALL), train(*SMALL, "run.root=unbroken"))


def test_a_signal_in_the_last_step_lets_the_run_finish():
    with pytest.raises(Interrupted):
        train(*SMALL, callbacks=[at_step(30, lambda _: signal.raise_signal(signal.SIGTERM))])
    assert [result(run)["status"] for run in Path("outputs").iterdir()] == ["finished"]


@pytest.mark.skipif(sys.platform != "linux", reason="a patch reaches only workers that are forked")
def test_a_worker_survives_a_signal_that_comes_before_it_is_ready(monkeypatch):
    def start_late(number, start=workers._init_worker):
        subprocess.run(["sh", "-c", f"kill -TERM {os.getpid()}"], check=True)  # torch excuses only the parent's.
        start(number)

    monkeypatch.setattr(workers, "_init_worker", start_late)
    rows = torch.arange(3).numpy()
    (batch,) = workers.read_batches(Split({"x": rows}), [workers.BatchRequest(rows, rows)], workers=1, pin=False)
    assert batch["x"].tolist() == [0, 1, 2]


ORPHAN = """
import os, time, numpy
from runner.data import workers
from runner.data.schema import Split

def start_late(number, start=workers._init_worker, parent=os.getpid()):
    os.kill(parent, 9)
    while os.getppid() == parent:
        time.sleep(0.01)
    start(number)

workers._init_worker, rows = start_late, numpy.arange(3)
next(workers.read_batches(Split({"x": rows}), [workers.BatchRequest(rows, rows)], workers=1, pin=False))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="a patch reaches only workers that are forked")
def test_a_worker_ends_although_its_parent_was_killed_before_it_was_ready():
    options = {"env": ENV, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", ORPHAN], **options) as process:
        try:
            assert ending(process)[0] == -signal.SIGKILL
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_both_servers_show_one_point_a_step_and_the_hparams_after_three_kills(unbroken):
    name = directory(unbroken).name
    run, lines = f"{name}/tensorboard", history(unbroken)

    def curve(tag, last=None):
        return [(line["step"], torch.tensor(line[tag]).item()) for line in lines[:last] if tag in line]

    os.mkdir("outputs")
    with TensorBoard("outputs", fast=True) as fast, TensorBoard("outputs", fast=False) as slow:
        for saved, step in [(None, 6), (10, 15), (20, 29)]:
            with held_at(step, "run.checkpoint.every_steps=10", "run.checkpoint.every_seconds=null") as process:
                wait_until(lambda saved=saved: result(Path("outputs", name))["step"] == (saved or 0))
                for board in (fast, slow):  # Each has read points that the resume must take back.
                    board.wait_for(lambda board=board: board.scalars(run, "train/loss"), curve("train/loss", step - 1))
                process.kill()
                ending(process)
        assert outcome(directory(train(*GATED))) == outcome(directory(unbroken))
        for board in (fast, slow):
            for tag in ("train/loss", "val/loss", "schedule/lr"):
                board.wait_for(lambda board=board, tag=tag: board.scalars(run, tag), curve(tag))
            board.wait_for(lambda board=board: len(board.scalars(run, "test/accuracy")), 1)
            (row,) = board.hparams().values()
            assert (row["model.width"], row["data.kind"]) == (16, "custom")
            assert row["test/accuracy"] == pytest.approx(unbroken["metrics"]["test/accuracy"])


def test_hparams_shows_every_run_and_column_although_their_keys_differ():
    train(*SMALL, "train.max_steps=1", "train.clip_norm=1")
    train(*SMALL, "train.max_steps=1", "optimizer=sgd")
    with TensorBoard("outputs", fast=True) as fast, TensorBoard("outputs", fast=False) as slow:
        for board in (fast, slow):

            def cells(board=board):
                keys = ("optimizer.eps", "optimizer.momentum", "train.clip_norm")
                return {tuple(map(row.get, keys)) for row in board.hparams().values()}

            board.wait_for(cells, {(1e-8, None, 1), (None, 0.9, None)})


def test_the_crash_test_finds_no_difference():
    command = [sys.executable, REPO / "scripts" / "crash_test.py", "--kills", "2", "--seed", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "2 kills" in ended.stdout
