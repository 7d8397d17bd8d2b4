"""The default command, `python -m runner [OVERRIDES]`: it trains one run or a sweep, and handles Hydra's flags."""

import argparse
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import DictConfig

from runner.cli import hydra_compat
from runner.cli.composing import QUIET_HYDRA, Composer, as_job
from runner.cli.output import format_result
from runner.cli.python_call import python_call
from runner.cli.similar_runs import describe_similar_run
from runner.cli.srun import is_reported_by_task_zero, join_tasks
from runner.cli.streams import outliving_the_terminal
from runner.config import Job
from runner.distributed.world import World
from runner.errors import UsageError
from runner.experiment.launch import directory_of, launch
from runner.rundir.identity import run_id

log = logging.getLogger(__name__)


def run(
    overrides: Sequence[str] = (),
    *,
    callbacks: Iterable[Any] = (),
    model: Any = None,
    train: Any = None,
    val: Any = None,
    test: Any = None,
) -> dict[str, Any]:
    """Do what `python -m runner` does with these overrides, and return result.json's content plus `dir`.

    `model` is an nn.Module, and `train`, `val` and `test` are datasets; `val` may also map names to datasets. They are
    in the run's id by their content. The run trains a copy of the model, which `runner.load(result["dir"])` opens.
    `callbacks` are attached beside the config's, but are no part of the run's id.
    Raises `UsageError` for a mistake in the config or data, and `RunError` for a failure such as divergence.
    """
    with python_call(overrides, model=model, train=train, val=val, test=test) as composer:
        job = composer.job(list(overrides))
        leave = join_tasks(job)
        try:
            return launch(job, list(callbacks), on_new_run=_log_similar_run)
        finally:
            leave()  # The caller's next run may differ between the tasks.


def parse_flags(
    arguments: list[str], sweep_advice: str = ""
) -> tuple[Composer, argparse.Namespace, argparse.ArgumentParser]:
    with hydra_compat.allowing_lazy_help():
        parser = get_args_parser()
    parser.prog = "runner"
    flags = parser.parse_intermixed_args(arguments)
    if flags.experimental_rerun:
        raise UsageError("--experimental-rerun is not needed: the same command finds its run and continues it.")
    folders = [folder for folder in (flags.config_path, flags.config_dir) if folder]
    if flags.multirun and not sweep_advice:  # Hydra composes a single config for a flag such as --cfg, even with -m.
        sweep_advice = "That flag shows one config, so choose one."
    return Composer(folders, flags.config_name or "config", sweep_advice), flags, parser


def train(arguments: list[str]) -> int:
    composer, flags, parser = parse_flags(arguments)
    if _handle_info_flags(composer, flags, parser):
        return 0
    try:
        with outliving_the_terminal():
            return _train(composer, flags)
    except UsageError as mistake:
        if is_reported_by_task_zero(mistake):
            time.sleep(1)  # `srun --kill-on-bad-exit` would end task 0 before it has printed.
            return 2
        raise


def _train(composer: Composer, flags: argparse.Namespace) -> int:
    config = None if flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides else composer.compose(flags.overrides)
    if config is None or config.hydra.mode == RunMode.MULTIRUN:
        from runner.cli.multirun import sweep

        return sweep(composer, flags.overrides)
    if config.hydra.callbacks or config.hydra.job.env_set:  # Only these need `Hydra.run`, which composes again.
        composer.hydra.run(composer.config_name, _train_one, [*QUIET_HYDRA, *flags.overrides])
    else:
        _train_one(config)
    return 0


def _train_one(config: DictConfig) -> None:
    job = as_job(config)
    join_tasks(job)
    result = launch(job, on_new_run=_log_similar_run)
    if World.from_environment().is_rank_zero:
        print(format_result(result, job.config.run.resume))


def _log_similar_run(job: Job) -> None:
    directory = directory_of(job)
    is_fork = directory.id != run_id(job.raw)
    if note := describe_similar_run(directory.path.parent, job.version(), job.overrides, job.config_flags, is_fork):
        log.info("%s", note)


@contextlib.contextmanager
def _restoring_root_logger() -> Iterator[None]:
    """`--info` adds a handler to the root logger. Left there, it would duplicate all later log messages."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)


def _handle_info_flags(composer: Composer, flags: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    """Handle Hydra's flags that only print, such as `--help` and `--cfg`. Returns False if none was given."""
    hydra, name, overrides = composer.hydra, composer.config_name, flags.overrides
    quiet = argparse.Namespace(**vars(flags) | {"overrides": [*QUIET_HYDRA, *overrides]})
    with composer.translating_errors(overrides), _restoring_root_logger(), hydra_compat.allowing_lazy_help():
        if flags.help:
            hydra.app_help(name, parser, quiet)
        elif flags.hydra_help:
            hydra.hydra_help(name, parser, quiet)
        elif flags.cfg:
            hydra.show_cfg(name, quiet.overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.shell_completion:
            hydra.shell_completion(name, overrides)
        elif flags.info:
            hydra.show_info(flags.info, name, overrides)
        elif flags.resolve:
            raise UsageError("--resolve goes with --cfg or --help.")
        else:
            return False
    return True
