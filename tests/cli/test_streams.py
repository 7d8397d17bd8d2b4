"""A run goes on without its terminal, and saves when that hangs up."""

import faulthandler
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runner.cli.streams import outliving_the_terminal
from runner.errors import Interrupted
from runner.signals import handling_stop_signals
from tests.resuming import SMALL, at_step, train
from tests.runs import ENV, result

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("make", [pty.openpty, os.pipe])
def test_a_run_goes_on_when_nobody_reads_what_it_and_its_callbacks_print(cli, monkeypatch, make):
    reader, writer = make()
    Path("chatty.py").write_text(
        "import os, sys\ndef talk(run):\n"
        f"    if run.step == 2: os.close({reader})\n"
        "    print('out', flush=True)\n    print('err', file=sys.stderr, flush=True)\n"
    )
    with open(writer, "w") as out, open(os.dup(writer), "w") as err, monkeypatch.context() as patch:
        for name, stream in ("stdout", out), ("__stdout__", out), ("stderr", err), ("__stderr__", err):
            patch.setattr(sys, name, stream)
        assert cli(*SMALL, "callbacks=[{_target_:chatty.talk}]").status == 0
    assert [result(run)["status"] for run in Path("outputs").iterdir()] == ["finished"]


def test_so_does_a_trial_in_a_worker_and_a_signal_to_all_processes_leaves_no_traceback():
    Path("chatty.py").write_text(
        "import os, signal\ndef talk(run):\n    print('out', flush=True)\n"
        "    if run.step == 3:\n        os.killpg(0, signal.SIGUSR2)\n"
    )
    sweep = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1", *SMALL, "callbacks=[{_target_:chatty.talk}]"]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as unread:
        options = {"stdout": unread, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        ended = subprocess.run([sys.executable, "-m", "runner", *sweep], env=ENV, **options)
    assert (ended.returncode, "Traceback" in ended.stderr) == (128 + signal.SIGUSR2, False), ended.stderr
    assert [(result(run)["status"], result(run)["step"]) for run in Path("outputs").glob("[!.]*")] == [("paused", 3)]


def test_a_full_disk_under_stdout_is_still_an_error(monkeypatch):
    class Full:
        def write(self, _):
            raise OSError(28, "No space left on device")

        def flush(self):
            pass

    monkeypatch.setattr(sys, "stdout", Full())
    monkeypatch.setattr(sys, "__stdout__", sys.stdout)
    with pytest.raises(OSError, match="No space"), outliving_the_terminal():
        print("result")


def test_closed_streams_are_replaced_before_a_file_can_take_their_descriptors():
    code = "import sys; from runner.cli.main import main; assert main(['lsit']) == 2; assert not sys.stderr.isatty()"
    code += "; assert open('file', 'w').fileno() > 2"
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "-", sys.executable, "-c", code], env=ENV).returncode == 0


@pytest.fixture
def disposition():
    before = {signum: signal.getsignal(signum) for signum in (signal.SIGHUP, signal.SIGUSR2)}
    yield signal.signal
    for signum, handler in before.items():
        signal.signal(signum, handler)


@pytest.mark.parametrize("signum", [signal.SIGHUP, signal.SIGUSR2])
def test_a_hangup_or_a_clusters_warning_saves_and_leaves(disposition, signum):
    disposition(signum, signal.SIG_DFL)
    with handling_stop_signals(print), pytest.raises(Interrupted, match=signum.name):
        train(*SMALL, callbacks=[at_step(3, lambda _: signal.raise_signal(signum))])
    assert [(result(run)["status"], result(run)["step"]) for run in Path("outputs").iterdir()] == [("paused", 3)]


@pytest.mark.parametrize("signum", [signal.SIGHUP, signal.SIGUSR2])
@pytest.mark.parametrize("handler", [signal.SIG_IGN, print])
def test_nohup_and_a_callers_own_handlers_are_left_alone(disposition, signum, handler):
    disposition(signum, handler)
    assert train(*SMALL, callbacks=[at_step(3, lambda _: signal.raise_signal(signum))])["status"] == "finished"


@pytest.mark.parametrize("is_from_c", [False, True])
def test_so_is_a_handler_that_the_users_module_installs_under_the_command(disposition, is_from_c):
    disposition(signal.SIGUSR2, signal.SIG_DFL)
    with open("stacks", "w") as stacks, handling_stop_signals(print):
        if is_from_c:
            faulthandler.register(signal.SIGUSR2, stacks)
        else:
            signal.signal(signal.SIGUSR2, lambda *_: faulthandler.dump_traceback(stacks))
        try:
            ended = train(*SMALL, callbacks=[at_step(3, lambda _: signal.raise_signal(signal.SIGUSR2))])
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert (ended["status"], "_take_steps" in Path("stacks").read_text()) == ("finished", True)
