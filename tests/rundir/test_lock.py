import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.errors import RunError
from runner.rundir.directory import RunDirectory
from runner.rundir.lock import RunLock, RunLocked, is_locked

CHECKOUT = Path(runner.__file__).parents[1]
HOLDER = """
import os, sys
from runner.rundir.lock import RunLock
with RunLock(sys.argv[1]):
    if os.fork() == 0:  # As a loader worker is made. It lives until its input is closed.
        print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@pytest.fixture
def holder(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=CHECKOUT) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process


def locked_for_others(path):
    code = "import sys; from runner.rundir.lock import is_locked; print(is_locked(sys.argv[1]))"
    return subprocess.check_output([sys.executable, "-c", code, path], cwd=CHECKOUT, text=True).strip() == "True"


def failing(code):
    def fail(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_second_process_is_told_who_holds_the_run_and_cannot_move_it(tmp_path, holder):
    assert is_locked(tmp_path / "run")
    with pytest.raises(RunLocked, match=rf"process {holder.pid} on {os.uname().nodename}, since \d{{4}}-"):
        RunLock(tmp_path / "run").__enter__()
    with pytest.raises(RunLocked):
        RunDirectory(tmp_path / "run").prepare_restart()
    assert os.listdir(tmp_path) == ["run"]


def test_a_crash_releases_the_lock_although_a_worker_lives_on(tmp_path, holder):
    holder.send_signal(signal.SIGKILL)
    holder.wait()
    assert not is_locked(tmp_path / "run")
    with RunLock(tmp_path / "run"):
        assert is_locked(tmp_path / "run")


def test_neither_is_locked_nor_a_second_acquire_drops_the_lock_of_this_process(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with RunLock(tmp_path / "run"):
        assert is_locked(tmp_path / "link")
        with pytest.raises(RunLocked, match="this very process"):
            RunLock(tmp_path / "link").__enter__()
        assert locked_for_others(tmp_path / "run")
    assert not locked_for_others(tmp_path / "run")


def test_is_locked_writes_nothing(tmp_path):
    assert not is_locked(tmp_path)
    assert not is_locked(tmp_path / "absent")
    assert os.listdir(tmp_path) == []


def test_a_directory_removed_between_opening_and_locking_is_made_and_locked_anew(tmp_path, monkeypatch):
    run, lockf = tmp_path / "run", os.lockf

    def move_then_lock(*arguments):
        monkeypatch.undo()
        run.rename(tmp_path / "gone")
        lockf(*arguments)

    monkeypatch.setattr(os, "lockf", move_then_lock)
    with RunLock(run):
        assert locked_for_others(run)


def test_a_file_system_that_cannot_lock_gets_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "lockf", failing(errno.ENOLCK))
    with RunLock(tmp_path):
        assert "cannot lock" in caplog.text


@pytest.mark.parametrize(
    ("call", "code", "advice"), [("open", errno.EROFS, "writable"), ("write", errno.ENOSPC, "Free")]
)
def test_a_read_only_or_full_disk_is_a_clear_error(tmp_path, monkeypatch, call, code, advice):
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(code))
        with pytest.raises(RunError, match=advice):
            RunLock(tmp_path).__enter__()
    assert not is_locked(tmp_path)
