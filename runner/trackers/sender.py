"""The process that follows a run and sends it to one tracker. process.py is the other end.

It ends after a last try once it reads a line, which holds how the attempt has ended, or once its parent is gone.
Its standard output carries warnings for the run's log, and its exit status is 0 if the tracker lacks nothing.
"""

import contextlib
import json
import os
import select
import signal
import sys
import threading
import time
from typing import Any

from runner.errors import UsageError
from runner.loggers.logger import RunInfo
from runner.rundir.directory import RunDirectory
from runner.signals import STOP_SIGNALS
from runner.trackers.destination import Busy, Destination
from runner.trackers.run_info import read_run_info

_POLL_SECONDS = 1.0
_MAX_RETRY_SECONDS = 30.0
_ORPHAN_SECONDS = 5.0


class Sender:
    def __init__(self, destination: Destination, key: str | None, parent: int, output: int) -> None:
        self.destination, self.key, self.parent, self.output = destination, key, parent, output
        self.ended = threading.Event()
        self.ending: dict[str, Any] = {}
        self._is_last_try = self._is_failing = False
        self._retry_seconds = _POLL_SECONDS

    def run(self) -> bool:
        threading.Thread(target=self._watch_parent, daemon=True).start()
        while True:
            try:
                self.destination.check_target()
                self._follow()
                return True
            except Busy:
                time.sleep(_POLL_SECONDS / 4)
            except Exception as error:
                from runner.trackers.session import describe_error

                is_mistake, problem = isinstance(error, UsageError), describe_error(error, self.destination)
                if is_mistake or not self._is_failing:
                    self._warn(f"Cannot send the run to {self.destination}: {problem}. Training does not depend on it.")
                if is_mistake or self._is_last_try:
                    return False
                self._is_failing = True
                self.ended.wait(self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
                self._is_last_try = self.ended.is_set()

    def check(self) -> bool:
        """Report only a mistake in the config. Any other error may be a tracker that is down for now."""
        threading.Thread(target=self._watch_parent, daemon=True).start()
        with contextlib.suppress(Exception):
            try:
                self.destination.check_target()
            except UsageError as error:
                self._warn(str(error))
        return True

    def _follow(self) -> None:
        with contextlib.ExitStack() as cleanup:
            session = None
            while True:
                if run := self._read_run():
                    from runner.trackers.session import open_session  # A run's first seconds are spared this import.

                    session = session or cleanup.enter_context(open_session(self.destination, run))
                    session.send(run)
                    if self._is_failing:
                        self._warn(f"{self.destination} has caught up, to step {run.step}.")
                    self._is_failing, self._retry_seconds = False, _POLL_SECONDS
                if self._is_last_try:
                    return
                self.ended.wait(_POLL_SECONDS)

    def _read_run(self) -> RunInfo | None:
        self._is_last_try = self.ended.is_set()
        run = read_run_info(self.destination.directory, self.ending)
        return run if run and run.key == self.key else None  # After a restart, the path is another run's.

    def _watch_parent(self) -> None:
        """Forked loader workers hold the pipe open, so its end alone would not tell of the parent's death."""
        seconds = _ORPHAN_SECONDS
        while os.getppid() == self.parent:
            if select.select([0], [], [], _POLL_SECONDS)[0]:
                with contextlib.suppress(ValueError):
                    seconds, self.ending = json.loads(os.read(0, 4096))
                break
        self.ended.set()
        time.sleep(seconds)
        os.killpg(0, signal.SIGKILL)

    def _warn(self, message: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self.output, f"{message}\n".encode(errors="replace"))


def main(request: dict[str, Any]) -> None:
    for signum in STOP_SIGNALS:  # A cluster signals every process of a job, and this one has the pause to report.
        signal.signal(signum, lambda *_: None)
    output = os.dup(1)
    os.set_blocking(output, False)
    os.dup2(2, 1)  # What a client prints is discarded.
    destination = Destination(RunDirectory(request["directory"]), request["name"], request["options"])
    sender = Sender(destination, request["key"], request["parent"], output)
    is_whole = sender.run() if sender.key else sender.check()
    os._exit(0 if is_whole else 1)  # A client's threads and exit hooks might wait for its server.


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
