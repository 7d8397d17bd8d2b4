"""Runs trials through Hydra's launchers. Each trial gets its own `launch` call, so a crash fails only that trial."""

import contextlib
import copy
import functools
import logging
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig

from runner.cli.streams import outliving_the_terminal
from runner.distributed.context import Distributed
from runner.distributed.world import usable_cores
from runner.errors import UsageError, explain_write_errors, list_first_few
from runner.overrides import as_override, escape_interpolation
from runner.rundir.lock import RunLock
from runner.signals import STOP_SIGNALS
from runner.sweep.pool import Pool
from runner.sweep.sweep import POLL_SECONDS, Sweep, run_sequentially
from runner.sweep.trials import Outcome, Result, Trial, TrialRunner
from runner.sweep.worker import WorkerConfig, init_worker, run_in_worker
from runner.urls import refuse_url

log = logging.getLogger(__name__)

_BASIC, _JOBLIB, _LOCAL, _SLURM = "BasicLauncher", "JoblibLauncher", "LocalLauncher", "SlurmLauncher"


def _launcher_class(config: DictConfig) -> str:
    return str(config.hydra.launcher._target_).rpartition(".")[2]


def is_remote(config: DictConfig) -> bool:
    return _launcher_class(config) == _SLURM


def is_in_process(config: DictConfig) -> bool:
    return _launcher_class(config) == _BASIC


def reuses_workers(config: DictConfig) -> bool:
    return _launcher_class(config) == _JOBLIB


def check(config: DictConfig, distributed: Distributed) -> None:
    kind, options = _launcher_class(config), config.hydra.launcher
    if kind not in (_BASIC, _JOBLIB, _LOCAL, _SLURM):
        raise UsageError(f"hydra/launcher: runner cannot drive {kind}. Use joblib, submitit_local or submitit_slurm.")
    if kind != _BASIC and distributed.world_size > 1:
        raise UsageError("hydra/launcher: under torchrun, all ranks work on one trial at a time. Leave it out.")
    if kind == _JOBLIB and not options.n_jobs:
        raise UsageError("hydra.launcher.n_jobs: give the number of workers, or -1 for one on each GPU or core.")
    if kind in (_LOCAL, _SLURM) and min(options.nodes, options.tasks_per_node) < 1:
        raise UsageError("hydra.launcher: nodes and tasks_per_node must be at least 1. Each task is one rank.")
    if kind == _LOCAL and options.nodes > 1:
        raise UsageError("hydra.launcher.nodes: submitit_local has one node. Use tasks_per_node, or submitit_slurm.")
    if kind == _SLURM and (options.gpus_per_node or 0) > options.tasks_per_node:
        log.warning(
            "hydra.launcher: a task trains on one GPU. To use all %d of a node, set tasks_per_node to that number.",
            options.gpus_per_node,
        )


def refuse_workers(lacking: Sequence[str]) -> None:
    """Raise if there is code that a worker would not have, although its run would be recorded to have it."""
    if lacking:
        raise UsageError(
            f"hydra/launcher: a worker imports your files anew, and would not have {list_first_few(lacking)} as this "
            "process does. Leave the launcher out, or run `python -m runner -m`, with your values in the config and "
            "your classes in modules."
        )


def run(
    sweep: Sweep, distributed: Distributed, train: Callable[[Trial], Result], config: DictConfig, context: HydraContext
) -> None:
    """Run all of the sweep's trials with the launcher that `config` names."""
    kind, train = _launcher_class(config), functools.partial(_train_in_any_process, train)
    if kind == _BASIC:
        task = functools.partial(TrialRunner(), train=train)
        if config.hydra.callbacks or config.hydra.job.env_set:  # Only these need the launcher, which is slower.
            task = functools.partial(_launch, _make_launcher(config, context), task)
        return run_sequentially(sweep, distributed, task)
    while not (first := sweep.next_trial()):  # No worker is started for a sweep that has nothing to train.
        if not sweep.has_postponed:
            return
        time.sleep(POLL_SECONDS)
    if kind == _SLURM and not shutil.which("srun"):
        raise UsageError("hydra/launcher=submitit_slurm: there is no Slurm here. Try hydra/launcher=submitit_local.")
    launcher = _make_launcher(config, context)
    with contextlib.ExitStack() as cleanup:
        num_workers, worker_config = _worker_config(config, first, sweep.plan.remaining, cleanup)
        if kind == _JOBLIB:
            from joblib.externals.loky import get_reusable_executor

            _start_resource_trackers()
            # With n_jobs=1, joblib would train in this process. The initializer lets idle workers exit with us too.
            launcher.joblib |= {"n_jobs": max(2, num_workers), "initializer": init_worker, "initargs": (worker_config,)}
            launcher.joblib["backend"] = "loky"  # We depend on its workers. Hydra 1.4 would allow another backend.
            cleanup.callback(lambda: get_reusable_executor(reuse=True).shutdown(kill_workers=True))
            _create_executor(launcher)
        launch = functools.partial(_launch, launcher, functools.partial(run_in_worker, worker_config, train))
        Pool(sweep, worker_config, num_workers, launch, workers_die_together=kind == _JOBLIB).run(first)


def _train_in_any_process(train: Callable[[Trial], Result], trial: Trial) -> Result:
    with outliving_the_terminal():  # A worker shares the sweep's terminal, but has streams of its own.
        return train(trial)


def _create_executor(launcher: Any) -> None:
    """joblib replaces the executor of any earlier use once that is idle, so this must come before the first trial."""
    try:
        launcher.launch([], initial_job_idx=0)
    except (TypeError, ValueError) as error:
        raise UsageError(f"hydra.launcher: joblib refuses these options. {error}") from error


def _start_resource_trackers() -> None:
    """joblib's two helper processes ignore only SIGINT and SIGTERM. Started like this, they survive a cluster's too."""
    from multiprocessing import resource_tracker

    from joblib.externals.loky.backend import resource_tracker as loky_tracker

    for tracker in (resource_tracker, loky_tracker):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            tracker.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _make_launcher(config: DictConfig, context: HydraContext) -> Any:
    refuse_url(config.hydra.sweep.dir, "hydra.sweep.dir", "To keep the runs in a bucket, use run.mirror.")
    config.hydra.sweep.dir = escape_interpolation(folder := os.path.expanduser(config.hydra.sweep.dir))
    config.hydra.overrides.hydra.append(as_override("hydra.sweep.dir", folder))
    with explain_write_errors(folder):
        os.makedirs(folder, exist_ok=True)
    return Plugins.instance().instantiate_launcher(hydra_context=context, task_function=print, config=config)


def _launch(launcher: Any, task: Callable[[Trial], Outcome], trial: Trial) -> Outcome:
    launcher = copy.copy(launcher)  # Several threads launch at once, each with its own task function.
    launcher.task_function = lambda _: task(trial)  # The trial has its own config, so Hydra's recomposed one is unused.
    (returned,) = launcher.launch([trial.job.overrides], initial_job_idx=trial.number)
    if returned.status != JobStatus.COMPLETED:
        raise returned._return_value
    return returned.return_value


def _worker_config(
    config: DictConfig, first: Trial, num_trials: int, cleanup: contextlib.ExitStack
) -> tuple[int, WorkerConfig]:
    """The number of workers, and the threads and GPUs that they get. As in joblib, n_jobs=-2 means all but one."""
    options = config.hydra.launcher
    if is_remote(config):
        folder = Path(tempfile.mkdtemp(prefix="workers-", dir=config.hydra.sweep.dir)).resolve()
        cleanup.callback(lambda: None if os.listdir(folder) else folder.rmdir())  # Queued jobs need the stop file.
        return max(1, options.array_parallelism), WorkerConfig(folder, False, 0, ())
    import torch

    num_gpus = torch.cuda.device_count() if first.job.config.run.device in ("auto", "cuda") else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(num_gpus)))
    cores = usable_cores()
    n_jobs, ranks = options.get("n_jobs", -1), options.get("tasks_per_node", 1)
    num_workers = max(1, min(n_jobs if n_jobs > 0 else (num_gpus or cores) // ranks + 1 + n_jobs, num_trials or cores))
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="runner-", ignore_cleanup_errors=True)))
    cleanup.enter_context(RunLock(folder))
    threads = max(1, min(torch.get_num_threads(), cores // (num_workers * ranks)))
    return num_workers, WorkerConfig(folder, True, threads, tuple(visible.split(",")[:num_gpus]))
