"""A trial in a launcher's process: its share of the machine, and what it does about signals."""

import functools
import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.imports import find_users_modules
from runner.rundir.lock import RunLock, RunLocked, is_locked
from runner.signals import STOP_SIGNALS
from runner.sweep.sweep import POLL_SECONDS
from runner.sweep.trials import Outcome, Result, Trial, run_trial


@dataclass(frozen=True)
class WorkerConfig:
    """What the workers of one sweep have in common."""

    folder: Path
    """Locked for as long as the sweep's own process lives."""
    local: bool
    """Whether the workers share that process's machine, and so are to end with it."""
    threads: int
    gpus: tuple[str, ...]

    @property
    def stop_file(self) -> Path:
        """A file reaches workers on any machine, and those that have not started yet."""
        return self.folder / "stop"


class Worker:
    def __init__(self, worker_config: WorkerConfig) -> None:
        self.worker_config, self.training = worker_config, False
        self.requeue_signal: int | None = None
        self.signals: set[int] = set()
        if worker_config.local:
            self._claim_cores_and_gpu()
        find_users_modules()
        multiprocessing.set_start_method(None, force=True)  # Data loaders start as in any run, not in joblib's way.
        os.environ["TERM"] = "dumb"  # Progress bars would overwrite each other.
        handler = logging.StreamHandler()
        handler.setLevel(logging.WARNING if worker_config.local else logging.INFO)
        logging.getLogger("runner").addHandler(handler)
        if "SUBMITIT_EXECUTOR" in os.environ:
            import submitit

            self.requeue_signal = getattr(signal, f"SIG{submitit.JobEnvironment.USR_SIG}")
        # Noted, not obeyed: joblib answers one worker's exit by killing the others, which may be saving.
        self.handlers: dict[int, Any] = {
            number: signal.signal(number, lambda number, _: self.signals.add(number))
            for number in {*STOP_SIGNALS, self.requeue_signal or signal.SIGTERM}
        }
        threading.Thread(target=self._watch, daemon=True).start()

    def run(self, trial: Trial, train: Callable[[Trial], Result]) -> Outcome:
        while not self.worker_config.stop_file.exists():
            self.training = True
            outcome = run_trial(trial, train)
            self.training = False
            if not outcome.signum or not self.requeue_signal:
                return outcome
            if self.requeue_signal in {*self.signals, outcome.signum} and not self.worker_config.stop_file.exists():
                self.handlers[self.requeue_signal](self.requeue_signal, None)  # submitit requeues the job, and exits.
            # Slurm sends SIGTERM ahead of a preemption, and a job that left now would count as done. So go on.
            trial.resume_on_retry()
            if outcome.signum != signal.SIGTERM:
                return outcome
            time.sleep(POLL_SECONDS)
        return trial.outcome(signum=signal.SIGTERM)

    def _claim_cores_and_gpu(self) -> None:
        """Before torch is imported, since it reads these only once."""
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(self.worker_config.threads)
        for gpu_slot in itertools.count() if self.worker_config.gpus else ():
            try:
                RunLock(self.worker_config.folder / f"gpu-slot-{gpu_slot}").__enter__()  # Held until this process ends.
            except RunLocked:
                continue
            os.environ["CUDA_VISIBLE_DEVICES"] = self.worker_config.gpus[gpu_slot % len(self.worker_config.gpus)]
            return

    def _watch(self) -> None:
        while not self.worker_config.local or is_locked(self.worker_config.folder):
            if self.training and (self.requeue_signal in self.signals or self.worker_config.stop_file.exists()):
                os.kill(os.getpid(), signal.SIGTERM)  # Again and again, as only the loop answers it.
            time.sleep(POLL_SECONDS)
        shutil.rmtree(self.worker_config.folder, ignore_errors=True)
        os._exit(1)


@functools.cache
def init_worker(worker_config: WorkerConfig) -> Worker:
    return Worker(worker_config)


def run_in_worker(worker_config: WorkerConfig, train: Callable[[Trial], Result], trial: Trial) -> Outcome:
    return init_worker(worker_config).run(trial, train)
