"""The worker process of a parallel sweep: its cores and GPU, and its handling of signals and requeues."""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.cluster.roll_call import SlurmTask, roll_call
from runner.cluster.slurm import become_rank
from runner.distributed.context import Distributed, init_distributed
from runner.distributed.world import World
from runner.errors import RunError
from runner.imports import add_cwd_to_path
from runner.rundir.lock import RunLock, RunLocked, is_locked
from runner.signals import set_handler, stop_signals
from runner.sweep.sweep import POLL_SECONDS
from runner.sweep.trials import Outcome, Result, Trial, TrialRunner

_TASKS_START_SECONDS = 600


@dataclass(frozen=True)
class WorkerConfig:
    """What the workers of one sweep have in common."""

    folder: Path
    """In a local sweep, the parent process locks this folder, so that workers can tell when it has died."""
    local: bool
    """Whether the workers run on the parent's machine, in which case they exit when it does."""
    threads: int
    gpus: tuple[str, ...]

    @property
    def stop_file(self) -> Path:
        """Tells workers to stop. Unlike a signal, a file reaches other machines and jobs that are still queued."""
        return self.folder / "stop"


class Worker:
    def __init__(self, worker_config: WorkerConfig) -> None:
        self.worker_config, self.training = worker_config, False
        self.requeue_signal: int | None = None
        self.signals: set[int] = set()
        self.run_trial = TrialRunner()
        self.gpu: str | None = None
        self.task: SlurmTask | None = None
        if worker_config.local:
            self._claim_cores_and_gpu()
        add_cwd_to_path()
        multiprocessing.set_start_method(None, force=True)  # Undo joblib's start method, for dataloader workers.
        os.environ["TERM"] = "dumb"  # Progress bars would overwrite each other.
        handler = logging.StreamHandler()
        handler.setLevel(logging.WARNING if worker_config.local else logging.INFO)
        logging.getLogger("runner").addHandler(handler)
        if "SUBMITIT_EXECUTOR" in os.environ:
            import submitit

            self.requeue_signal = getattr(signal, f"SIG{submitit.JobEnvironment.USR_SIG}")
            job = submitit.JobEnvironment()
            self.task = SlurmTask(job.job_id, job.global_rank, job.num_tasks, job.local_rank, job.node, job.num_nodes)
        # Only record signals. If this worker exited, joblib would kill the others, which may be saving checkpoints.
        self.requeue: Any = self.requeue_signal and signal.signal(self.requeue_signal, self._record)
        for signum in stop_signals():
            set_handler(signum, self._record)
        threading.Thread(target=self._watch, daemon=True).start()

    def run(self, trial: Trial, train: Callable[[Trial], Result]) -> Outcome:
        if self.gpu is not None:  # Hydra has just applied hydra.job.env_set, which may name all of the sweep's GPUs.
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpu
        distributed = self._join_tasks(trial)

        def on_any_rank(condition: bool) -> bool:
            return any(distributed.all_gather(condition))

        while not on_any_rank(self.worker_config.stop_file.exists()):
            self.training = True
            outcome = self.run_trial(trial, train)
            self.training = False
            if not outcome.signum or not self.requeue_signal:
                return outcome
            requeue = on_any_rank(self.requeue_signal in {*self.signals, outcome.signum})
            if requeue and not on_any_rank(self.worker_config.stop_file.exists()):
                self.requeue(self.requeue_signal, None)  # submitit requeues the job, and exits.
                sys.exit(0)  # It does so in task 0 only. If another returned, submitit would take that for its result.
            # Slurm sends SIGTERM before a preemption. A job that exited now would not be requeued, so keep training.
            trial.resume_on_retry()
            if outcome.signum != signal.SIGTERM:
                return outcome
            time.sleep(POLL_SECONDS)
        return trial.outcome(signum=signal.SIGTERM)

    def _record(self, signum: int, _: Any) -> None:
        self.signals.add(signum)

    def _join_tasks(self, trial: Trial) -> Distributed:
        """The tasks of a submitit job are the ranks of its trial."""
        if self.task is None or self.task.size == 1:
            return Distributed()
        with contextlib.suppress(TimeoutError):
            if meeting := roll_call(self.task, str(trial.number), [self.worker_config.folder], _TASKS_START_SECONDS):
                become_rank(self.task, meeting)
                return init_distributed(World.from_environment())
        raise RunError(
            f"The job's {self.task.size} tasks did not find each other within {_TASKS_START_SECONDS} s. "
            f"Check that its nodes share {self.worker_config.folder}, and can reach the first one."
        )

    def _claim_cores_and_gpu(self) -> None:
        """This must run before torch is imported, because torch reads these variables only once."""
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(self.worker_config.threads)
        for gpu_slot in itertools.count() if self.worker_config.gpus else ():
            try:
                RunLock(self.worker_config.folder / f"gpu-slot-{gpu_slot}").__enter__()  # Held until this process ends.
            except RunLocked:
                continue
            self.gpu = self.worker_config.gpus[gpu_slot % len(self.worker_config.gpus)]
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpu
            return

    def _watch(self) -> None:
        """Interrupt training on a stop or requeue request, and exit if the parent process has died."""
        while not self.worker_config.local or is_locked(self.worker_config.folder):
            if self.training and (self.requeue_signal in self.signals or self.worker_config.stop_file.exists()):
                os.kill(os.getpid(), signal.SIGTERM)  # Repeated, since only the training loop acts on it.
            time.sleep(POLL_SECONDS)
        shutil.rmtree(self.worker_config.folder, ignore_errors=True)
        os._exit(1)


@functools.cache
def init_worker(worker_config: WorkerConfig) -> Worker:
    return Worker(worker_config)


def run_in_worker(worker_config: WorkerConfig, train: Callable[[Trial], Result], trial: Trial) -> Outcome:
    return init_worker(worker_config).run(trial, train)
