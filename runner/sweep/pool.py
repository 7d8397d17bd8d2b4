"""Several trials at a time, each in a worker that a launcher provides."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from runner.errors import Interrupted
from runner.rundir.lock import is_locked
from runner.signals import deferring_stop_signals
from runner.sweep.sweep import POLL_SECONDS, Sweep
from runner.sweep.trials import Outcome, Trial
from runner.sweep.worker import WorkerConfig

log = logging.getLogger(__name__)


@dataclass
class Pool:
    """`launch` waits for one trial, and raises if its worker is lost. So each call gets a thread."""

    sweep: Sweep
    worker_config: WorkerConfig
    width: int
    launch: Callable[[Trial], Outcome]
    die_together: bool
    """Whether the launcher kills all workers when one dies, as joblib does."""
    running: dict[int, Trial] = field(default_factory=dict)
    suspects: list[Trial] = field(default_factory=list)
    """Trials that went down together. Each is run alone, to find the one at fault."""
    signum: int | None = None
    _alone: bool = False
    _ended: queue.SimpleQueue[tuple[Trial, Outcome | str]] = field(default_factory=queue.SimpleQueue)

    def run(self, first: Trial) -> None:
        with deferring_stop_signals(self._on_signal):
            self._start(first)
            while not self.signum and (self.running or self.suspects or self.sweep.held):
                self._fill()
                self._collect()
                self._fill()
            if self.signum:
                self.worker_config.stop_file.touch()
                log.info("Saving the running trials. Run the same command to continue.")
                # A job that waits in a cluster's queue has nothing to save, and will leave when it finds the file.
                while any(self.worker_config.local or is_locked(trial.directory) for trial in self.running.values()):
                    self._collect()
                raise Interrupted(self.signum)

    def _fill(self) -> None:
        if self.suspects and not self.running and not self.signum:
            self._start(self.suspects.pop(0))
            self._alone = True
        while not (self.signum or self.suspects or self._alone) and len(self.running) < self.width:
            if not (trial := self.sweep.take()):
                return
            self._start(trial)

    def _start(self, trial: Trial) -> None:
        def wait() -> None:
            try:
                self._ended.put((trial, self.launch(trial)))
            except BaseException as error:
                self._ended.put((trial, f"{type(error).__name__}: {str(error).strip()}"))

        self.running[trial.number] = trial
        threading.Thread(target=wait, daemon=True).start()

    def _collect(self) -> None:
        try:
            trial, outcome = self._ended.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        del self.running[trial.number]
        alone, self._alone = self._alone or self.width == 1, False
        if isinstance(outcome, Outcome):
            self.signum = self.signum or outcome.signum
            self.sweep.report(trial, outcome)
        elif self.signum:
            pass
        elif self.die_together and not alone:
            log.info("Trial %d was cut off by the death of a worker, and will go on alone.", trial.number + 1)
            self.suspects.append(trial)
        else:
            self.sweep.report(
                trial, trial.ended(error=f"Its worker did not start, or died, as for lack of memory. {outcome}")
            )

    def _on_signal(self, signum: int) -> None:
        self.signum = self.signum or signum
