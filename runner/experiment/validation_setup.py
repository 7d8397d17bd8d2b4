"""Validation as the config asks for it: its loaders, and the metric to monitor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from runner.config import Config
from runner.data.loader import Loader
from runner.data.order import BatchPartition
from runner.data.schema import FittedData, Split
from runner.distributed.context import Distributed
from runner.errors import UsageError, suggest
from runner.model.model import Model
from runner.model.preparation import is_mlp
from runner.model.supervised import Supervised
from runner.rundir.metric_mode import metric_mode
from runner.spec.combined_optimizer import parts_of
from runner.train.evaluation import Evaluator
from runner.train.validation import Validation

if TYPE_CHECKING:
    from runner.experiment.build import Components


def build_validation(config: Config, components: Components, distributed: Distributed) -> Validation:
    data, model, loader, best = components.data, components.model, components.loader, components.best
    return Validation(
        Evaluator(model.module, components.task, best.aux_modules, loader.device, distributed),
        build_eval_loader(config, data.val, model, loader),
        build_eval_loader(config, data.test, model, loader),
        best,
        config.train.eval_every or components.progress.steps_per_epoch,
        components.ema,
        [part for phase in components.phases.values() for part in parts_of(phase.optimizer)],
    )


def build_eval_loader(config: Config, split: Split | None, model: Model, train_loader: Loader) -> Loader | None:
    if split is None:
        return None
    run, world_size, rows = config.run, train_loader.sharing.world_size, config.run.eval_batch_size
    if rows == "auto":  # Without gradients, twice the rows of a micro-batch fit, and for an MLP far more.
        rows = 2 * -(-train_loader.batch_size // (config.train.accumulate * world_size))
        rows = max(rows, 1024) if is_mlp(model) else rows
    return Loader(
        split,
        rows,
        device=train_loader.device,
        shuffle=False,
        workers=run.workers,
        placement=run.placement,
        sharing=BatchPartition(train_loader.sharing.rank, world_size),
    )


def choose_monitor(config: Config, data: FittedData, task: Any) -> tuple[str | None, Literal["min", "max"]]:
    """The metric that picks the best weights, or None without validation rows, and whether lower is better."""
    train, monitor = config.train, config.train.monitor
    plateaus = {f"scheduler.{name}": options for name, options in config.scheduler.items() if options.watches_metric}
    if data.val is None:
        if key := "train.patience" if train.patience else next(iter(plateaus), None):
            raise UsageError(f"{key}: this needs validation rows, and there are none. Raise data.split.val.")
        monitor = None
    elif isinstance(task, Supervised):  # Only the built-in task can tell its metrics before it has run.
        names = [f"val/{name}" for name in task.names]
        watched = {f"{where}.metric": options.arguments.get("metric") for where, options in plateaus.items()}
        for key, metric in {"train.monitor": monitor, **watched}.items():
            if metric and metric not in names:
                raise UsageError(f"{key}: validation does not report {metric!r}. {suggest(metric, names)}")
    return monitor, metric_mode(monitor or "val/loss") if train.monitor_mode == "auto" else train.monitor_mode
