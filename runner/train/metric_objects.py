"""Metrics that are updated batch by batch, such as those of torchmetrics."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from runner.errors import UsageError
from runner.task import Loss, MetricObject, is_metric_object

_ERRORS = (ValueError, RuntimeError, TypeError, IndexError)
_MAX_VALUES = 1000
"""A metric with a value for each class is logged as that many curves."""


class MetricObjects:
    """The objects in `Loss.metrics`, for one evaluation. It works on copies, so the task's own keep no state."""

    def __init__(self) -> None:
        self._by_prefix: dict[str, dict[str, MetricObject]] = {}

    def register(self, prefix: str, loss: Loss) -> None:
        """Copy the metric objects of a phase's first batch, and check that later batches have the same ones."""
        found: dict[str, Any] = {name: metric for name, metric in loss.metrics.items() if is_metric_object(metric)}
        if prefix not in self._by_prefix:
            if found and not loss.outputs:
                raise UsageError(
                    f"task: the metric {next(iter(found))!r} is updated with Loss.outputs, which is empty. "
                    "Return outputs=(predictions, targets) too."
                )
            for name, metric in found.items():
                if any(cls.__name__ == "BaseAggregator" for part in _submodules(metric) for cls in type(part).__mro__):
                    raise UsageError(
                        f"task: the metric {name!r} aggregates values, but would be updated with predictions and "
                        "targets. Put the batch's value itself in Loss.metrics, and runner takes the mean."
                    )
            self._by_prefix[prefix] = {name: _fresh_copy(metric) for name, metric in found.items()}
        elif odd := found.keys() ^ self._by_prefix[prefix].keys():
            raise UsageError(f"task: only some batches' Loss.metrics have the metric {min(odd)!r}. Return it for all.")

    def update(self, outputs: Mapping[str, Sequence[Any]]) -> None:
        for prefix, metrics in self._by_prefix.items():
            for name, metric in metrics.items():
                try:
                    metric.update(*outputs[prefix])
                except _ERRORS as error:
                    shapes = ", ".join(map(_describe, outputs[prefix]))
                    raise UsageError(f"task: the metric {name!r} cannot be updated with ({shapes}): {error}") from error

    def compute(self) -> dict[str, float]:
        return {
            key: number
            for prefix, metrics in self._by_prefix.items()
            for name, metric in metrics.items()
            for key, number in _numbers(prefix + name, _computed(name, metric))
        }


def _submodules(metric: Any) -> list[Any]:
    return list(metric.modules()) if isinstance(metric, nn.Module) else []


def _computed(name: str, metric: MetricObject) -> Any:
    try:
        return metric.compute()
    except _ERRORS as error:
        raise UsageError(f"task: the metric {name!r} cannot be computed from what it was given: {error}") from error


def _fresh_copy(metric: MetricObject) -> MetricObject:
    metric = copy.deepcopy(metric)
    metric.reset()
    for part in _submodules(metric.cpu() if isinstance(metric, nn.Module) else metric):
        if hasattr(part, "distributed_available_fn"):  # Rank 0 sees all batches, so torchmetrics must not sync.
            part.distributed_available_fn = lambda: False
    return metric


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A mapping or a vector becomes several metrics, named `name/key`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(f"{name}/{key}", item)
        return
    numbers = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    if isinstance(numbers, int | float):
        yield name, float(numbers)
    elif isinstance(numbers, list) and len(numbers) <= _MAX_VALUES and all(isinstance(n, int | float) for n in numbers):
        yield from ((f"{name}/{index}", float(number)) for index, number in enumerate(numbers))
    else:
        raise UsageError(
            f"task: the metric {name!r} must compute a number, a mapping of numbers or a vector of up to "
            f"{_MAX_VALUES:,}, but gives {_describe(value)}."
        )


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"
