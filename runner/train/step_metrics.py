"""What one step's metrics say of that step alone: its loss, and the norm of its gradient."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from runner.train.meter import WeightedMetric

_GRADIENT_NORM = "grad_norm"


def gradient_norm_metric(prefix: str, norm: Tensor) -> WeightedMetric:
    """Its weight of 0 keeps it out of the meter's means, and so out of checkpoints."""
    return WeightedMetric(prefix + _GRADIENT_NORM, norm, 0.0)


def gradient_norms(metrics: Sequence[WeightedMetric]) -> Iterator[tuple[str, float]]:
    """Each phase's norm, unless fp16 has overflowed. This syncs with the device."""
    for name, norm, _ in metrics:
        if name.rpartition("/")[2] == _GRADIENT_NORM and math.isfinite(value := float(norm)):
            yield name, value


def step_loss(metrics: Sequence[WeightedMetric], device: torch.device) -> Tensor:
    """The weighted mean over the micro-batches, summed over the phases. It is NaN on a rank that had no rows."""
    by_phase: dict[str, list[WeightedMetric]] = {}
    for metric in metrics:
        if metric.name.rpartition("/")[2] == "loss":
            by_phase.setdefault(metric.name, []).append(metric)
    phases = [by_phase["loss"]] if "loss" in by_phase else by_phase.values()
    return torch.full((), 0.0 if phases else math.nan, device=device) + sum(map(_weighted_mean, phases))


def _weighted_mean(parts: list[WeightedMetric]) -> Tensor | float:
    if len(parts) == 1:
        return parts[0].mean
    return sum(map(_total, parts)) / sum(part.weight for part in parts)


def _total(part: WeightedMetric) -> Tensor | float:
    """A mean over nothing may be NaN, and adds 0."""
    total = part.mean * part.weight
    if not isinstance(part.weight, Tensor) and part.weight:
        return total
    return torch.where(torch.as_tensor(part.weight) != 0, total, 0)
