"""Validation as the config asks for it: its loaders, and the metric to monitor."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from runner.config import Config, DebugOptions
from runner.data.feeds import is_stream
from runner.data.loader import Loader
from runner.data.order import BatchPartition
from runner.data.schema import FittedData, Split
from runner.data.subsets import FixedRows, RepeatedBatch, StreamHead
from runner.distributed.context import Distributed
from runner.errors import UsageError, suggest
from runner.metric_mode import ends_in_score, metric_mode
from runner.model.model import Model
from runner.model.preparation import is_mlp
from runner.model.supervised import Supervised
from runner.spec.combined_optimizer import parts_of
from runner.train.evaluation import Evaluator
from runner.train.validation import Validation, declared_metrics

if TYPE_CHECKING:
    from runner.experiment.build import Components

log = logging.getLogger(__name__)

_NEVER_DECAYS = "%s: without validation rows, this plateau never decays. Raise data.split.val."


def build_validation(config: Config, components: Components, distributed: Distributed) -> Validation:
    data, model, loader, best = components.data, components.model, components.loader, components.best
    debug_limit = (config.train.debug or DebugOptions()).eval_batches
    limit = min(filter(None, [debug_limit, config.train.limit_val_batches]), default=None)
    has_test = data.test and not isinstance(loader.sampler, RepeatedBatch)
    watched = [best.monitor, *_watched_by_schedules(config).values()] if components.callbacks.objects else []
    if data.val is None and best.monitor is None:
        watched = []  # `choose_monitor` has warned that a chain's plateau never decays.
        for name, schedule in components.scheduler:  # Only once it is built can a subclass of torch's be told.
            if getattr(schedule, "watches_metric", False):
                log.warning(_NEVER_DECAYS, f"scheduler.{name}")
    return Validation(
        Evaluator(model.module, components.task, best.aux_modules, loader.device, distributed, components.parallel),
        {name: _eval_loader(config, split, limit, model, loader) for name, split in data.val_sets.items()},
        _eval_loader(config, data.test, debug_limit, model, loader) if data.test and has_test else None,
        best,
        config.train.eval_every or components.progress.steps_per_epoch,
        components.ema,
        [part for phase in components.phases.values() for part in parts_of(phase.optimizer)],
        [name for name in watched if name],
    )


def _eval_loader(config: Config, split: Split, limit: int | None, model: Model, train_loader: Loader) -> Loader:
    """`limit` counts training batches. Evaluation's batch size is no part of the id, so it must decide no score."""
    run, world_size, rows = config.run, train_loader.sharing.world_size, config.run.eval_batch_size
    if rows == "auto":  # Without gradients, twice the rows of a micro-batch fit, and for an MLP far more.
        rows = 2 * -(-train_loader.batch_size // (config.train.accumulate * world_size))
        rows = max(rows, 1024) if is_mlp(model) else rows
    sampler, max_rows = None, limit and limit * train_loader.batch_size
    if isinstance(repeated := train_loader.sampler, RepeatedBatch):
        split, sampler = train_loader.split, FixedRows(repeated.batch.rows, repeated.batch.bits, rows)
    elif max_rows and is_stream(split.rows):
        split = replace(split, rows=StreamHead(split.rows, max_rows))
    elif max_rows and max_rows < (count := split.count_rows() or 0):
        sampler = FixedRows.sample(count, max_rows, rows)
    return Loader(
        split,
        rows,
        device=train_loader.device,
        shuffle=False,
        workers=run.workers,
        placement=run.placement,
        sharing=BatchPartition(train_loader.sharing.rank, world_size),
        sampler=sampler,
    )


def choose_monitor(
    config: Config, data: FittedData, task: Any, python_callbacks: bool
) -> tuple[str | None, Literal["min", "max"]]:
    """The metric that picks the best weights, or None if nothing gives it, and whether lower is better."""
    train, monitor, plateaus = config.train, config.train.monitor, _watched_by_schedules(config)
    # A run may never get to a chain's plateau, and the other curves do their work anyway. So it gets only warnings.
    chained = plateaus.keys() - {f"scheduler.{name}" for name in config.scheduler}
    has_callbacks = bool(config.callbacks) or python_callbacks  # What they will log is not known yet.
    if isinstance(task, Supervised):
        _refuse_clashing_names(data, task)
    if data.val is None and (monitor or "val/").startswith("val/"):
        for key in ["train.patience"] if train.patience else plateaus:
            if key not in chained:
                raise UsageError(f"{key}: this needs validation rows, and there are none. Raise data.split.val.")
            log.warning(_NEVER_DECAYS, key)
        if has_callbacks and monitor not in (None, "val/loss"):
            log.warning(
                "train.monitor: without validation rows, %s is not monitored. If a callback logs it, give it a name "
                "that does not begin with val/.",
                monitor,
            )
        monitor = None
    elif not has_callbacks:
        if monitor and (problem := _why_not_reported(monitor, data, task)):
            raise UsageError(f"train.monitor: {problem}")
        for key, metric in plateaus.items():
            if metric and (problem := _why_not_reported(metric, data, task)):
                if key not in chained:
                    raise UsageError(f"{key}.metric: {problem}")
                log.warning("%s.metric: %s The run will fail when it gets to that curve.", key, problem)
    return monitor, _auto_mode(monitor or "val/loss") if train.monitor_mode == "auto" else train.monitor_mode


def _auto_mode(monitor: str) -> Literal["min", "max"]:
    if (mode := metric_mode(monitor)) == "min" and ends_in_score(monitor):
        log.warning(
            "train.monitor_mode: a word in %s is that of a loss, so the lowest value counts as the best. "
            "Say which is meant: train.monitor_mode=max, or min.",
            monitor,
        )
    return mode


def _refuse_clashing_names(data: FittedData, task: Supervised) -> None:
    if not task.target.parts and (task.target.kind == "number" or task.target.raw_output):
        return  # Release 1 let such a run name a set like one of its outputs. The set's metrics then hide the output's.
    targets = {f"val/{name.rpartition('/')[0]}" for name in task.names}
    if clash := next((prefix for prefix in data.val_sets if prefix in targets), None):
        raise UsageError(f"data: {clash}/… would name the metrics of a validation set and of a target. Rename the set.")


def _watched_by_schedules(config: Config) -> dict[str, str | None]:
    by_schedule = (schedule.plateaus(f"scheduler.{name}") for name, schedule in config.scheduler.items())
    return {key: metric for plateaus in by_schedule for key, metric in plateaus.items()}


def _why_not_reported(metric: str, data: FittedData, task: Any) -> str | None:
    """Only the built-in task can tell its metrics before it has run, and even it cannot tell an object's parts."""
    names = declared_metrics(task, data.val_sets)
    if isinstance(task, Supervised):
        is_reported = metric in names or any(f"/{name}/" in metric for name in task.metric_objects)
    else:
        is_reported = data.val is not None and metric.startswith("val/")
    if is_reported:
        return None
    hint = suggest(metric, names) if names else "Its metrics begin with val/, as val/loss does."
    return f"validation does not report {metric!r}. {hint}"
