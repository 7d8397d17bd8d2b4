"""Whether `run.compile` and `run.graph` apply to a run. One that does not says why, and the plain path runs."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from runner.config import Config
from runner.performance import cuda_graph
from runner.performance.compile import compile_loss
from runner.schedule.scheduler import Scheduler
from runner.train.callbacks import Callbacks
from runner.train.step import TrainStep
from runner.train.undo import StepUndo

log = logging.getLogger(__name__)


def loss_compiler(config: Config, sharded: bool, deterministic: bool) -> Callable[[Any], Any] | None:
    """A function that compiles a phase's loss, or None if this run cannot be compiled."""
    if sharded or config.run.activation_checkpointing:
        key = "run.parallel=fsdp" if sharded else "run.activation_checkpointing"
        log.warning("run.compile: training uncompiled, as that does not work with %s.", key)
        return None
    for name, schedule in config.scheduler.items():
        if not str(schedule.target).startswith("optimizer."):
            log.warning("run.compile: training uncompiled, as each value of scheduler.%s would compile anew.", name)
            return None
    torch.compiler.reset()  # What earlier runs of this process compiled must not count against the cache's limit.
    return functools.partial(compile_loss, deterministic=deterministic)


def cuda_graph_step(
    config: Config, step: TrainStep, scheduler: Scheduler, callbacks: Callbacks, step_undo: StepUndo
) -> cuda_graph.CudaGraphStep | None:
    recomputes = config.run.activation_checkpointing and "activation checkpointing resets the generators in each step"
    if reason := cuda_graph.unsupported_reason(step, step_undo.device) or recomputes:
        log.warning("run.graph: training eagerly, because %s.", reason)
        return None
    is_observed = bool(callbacks.objects) or "histograms" in config.run.loggers
    return cuda_graph.CudaGraphStep(step, scheduler, step_undo, is_observed)
