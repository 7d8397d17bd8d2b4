"""The config's keys that hold learning rates. A suggestion scales them all alike, so that they keep their ratios."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from runner.config import Job
from runner.config_nodes import walk_mappings
from runner.errors import UsageError
from runner.overrides import as_override
from runner.schedule.options import TORCH, VALUE_KEYS, ScheduleOptions

_TORCH_KEYS = ("max_lr", "base_lr", "eta_min", "min_lr", "swa_lr")


def sets_rate(schedule: ScheduleOptions) -> bool:
    return bool(re.fullmatch(r"optimizer(\..+)?\.lr", str(schedule.target)))


def cycle_peak(job: Job) -> float | list[float] | None:
    """The `max_lr` of a scheduler such as OneCycleLR, which takes no notice of the optimizer's own rates."""
    arguments = _torch_arguments(job)
    if "max_lr" in arguments:
        return arguments["max_lr"]
    # Among a SequentialLR's schedulers, the others start from `optimizer.lr`, which may be higher than any cycle.
    peaks = [node["max_lr"] for _, node in walk_mappings(arguments, "") if node.get("max_lr")]
    highest = max(peaks, key=_first, default=0)
    return highest if _first(highest) > (job.config.optimizer.get("lr") or 0) else None


def _torch_arguments(job: Job) -> Mapping[str, Any]:
    return next((spec.arguments for spec in job.config.scheduler.values() if spec.type == TORCH), {})


def _first(peak: Any) -> Any:
    """A list has a rate for each group."""
    return peak[0] if isinstance(peak, list) else peak


def curve_peak(schedule: ScheduleOptions) -> float | None:
    """The highest value in a built-in curve's arguments. The user's own curve may read them in any way."""
    values = [value for _, value in _numbers(schedule.arguments, "", VALUE_KEYS)]
    return None if schedule.curve_code or schedule.type == TORCH else max(values, default=0)


def base_rate(job: Job) -> float:
    """The rate that a suggestion replaces: the schedule's peak, which is usually `optimizer.lr`."""
    peaks = [curve_peak(spec) for spec in job.config.scheduler.values() if spec.target == "optimizer.lr"]
    rate = _first(cycle_peak(job)) or next(iter(peaks), None) or job.config.optimizer.get("lr")
    if not rate:
        raise UsageError("optimizer.lr: find-lr needs a rate to scale. Give it any value, as in ++optimizer.lr=0.001.")
    return float(rate)


def scaling_overrides(job: Job, factor: float, compose: Callable[..., Job]) -> list[str]:
    """The overrides that multiply every rate by `factor`. A key that follows from another needs none.

    `compose` takes further overrides, and gives the job with them.
    """
    overrides: list[str] = []
    found: dict[str, float] = {}
    for key, value in _rates(job).items():
        if value and not math.isclose(found.get(key, 0), value * factor, rel_tol=1e-3):
            overrides.append(as_override(key, float(f"{value * factor:.4g}")))
            found = _rates(compose(*overrides))
    return overrides


def _rates(job: Job) -> dict[str, float]:
    is_one_cycle = _torch_arguments(job).get("max_lr")  # Only then does nothing use the optimizer's own rates.
    rates = {} if is_one_cycle else dict(_numbers(job.raw["optimizer"], "optimizer", ("lr",)))
    for name, schedule in job.config.scheduler.items():
        if sets_rate(schedule):
            rates |= _numbers(job.raw["scheduler"][name], f"scheduler.{name}", VALUE_KEYS + _TORCH_KEYS)
    return rates


def _numbers(node: Any, where: str, names: Sequence[str], named: bool = False) -> Iterator[tuple[str, float]]:
    """By dotted key, the numbers at any depth that have one of these names, or are in a list that has."""
    if isinstance(node, dict):
        for key in sorted(node, key=lambda key: key not in names):  # The shared rate comes before the groups'.
            yield from _numbers(node[key], f"{where}.{key}", names, key in names)
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _numbers(item, f"{where}.{index}", names, named)
    elif named and isinstance(node, int | float):
        yield where, node
