"""Whether `run.compile` and `run.graph` apply to a run. One that does not says why, and the plain path runs."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from runner import imports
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
    config: Config, step: TrainStep, module: nn.Module, scheduler: Scheduler, callbacks: Callbacks, step_undo: StepUndo
) -> cuda_graph.CudaGraphStep | None:
    """The step as a CUDA graph, or None. Under `auto`, the caller has checked that the model is a built-in one."""
    automatic = config.run.graph == "auto"
    if automatic and (_has_users_code(config, module, callbacks) or _is_watched(config)):
        return None
    recomputes = config.run.activation_checkpointing and "activation checkpointing resets the generators in each step"
    if reason := cuda_graph.unsupported_reason(step, step_undo.device) or recomputes:
        log.log(logging.DEBUG if automatic else logging.WARNING, "run.graph: training eagerly, because %s.", reason)
        return None
    is_observed = bool(callbacks.objects) or "histograms" in config.run.loggers
    return cuda_graph.CudaGraphStep(step, scheduler, step_undo, is_observed, automatic)


def _has_users_code(config: Config, module: nn.Module, callbacks: Callbacks) -> bool:
    """Such code may run in the step, which a replay skips, or change what a graph has frozen."""
    nodes = [config.loss, config.optimizer]
    names = [*config.model.imports, *imports.named_code(nodes), *imports.indirectly_named_code(nodes)]
    names += [name for schedule in config.scheduler.values() for name in schedule.code]
    functions = (
        callback.func if isinstance(callback, functools.partial) else callback for callback in callbacks.objects
    )
    # A patch that uses functools.wraps has torch's `__module__`, but its own globals. Only the class can have been
    # patched, since runner has made the layers, and gives a recurrent one a `forward` of its own.
    layers = (getattr(type(layer).forward, "__globals__", {}).get("__name__", "") for layer in module.modules())
    return (
        "_target_" in config.task
        or any(not name.startswith("torch.") for name in names)
        or any(not name.startswith(("torch.", "runner.")) for name in layers)
        or any(not str(getattr(function, "__module__", "")).startswith("runner.") for function in functions)
    )


def _is_watched(config: Config) -> bool:
    """Whether something expects to see the Python of every step. torch has no public way to list its global hooks."""
    has_global_hook = _has_any_global_hook() or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return config.run.profile or torch.is_anomaly_enabled() or bool(has_global_hook)
