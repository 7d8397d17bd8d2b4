"""Runs several trials in parallel, each in a worker process that a Hydra launcher starts."""

import logging
import os
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from runner.errors import Interrupted
from runner.rundir.directory import same_command
from runner.rundir.lock import is_locked
from runner.signals import deferring_stop_signals
from runner.sweep.sweep import POLL_SECONDS, Sweep
from runner.sweep.trials import Outcome, Trial
from runner.sweep.worker import WorkerConfig

log = logging.getLogger(__name__)


@dataclass
class Pool:
    """`launch` blocks until its trial ends, and raises if the worker dies, so each call runs in its own thread."""

    sweep: Sweep
    worker_config: WorkerConfig
    num_workers: int
    launch: Callable[[Trial], Outcome]
    workers_die_together: bool
    """Whether the launcher kills all workers when one dies, as joblib does."""
    running: dict[int, Trial] = field(default_factory=dict)
    retry_alone: list[Trial] = field(default_factory=list)
    """Trials whose workers died together. Each is retried alone, to find the one that caused it."""
    signum: int | None = None
    _running_alone: bool = False
    _inodes: dict[int, int | None] = field(default_factory=dict)
    """By trial, the inode of its directory at its launch. A restart replaces the directory, and so changes it."""
    _outcomes: queue.SimpleQueue[tuple[Trial, Outcome | str]] = field(default_factory=queue.SimpleQueue)

    def run(self, first: Trial) -> None:
        with deferring_stop_signals(self._on_signal):
            self._start(first)
            while not self.signum and (self.running or self.retry_alone or self.sweep.has_postponed):
                self._fill()
                self._collect()
                self._fill()
            if self.signum:
                self.worker_config.stop_file.touch()
                log.info("Saving the running trials. Run %s to continue.", same_command(first.job.config.run.resume))
                # A job that waits in a cluster's queue has nothing to save, and will leave when it finds the file.
                while any(self.worker_config.local or is_locked(trial.directory) for trial in self.running.values()):
                    self._collect()
                raise Interrupted(self.signum)

    def _fill(self) -> None:
        if self.retry_alone and not self.running and not self.signum:
            self._start(self.retry_alone.pop(0))
            self._running_alone = True
        while not (self.signum or self.retry_alone or self._running_alone) and len(self.running) < self.num_workers:
            if not (trial := self.sweep.next_trial()):
                return
            self._start(trial)

    def _start(self, trial: Trial) -> None:
        def wait() -> None:
            try:
                self._outcomes.put((trial, self.launch(trial)))
            except BaseException as error:
                self._outcomes.put((trial, f"{type(error).__name__}: {str(error).strip()}"))

        self.running[trial.number], self._inodes[trial.number] = trial, _inode(trial.directory)
        threading.Thread(target=wait, daemon=True).start()

    def _collect(self) -> None:
        try:
            trial, outcome = self._outcomes.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        del self.running[trial.number]
        inode_before = self._inodes.pop(trial.number)
        alone, self._running_alone = self._running_alone or self.num_workers == 1, False
        if isinstance(outcome, Outcome):
            self.signum = self.signum or outcome.signum
            self.sweep.report(trial, outcome)
        elif self.signum:
            pass
        elif self.workers_die_together and not alone:
            log.info("Trial %d was cut off by the death of a worker, and will go on alone.", trial.number + 1)
            if _inode(trial.directory) != inode_before:  # Otherwise the try died before it moved an old run aside.
                trial.resume_on_retry()
            self.retry_alone.append(trial)
        else:
            error = f"Its worker did not start, or died, as for lack of memory. {outcome}"
            self.sweep.report(trial, trial.outcome(error=error))

    def _on_signal(self, signum: int) -> None:
        self.signum = self.signum or signum


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
