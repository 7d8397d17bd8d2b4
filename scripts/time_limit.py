"""Running a command in a process group of its own, and ending all that it started when its time is up."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

GRACE_SECONDS = 2.0
"""Between SIGINT, on which pytest prints its failures and Python says where it was, and SIGKILL."""


def run_until(
    deadline: float, command: Sequence[Any], log: Path, meanwhile: Callable[[], None] = lambda: None, **options: Any
) -> int | None:
    """The exit status, or None if `time.monotonic()` reached the deadline first. The output is appended to `log`."""
    with open(log, "ab") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen([*map(str, command)], start_new_session=True, **streams, **options)
    try:
        while process.poll() is None and time.monotonic() < deadline:
            meanwhile()
            time.sleep(0.05)
        return process.poll()
    finally:
        groups = {process.pid}
        if process.poll() is None:
            groups |= _groups_below(process.pid)
            _signal_groups(groups, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        _signal_groups(groups, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver cannot be killed.
            process.wait(GRACE_SECONDS)


def _groups_below(root: int) -> set[int]:
    """The groups of a process's descendants. torchrun, for one, gives each rank a session of its own."""
    processes = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # It has ended meanwhile.
            parent, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[1:3]
            processes.append((int(path.name), int(parent), int(group)))
    family = [root]
    for member in family:
        family += [pid for pid, parent, _ in processes if parent == member]
    return {group for pid, _, group in processes if pid in family}


def _signal_groups(groups: set[int], signum: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signum)


def describe_failure(status: int | None, log: Path) -> str:
    """How a command ended, and the last lines that it wrote."""
    ending = "ran out of time" if status is None else f"ended with status {status}"
    return "\n      ".join([f"{ending}:", *log.read_text(errors="replace").splitlines()[-80:]])
