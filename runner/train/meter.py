"""Weighted means of what the steps report, without waiting for the device at each step."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.distributed.context import Distributed
from runner.errors import Diverged

MAX_PENDING_STEPS = 1000
"""The most steps whose metrics stay on the device before they are fetched."""

_MAX_OVERFLOWS = 100


class WeightedMetric(NamedTuple):
    """A batch's mean, and what it was taken over: its rows or its tokens, say."""

    name: str
    mean: Tensor | float
    weight: Tensor | float


def to_floats(groups: Sequence[Sequence[WeightedMetric]]) -> list[list[tuple[str, float, float]]]:
    """The metrics of several steps or batches.

    This syncs with the device once for each dtype. In a common dtype, a large count might be rounded.
    """
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for metric in itertools.chain.from_iterable(groups):
        for value in metric[1:]:
            if isinstance(value, Tensor) and not value.is_cpu:
                by_dtype.setdefault(value.dtype, []).append(value)
    fetched = {dtype: iter(torch.stack(tensors).tolist()) for dtype, tensors in by_dtype.items()}

    def to_float(value: Tensor | float) -> float:
        return float(next(fetched[value.dtype]) if isinstance(value, Tensor) and not value.is_cpu else value)

    return [[(name, to_float(mean), to_float(weight)) for name, mean, weight in metrics] for metrics in groups]


class WeightedMeans:
    """It sums in double precision and in a fixed order, so that it does not matter when the terms were fetched."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}

    def add(self, name: str, mean: float, weight: float) -> None:
        if weight:
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += mean * weight
            sums[1] += weight

    def compute(self) -> dict[str, float]:
        """The means by name. With several phases, `loss` is the sum of theirs."""
        means = {name: total / weight for name, (total, weight) in self.sums.items()}
        phase_losses = [mean for name, mean in means.items() if name.endswith("/loss")]
        return {"loss": sum(phase_losses)} | means if phase_losses else means


class Meter:
    """The training metrics since they were last logged. Every rank holds the sums over all ranks."""

    def __init__(self, distributed: Distributed, skip_overflows: bool) -> None:
        self.distributed, self.skip_overflows = distributed, skip_overflows
        self.means = WeightedMeans()
        self.overflows_in_a_row = 0
        self._pending: list[tuple[int, list[WeightedMetric]]] = []

    def add(self, step: int, metrics: list[WeightedMetric]) -> None:
        self._pending.append((step, metrics))
        if len(self._pending) == MAX_PENDING_STEPS:
            self._flush()

    def compute_and_reset(self) -> dict[str, float]:
        self._flush()
        means, self.means = self.means, WeightedMeans()
        return means.compute()

    def state_dict(self) -> dict[str, Any]:
        self._flush()
        return {"sums": self.means.sums, "skips": self.overflows_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means.sums, self.overflows_in_a_row = state["sums"], state["skips"]

    def _flush(self) -> None:
        """Fetch the pending metrics, and raise `Diverged` for the first step whose loss is not finite."""
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        by_step = to_floats([metrics for _, metrics in pending])
        for (step, _), *by_rank in zip(pending, *self.distributed.all_gather(by_step), strict=True):
            self._add_step(step, [metric for metrics in by_rank for metric in metrics])

    def _add_step(self, step: int, metrics: list[tuple[str, float, float]]) -> None:
        for name, mean, weight in metrics:
            # A mean over nothing, such as over a micro-batch without labels, is NaN and does not count.
            if weight and not math.isfinite(mean) and name.rpartition("/")[2] == "loss":
                self.overflows_in_a_row += 1
                if self.skip_overflows and self.overflows_in_a_row != _MAX_OVERFLOWS:
                    return
                overflow = f"the fp16 loss has overflowed {_MAX_OVERFLOWS} times in a row"
                cause = overflow if self.skip_overflows else f"the training loss is {mean}"
                raise self.distributed.raised_on_all_ranks(Diverged(step, cause))
        self.overflows_in_a_row = 0
        for metric in metrics:
            self.means.add(*metric)
