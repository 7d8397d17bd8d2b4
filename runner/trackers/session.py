"""Sending a tracker what it lacks of a run."""

import contextlib
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from runner.errors import RunError, UsageError
from runner.loggers.logger import RunInfo, name_final_scores
from runner.loggers.redaction import hide_credentials
from runner.trackers.destination import Destination
from runner.trackers.history import History, Step, numbers
from runner.trackers.run_info import fingerprint, keep_key, tracker_key
from runner.trackers.tracker import Tracker

_SECONDS_BETWEEN_NOTES = 5
"""A long backlog that is cut short is not sent from its start again."""


class Session:
    """One connection to a tracker. After any error it is closed, and a new one finds out where to go on."""

    def __init__(self, destination: Destination, run: RunInfo, cleanup: contextlib.ExitStack) -> None:
        self.destination, self.logger = destination, destination.build(run)
        self.history, self.position = History(destination.directory), destination.read_note()
        self.sent: Counter[str] = Counter()
        self.logger.open(max(self.position.step, 0), self.position.state, cleanup)

    def send(self, run: RunInfo) -> None:
        if isinstance(self.logger, Tracker) and not self.sent:
            self.position = self.logger.read_position(self.position, run)
        if self.position.fingerprint == fingerprint(run):
            return
        if run.step > self.position.step:  # A run is not shown as ended while its curves are still on their way.
            self.logger.log_run(replace(run, status="running", reason=None, scores={}))
        noted_at = time.monotonic()
        for step in self.history.steps(run.step) if run.step else ():
            self._send_step(step, run)
            if time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
                self._note(run, None)
                noted_at = time.monotonic()
        if scores := numbers(run.scores):
            self.logger.log_final_scores(run.step, name_final_scores(scores, self.history.metric_names))
        self.logger.sync()
        self.logger.log_run(run)
        self._note(run, fingerprint(run))
        self.logger.on_commit(run.step, self.position.state or {})
        self.sent["updates"] += 1

    def _send_step(self, step: Step, run: RunInfo) -> None:
        if step.step < self.position.step:
            return
        if isinstance(self.logger, Tracker):
            self.logger.wall_time = step.wall_time or run.start_time
        is_new = step.step > self.position.step
        held = [] if is_new else self.position.figures
        if is_new and step.metrics:
            self.logger.log_metrics(step.step, step.metrics)
            self.sent["lines"] += 1
        for name in (new := [name for name in step.figures if name not in held]):
            self.logger.log_figure(step.step, name, step.figures[name])
            self.sent["figures"] += 1
        self.position = replace(self.position, step=step.step, figures=[*held, *new])

    def _note(self, run: RunInfo, whole: str | None) -> None:
        self.logger.sync()
        if tracker_key(self.destination.directory) != run.key:
            raise RunError(f"{self.destination.directory} was moved or restarted while it was being sent.")
        self.position = replace(self.position, fingerprint=whole, state=self.logger.state_dict())
        if isinstance(self.logger, Tracker):
            self.logger.write_position(self.position)
        # A client may still be holding points back, so the note calls the run whole only once it has been closed.
        self.destination.write_note(replace(self.position, fingerprint=None))


@contextlib.contextmanager
def open_session(destination: Destination, run: RunInfo) -> Iterator[Session]:
    keep_key(destination.directory)
    with destination.locked():
        with contextlib.ExitStack() as cleanup:
            yield (session := Session(destination, run, cleanup))
        if tracker_key(destination.directory) == run.key:
            destination.write_note(session.position)


def describe_error(error: Exception, destination: Destination) -> str:
    """One line, without any credential."""
    text = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
    text = " ".join(hide_credentials(text).split())[:400].rstrip(".")
    if "_target_" in destination.options and not isinstance(error, UsageError | RunError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text += f" ({frame.filename}, line {frame.lineno})"
    return text
