"""`run.checkpoint`: choosing how a run keeps its best weights and writes its checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from runner.config import CheckpointOptions, Job
from runner.distributed.context import Distributed
from runner.loggers.logger import LoggerGroup
from runner.rundir.directory import RunDirectory
from runner.rundir.result import ResultFile
from runner.state.manager import StateManager
from runner.train.best import BestTracker
from runner.train.checkpointer import Checkpointer

if TYPE_CHECKING:
    from runner.experiment.build import Components


def best_tracker_class(options: CheckpointOptions) -> type[BestTracker]:
    if options.frozen == "once":
        from runner.frozen.saving import FrozenBestTracker

        return FrozenBestTracker
    return BestTracker


def build_checkpointer(
    job: Job,
    components: Components,
    state: StateManager,
    directory: RunDirectory,
    loggers: LoggerGroup,
    result: ResultFile,
    distributed: Distributed,
) -> Checkpointer:
    options, parallel, best = job.config.run.checkpoint, components.parallel, components.best
    checkpoints = parallel.checkpoints_class(directory, options.keep, options.keep_every, options.keep_best, best)
    checkpointer_class = parallel.checkpointer_class
    if options.frozen == "once":
        from runner.frozen.saving import FrozenCheckpointer

        checkpointer_class = FrozenCheckpointer
    on_commit = _branch_point_keeper(job, directory)
    return checkpointer_class(state, best.module, directory, checkpoints, loggers, result, distributed, on_commit)


def branch_points(job: Job) -> frozenset[int]:
    """The steps at which other trials of a sweep branch off this run."""
    return frozenset(job.branch_plan.points if job.branch_plan else ())


def _branch_point_keeper(job: Job, directory: RunDirectory) -> Callable[[int], None] | None:
    if not (points := branch_points(job)):
        return None
    from runner.sharing.branches import keep_branch

    return lambda step: keep_branch(directory, step) if step in points else None


def hint_at_storing_once(options: CheckpointOptions, best: BestTracker) -> None:
    params = (*best.module.parameters(), *best.aux_modules.parameters())
    if options.frozen == "always" and not all(param.requires_grad for param in params):
        from runner.frozen.tensors import hint_if_mostly_frozen

        hint_if_mostly_frozen(best.module, best.aux_modules)
