"""`run.checkpoint`: choosing how a run keeps its best weights and writes its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.config import CheckpointOptions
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
    options: CheckpointOptions,
    components: Components,
    state: StateManager,
    directory: RunDirectory,
    loggers: LoggerGroup,
    result: ResultFile,
    distributed: Distributed,
) -> Checkpointer:
    parallel, best = components.parallel, components.best
    checkpoints = parallel.checkpoints_class(directory, options.keep, options.keep_every, options.keep_best, best)
    checkpointer_class = parallel.checkpointer_class
    if options.frozen == "once":
        from runner.frozen.saving import FrozenCheckpointer

        checkpointer_class = FrozenCheckpointer
    return checkpointer_class(state, best.module, directory, checkpoints, loggers, result, distributed)


def hint_at_storing_once(options: CheckpointOptions, best: BestTracker) -> None:
    params = (*best.module.parameters(), *best.aux_modules.parameters())
    if options.frozen == "always" and not all(param.requires_grad for param in params):
        from runner.frozen.tensors import hint_if_mostly_frozen

        hint_if_mostly_frozen(best.module, best.aux_modules)
