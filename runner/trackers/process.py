"""Each tracker has a process of its own, so its client shares no GIL, generator, signal or stream with training."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import runner
from runner.config import Job
from runner.errors import Diverged, Interrupted, UsageError
from runner.loggers.logger import Logger
from runner.loggers.options import is_histograms
from runner.rundir.directory import RunDirectory
from runner.trackers.destination import Destination
from runner.trackers.run_info import fingerprint, keep_key, read_run_info, tracker_key

log = logging.getLogger(__name__)

EXIT_SECONDS = 20.0
SIGNAL_SECONDS = 5.0
"""How long the end of an attempt waits for its trackers, and how long if a signal has ended it."""
CHECK_SECONDS = 10.0
"""How long the start of a run waits to hear whether a user's own logger can be imported."""
_NOT_INHERITED = ("WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_RESUME")
"""These would tie the sender to a W&B run that the user's own code has begun."""

_unresponsive: dict[str, list[subprocess.Popen[bytes]]] = {}
"""The trackers that a run has waited for in vain, with the senders that later runs have left to end by themselves."""
_checked: set[tuple[str, ...]] = set()
"""The users' own loggers that have been checked, so that a sweep checks each only once."""


def _start(destination: Destination, key: str | None) -> subprocess.Popen[bytes]:
    """Start sender.py. Without a run's key, it only checks the logger's config."""
    request: dict[str, Any] = {"name": destination.name, "options": destination.options, "parent": os.getpid()}
    request |= {"directory": os.path.abspath(destination.directory), "key": key}
    path = [*map(os.path.abspath, sys.path), str(Path(runner.__file__).parents[1])]
    variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "runner.trackers.sender", json.dumps(request, default=str)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=variables | {"PYTHONPATH": os.pathsep.join(path)},
        start_new_session=True,
    )


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _check_own(destination: Destination) -> None:
    """Raise for a wrong `_target_` or argument. Another process imports the code, since it is no part of the run."""
    if (what := (os.getcwd(), str(destination), *destination.options)) in _checked:
        return
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), _start(destination, None) as process:
        try:
            process.wait(CHECK_SECONDS)
        finally:
            _kill(process)
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)  # A child that the import has forked may hold the pipe open.
        if mistake := process.stdout.read():
            raise UsageError(mistake.decode(errors="replace").strip())
    _checked.add(what)


class SenderProcess:
    def __init__(self, destination: Destination) -> None:
        self.destination, directory = destination, destination.directory
        keep_key(directory)
        self.process = _start(destination, tracker_key(directory))
        assert self.process.stdin
        assert self.process.stdout
        self._input, self._output = self.process.stdin, self.process.stdout
        os.set_blocking(self._output.fileno(), False)

    def show_warnings(self) -> None:
        for line in (self._output.read() or b"").decode(errors="replace").splitlines():
            log.warning("%s", line)

    def ask_to_end(self, seconds: float, ending: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError), self._input:
            self._input.write(json.dumps([seconds, ending]).encode() + b"\n")

    def wait(self, deadline: float) -> None:
        """A sweep waits for a tracker that hangs only once, until one of its later senders gets through."""
        name = str(self.destination)
        if 0 in [process.poll() for process in _unresponsive.get(name, [])]:
            del _unresponsive[name]
        if name in _unresponsive:
            _unresponsive[name] = [*(left for left in _unresponsive[name] if left.returncode is None), self.process]
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0, deadline - time.monotonic()))
            if self.process.returncode in (None, -signal.SIGKILL):
                _unresponsive[name] = []
            _kill(self.process)
        self.show_warnings()
        self._output.close()
        if self.process.returncode != 0:
            advice = "Run the same command again, or `runner sync`, to send the rest."
            log.warning("%s may lack part of %s. %s", name, self.destination.directory, advice)


class Trackers(Logger):
    """It only starts and ends the senders, which read what the other loggers have written. So open it after those."""

    def __init__(self, destinations: Sequence[Destination]) -> None:
        self.destinations = destinations
        self._senders: list[SenderProcess] = []

    def open(self, step: int, state: Mapping[str, Any] | None, cleanup: contextlib.ExitStack) -> None:
        cleanup.push(self._close)
        for destination in self.destinations:
            try:
                self._senders.append(SenderProcess(destination))
            except OSError as error:
                log.warning("Cannot start the process that sends the run to %s: %s.", destination, error)

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        for sender in self._senders:
            sender.show_warnings()

    def _close(self, _: object, error: BaseException | None, __: object) -> None:
        """result.json learns of a failure only after this, so the senders are told of it."""
        is_signal = isinstance(error, Interrupted | KeyboardInterrupt)
        ending: dict[str, Any] = {"status": "crashed"}
        if isinstance(error, Diverged):
            ending = {"status": "failed", "reason": "diverged", "step": error.step}
        elif error and not is_signal and not self._may_be_discarded(error):
            ending = {"status": "failed", "reason": "error"}
        seconds = SIGNAL_SECONDS if is_signal else EXIT_SECONDS
        deadline = time.monotonic() + seconds
        for sender in self._senders:
            sender.ask_to_end(seconds, ending)
        for sender in self._senders:
            sender.wait(deadline)

    def _may_be_discarded(self, error: BaseException) -> bool:
        """A config that turns out to be wrong leaves no run behind, in a tracker either."""
        return isinstance(error, UsageError) and not self.destinations[0].directory.has_checkpoint()


def destinations_of(job: Job, directory: RunDirectory) -> list[Destination]:
    loggers = job.config.run.loggers.items()
    destinations = [
        Destination(directory, name, options) for name, options in loggers if not is_histograms(name, options)
    ]
    for destination in destinations:
        destination.check_installed()
        if "_target_" in destination.options:
            _check_own(destination)
    return destinations


def catch_up(job: Job, directory: RunDirectory) -> None:
    """Send a run that needs no more training to those of the job's trackers that are not known to have all of it."""
    if (destinations := destinations_of(job, directory)) and (run := read_run_info(directory)):
        behind = [place for place in destinations if place.read_note().fingerprint != fingerprint(run)]
        with contextlib.ExitStack() as cleanup:
            Trackers(behind).open(run.step, None, cleanup)
