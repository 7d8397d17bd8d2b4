import json
import logging
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

import runner
from runner.cli.composing import Composer
from runner.errors import Interrupted
from runner.rundir.directory import RunDirectory
from runner.trackers import destination, process
from runner.verify.plan import Plan
from runner.verify.verdict import _Runs
from tests.runs import assert_same_run, directory, wait_until

SHORT = ["train.max_steps=6", "run.log_every=1", "run.checkpoint.every_steps=2"]
JOB = [*SHORT, "logger._target_=mine.Mine"]
MINE = """
import json, os, random, time, runner

class Mine(runner.Logger):
    def __init__(self, run):
        self.path = f"{run.key}.sent"
        print(random.random())

    def open(self, step, state, cleanup):
        while os.path.exists("hang"):
            open("hanging", "w").write(str(os.getpid()))
            time.sleep(1000)
        if os.path.exists("down"):
            raise OSError("down")
        self.file = cleanup.enter_context(open(self.path, "a"))
        self.file.truncate(state["size"] if state else 0)

    def log_run(self, run):
        if run.status != "running":
            print(json.dumps(run.status), file=self.file)

    def log_metrics(self, step, values):
        print(step, file=self.file)

    def sync(self):
        self.file.flush()

    def state_dict(self):
        return {"size": os.path.getsize(self.path)}
"""


@pytest.fixture(autouse=True)
def _mine(project):
    Path("mine.py").write_text(MINE)


def sent():
    (file,) = Path().glob("*.sent")
    return list(map(json.loads, file.read_text().splitlines()))


def test_it_gets_each_committed_step_once_and_changes_nothing(capfd):
    def crash(run):
        if run.step == 4:
            raise RuntimeError("crash")

    with pytest.raises(RuntimeError, match="crash"):
        runner.run(JOB, callbacks=[crash])
    assert sent() == [1, 2, "failed"]
    Path("mine.py").write_text(MINE + "EDITED = True\n")
    done = runner.run(JOB)
    assert sent() == [1, 2, "failed", 3, 4, 5, 6, "finished"]
    assert not capfd.readouterr().out
    assert_same_run(done, runner.run([*SHORT, "run.root=plain"]))


def test_one_that_is_down_is_caught_up_later_but_not_by_code_that_the_run_names(cli, caplog, monkeypatch):
    Path("down").touch()
    done = runner.run(JOB)
    assert "OSError: down" in (directory(done) / "run.log").read_text()
    Path("down").unlink()
    monkeypatch.delenv("WANDB_MODE")
    assert "No tracker is named" in cli("sync").err
    assert not list(Path().glob("*.sent"))
    assert runner.run(JOB) == done
    assert sent() == [1, 2, 3, 4, 5, 6, "finished"]
    assert "up to date" in cli("sync", "outputs", JOB[-1]).out
    monkeypatch.setattr(process, "SenderProcess", None)
    runner.run(JOB)


def test_a_run_that_has_diverged_is_caught_up_by_a_rerun_too():
    diverging = ["optimizer=sgd", "optimizer.lr=1e30"]
    for overrides in SHORT, JOB:
        with pytest.raises(runner.RunError, match="diverged"):
            runner.run([*overrides, *diverging])
    assert sent()[-1] == "failed"


def test_one_that_hangs_holds_up_neither_training_nor_a_signal(caplog, monkeypatch):
    def stop(run):
        if run.step == 3:
            wait_until(lambda: Path("hanging").exists() and Path("hanging").read_text())
        if run.step == 5:
            signal.raise_signal(signal.SIGTERM)

    Path("hang").touch()
    monkeypatch.setattr(process, "SIGNAL_SECONDS", 0.1)
    with pytest.raises(Interrupted), caplog.at_level(logging.WARNING):
        runner.run(JOB, callbacks=[stop])
    assert "mine.Mine may lack part of" in next(Path().glob("outputs/*/run.log")).read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("hanging").read_text()), 0)


def test_commands_that_make_no_run_reach_no_tracker(cli, monkeypatch):
    monkeypatch.setattr(process, "SenderProcess", None)
    source = runner.run([*SHORT, "run.checkpoint.keep=1"])
    stored = RunDirectory(source["dir"])
    stored.write_config(Composer().job([*JOB, "run.checkpoint.keep=1"]).raw)
    assert cli("inspect", *JOB).status == cli("evaluate", stored, "--step", 3).status == 0


def test_a_credential_in_the_config_and_a_missing_library_are_refused(cli, monkeypatch):
    assert "logger.api_key: this looks like a credential" in cli(*JOB, "+logger.api_key=abc").err
    monkeypatch.setattr(destination.importlib.util, "find_spec", lambda name, package=None: None)
    with pytest.raises(runner.UsageError, match=r"pip install '\.\[wandb\]'"):
        process.destinations_of(Composer().job(["logger=wandb"]), RunDirectory("run"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("logger._target_=mine.Min", "mine has no 'Min'. Did you mean 'Mine'?"),
        ("+logger.folder=x", "logger.folder: Mine has no argument 'folder'"),
        ("logger._target_=broken.Mine", "importing broken.Mine failed"),
    ],
)
def test_a_mistake_in_its_config_is_an_error_that_leaves_no_run(cli, mistake, message):
    Path("broken.py").write_text("class Mine(:")
    ended = cli(*JOB, mistake)
    assert (ended.status, message in ended.err) == (2, True)
    assert not list(Path().glob("outputs/*"))


def test_an_import_that_fails_or_hangs_for_want_of_a_server_is_no_mistake(monkeypatch):
    Path("down.py").write_text("raise ConnectionError")
    Path("slow.py").write_text("import time; time.sleep(1000)")
    assert process.destinations_of(Composer().job(["logger._target_=down.Mine"]), RunDirectory("run"))
    monkeypatch.setattr(process, "CHECK_SECONDS", 0.1)
    assert process.destinations_of(Composer().job(["logger._target_=slow.Mine"]), RunDirectory("run"))


def test_the_runs_of_verify_have_no_logger(project):
    processes = SimpleNamespace(scratch=project, record=lambda job, *_: job)
    assert _Runs(Composer().job(JOB), processes).attempt(Plan(), 1).config.run.loggers == {}
