"""Weighted means of what the steps report, without waiting for the device at each one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.distributed.context import Distributed
from runner.errors import Diverged

CAPACITY = 1000
"""The most steps whose readings wait on the device."""

_MAX_SKIPS = 100


class WeightedMetric(NamedTuple):
    name: str
    mean: Tensor | float
    weight: Tensor | float


def fetched(readings: Sequence[WeightedMetric]) -> list[tuple[str, float, float]]:
    """The readings as plain numbers. Each dtype is fetched in one piece: in a common one, a count might be rounded."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for reading in readings:
        for each in reading[1:]:
            if isinstance(each, Tensor) and not each.is_cpu:
                by_dtype.setdefault(each.dtype, []).append(each)
    values = {dtype: iter(torch.stack(tensors).tolist()) for dtype, tensors in by_dtype.items()}

    def number(each: Tensor | float) -> float:
        return float(next(values[each.dtype]) if isinstance(each, Tensor) and not each.is_cpu else each)

    return [(name, number(mean), number(weight)) for name, mean, weight in readings]


class Means:
    """Sums in double precision and in a fixed order, so that it does not matter when the terms were fetched."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}

    def add(self, name: str, mean: float, weight: float) -> None:
        if weight:
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += mean * weight
            sums[1] += weight

    def values(self) -> dict[str, float]:
        means = {name: total / weight for name, (total, weight) in self.sums.items()}
        phases = [mean for name, mean in means.items() if name.endswith("/loss")]
        return {"loss": sum(phases)} | means if phases else means


class Meter:
    """The training metrics since they were last logged. Every rank holds the sums over all ranks."""

    def __init__(self, distributed: Distributed, skips_overflows: bool) -> None:
        self.distributed, self.skips_overflows = distributed, skips_overflows
        self.means = Means()
        self.skips = 0
        self._waiting: list[tuple[int, list[WeightedMetric]]] = []

    def add(self, step: int, readings: list[WeightedMetric]) -> None:
        self._waiting.append((step, readings))
        if len(self._waiting) == CAPACITY:
            self.settle()

    def take(self) -> dict[str, float]:
        self.settle()
        means, self.means = self.means, Means()
        return means.values()

    def settle(self) -> None:
        """Fetch the waiting readings, and raise `Diverged` for the first step whose loss is not finite."""
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        numbers = iter(fetched([reading for _, readings in waiting for reading in readings]))
        own = [[next(numbers) for _ in readings] for _, readings in waiting]
        for (step, _), *by_rank in zip(waiting, *self.distributed.all_gather(own), strict=True):
            self._count(step, [reading for readings in by_rank for reading in readings])

    def _count(self, step: int, readings: list[tuple[str, float, float]]) -> None:
        for name, mean, _ in readings:
            if not math.isfinite(mean) and name.rpartition("/")[2] == "loss":
                self.skips += 1
                if not self.skips_overflows:
                    raise self.distributed.raised_on_all_ranks(Diverged(step, f"the training loss is {mean}"))
                if self.skips == _MAX_SKIPS:
                    raise self.distributed.raised_on_all_ranks(
                        Diverged(step, f"the fp16 loss has overflowed {_MAX_SKIPS} times in a row")
                    )
                return
        self.skips = 0
        for reading in readings:
            self.means.add(*reading)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return {"sums": self.means.sums, "skips": self.skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means.sums, self.skips = state["sums"], state["skips"]
