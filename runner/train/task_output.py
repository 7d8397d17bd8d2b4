"""Checking what a task returns, and turning it into metrics that can be averaged."""

import functools
import logging
from numbers import Real
from typing import Any

from torch import Tensor

from runner.errors import UsageError
from runner.state.shards import gathered
from runner.task import Loss, is_metric_object
from runner.train.meter import WeightedMetric

log = logging.getLogger(__name__)


def as_loss(output: Any) -> Loss:
    loss = output if isinstance(output, Loss) else Loss(output)
    if not isinstance(loss.value, Tensor) or loss.value.ndim:
        got = f"a tensor of shape {list(loss.value.shape)}" if isinstance(loss.value, Tensor) else type(output).__name__
        raise UsageError(f"task: expected the batch's mean loss, as a scalar tensor or a runner.Loss, but got {got}.")
    return loss


def weighted_metrics(loss: Loss, rows: int, prefix: str = "") -> list[WeightedMetric]:
    """The loss first, and then its further metrics."""
    weight = rows if loss.weight is None else _scalar(loss.weight, "the weight")
    metrics = [WeightedMetric(prefix + "loss", loss.value.detach(), weight)]
    for name, mean in loss.metrics.items():
        if name == "loss":
            raise UsageError("task: 'loss' is the name under which Loss.value is logged. Give the metric another.")
        if not isinstance(mean, Tensor) and is_metric_object(mean):
            continue
        if prefix and name.endswith("/loss"):
            _warn_of_added_loss(name)
        value = _scalar(mean, f"the metric {name!r}")
        # It is read many steps later, by when a view of a parameter or a buffer would have changed.
        metrics.append(WeightedMetric(prefix + name, value.clone() if isinstance(value, Tensor) else value, weight))
    return metrics


@functools.cache
def _warn_of_added_loss(name: str) -> None:
    """Stored runs have their best score and their history by this total, so it cannot change."""
    log.warning(
        "task: the metric %r is named like a phase's loss, so train/loss and val/loss include it. "
        "To leave it out of those totals, call it %r.",
        *(name, name.removesuffix("/loss") + "_loss"),
    )


def _scalar(value: Any, what: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return gathered(value.detach().squeeze() if value.ndim or value.requires_grad else value)
    if isinstance(value, Real):
        return float(value)
    got = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise UsageError(f"task: {what} must be one number for the whole batch, but is {got}.")
