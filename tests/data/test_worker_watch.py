import contextlib
import signal
import sys
import time
from pathlib import Path

import pytest

from runner.data import worker_watch
from runner.errors import Interrupted, RunError
from runner.state.checkpoints import Checkpoints
from tests.data.failing_rows import CONFIG, FAULT, arm
from tests.resuming import at_step, train
from tests.runs import assert_same_run, result, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the fault")


@pytest.fixture
def unbroken(project, monkeypatch):
    monkeypatch.setattr(worker_watch, "STALL_SECONDS", 0.2)
    yield train(*CONFIG, "run.root=unbroken", "run.workers=0")
    FAULT.clear()


def saved():
    (run,) = Path("outputs").iterdir()
    return result(run)["status"], result(run)["reason"], max(Checkpoints(run / "checkpoints").committed())


def test_a_worker_that_is_killed_in_the_middle_of_a_step_costs_no_good_step(unbroken):
    def outlast_the_worker(_):
        wait_until(lambda: not Path(FAULT["fuse"]).exists())
        time.sleep(0.2)

    arm("SIGKILL", after=65)
    with pytest.raises(RunError, match=r"was killed, most likely for lack of memory.*saved at step"):
        train(*CONFIG, callbacks=[at_step(5, outlast_the_worker)])
    assert saved() in [("failed", "error", 5), ("failed", "error", 6)]  # The sixth batch may just get through.
    assert_same_run(train(*CONFIG), unbroken)


@pytest.mark.parametrize("reason", ["signal", "max_time"])
def test_a_hung_worker_does_not_keep_a_run_from_saving_and_leaving(unbroken, caplog, reason):
    def leave_while_waiting(run):
        decide = run.policy.decide

        def then_leave(step):
            decision = decide(step)
            if reason == "signal":
                signal.raise_signal(signal.SIGTERM)
            run.policy.deadline = 0
            return decision

        run.policy.decide = then_leave

    arm("hang", after=65)
    with pytest.raises(Interrupted) if reason == "signal" else contextlib.nullcontext():
        train(*CONFIG, callbacks=[at_step(6, leave_while_waiting)])
    assert saved() == ("paused", reason, 6)
    assert "has given no batch" in caplog.text
    assert_same_run(train(*CONFIG), unbroken)


def test_new_workers_finish_a_validation(unbroken, caplog):
    arm("SIGKILL", after=15, rows=30)
    assert_same_run(train(*CONFIG), unbroken)
    assert "New workers go on" in caplog.text


@pytest.mark.parametrize("name", ["SIGUSR2", "SIGHUP"])
def test_a_worker_ignores_what_slurm_or_a_terminal_sends_to_every_process(unbroken, name):
    arm(name, after=15)
    assert_same_run(train(*CONFIG), unbroken)
