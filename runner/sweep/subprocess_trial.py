"""Training one trial in a new process, for when CUDA no longer works in this one."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from runner.signals import deferring_stop_signals

_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _main; _main(*map(int, sys.argv[1:3]))"


def call_in_subprocess(function: Callable[[], Any]) -> tuple[Any, int, int | None]:
    """What the function returned, or None if it did not; the exit status; and a stop signal that came meanwhile."""
    level = min((handler.level for handler in logging.getLogger("runner").handlers), default=logging.WARNING)
    signums: list[int] = []
    with tempfile.TemporaryFile() as file:
        pickle.dump(function, file)
        file.seek(0)
        command = [sys.executable, "-c", _MAIN, str(file.fileno()), str(level), *sys.path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[file.fileno()]) as child:

            def forward(signum: int) -> None:
                signums.append(signum)
                child.terminate()  # A terminal has sent it Ctrl-C already, and a second one would stop it unsaved.

            with deferring_stop_signals(forward):
                child.wait()
        file.seek(0)
        return pickle.load(file) if child.returncode == 0 else None, child.returncode, next(iter(signums), None)


def _main(descriptor: int, level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    handler = logging.StreamHandler()
    handler.setLevel(level)
    handler.addFilter(lambda record: not getattr(record, "file_only", False))
    logging.getLogger("runner").addHandler(handler)
    with open(descriptor, "r+b") as file:
        value = pickle.load(file)()
        file.seek(0)
        pickle.dump(value, file)


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent writes nothing, so this returns when its end of the pipe closes.
    os._exit(1)
