"""The built-in curves: values as functions of n, the number of finished steps or epochs.

`binding.bind_curve` validates each argument against its type annotation.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from runner.errors import UsageError, suggest
from runner.typed import Count, Fraction, Natural, Positive, Rule

Curve = Callable[[int], float]
Milestones = Annotated[list[Natural], Rule("in increasing order", lambda values: values == sorted(values))]
Factor = Annotated[float, Rule("above 0 and below 1", lambda value: 0 < value < 1)]
Span = Annotated[
    float, Rule("a share below 1 or a whole number", lambda value: 0 <= value < 1 or (value > 0 and value % 1 == 0))
]


def constant(n: int, *, initial_value: float) -> float:
    """initial_value, always."""
    return initial_value


def linear(
    n: int, *, initial_value: float, step_constant: Natural = 0, step_max_value: Natural, max_value: float
) -> float:
    """initial_value through step_constant, then a line to max_value at step_max_value, where it stays."""
    if n <= step_constant:
        return initial_value
    if n >= step_max_value:
        return max_value
    return initial_value + (max_value - initial_value) * (n - step_constant) / (step_max_value - step_constant)


def exponential(n: int, *, initial_value: float, gamma: Positive) -> float:
    """initial_value * gamma ** n."""
    return initial_value * gamma**n


def step(n: int, *, initial_value: float, gamma: Positive, step_size: Count) -> float:
    """initial_value * gamma ** (n // step_size)."""
    return initial_value * gamma ** (n // step_size)


def multistep(n: int, *, initial_value: float, gamma: Positive, milestones: Milestones) -> float:
    """initial_value * gamma ** (number of milestones reached)."""
    return initial_value * gamma ** bisect.bisect_right(milestones, n)


def cosine(n: int, *, initial_value: float, length: Count, warmup: Natural = 0, final_value: float = 0.0) -> float:
    """A line up to initial_value at warmup, then half a cosine to final_value at length, where it stays.

    The line is initial_value * (n + 1) / (warmup + 1), so that the first update does not get a learning rate of 0.
    """
    if n < warmup:
        return initial_value * (n + 1) / (warmup + 1)
    if n >= length:
        return final_value
    return final_value + (initial_value - final_value) * (1 + math.cos(math.pi * (n - warmup) / (length - warmup))) / 2


def wsd(
    n: int,
    *,
    initial_value: float,
    length: Count,
    warmup: Natural = 0,
    decay: Span = 0.2,
    shape: Literal["linear", "cosine", "sqrt"] = "linear",
    final_value: float = 0.0,
) -> float:
    """Warm-up, stable, decay: `cosine`'s warm-up, then initial_value, then a decay to final_value at length.

    `decay` is a share of length if it is below 1, or else a count. After a part x of it, what is left of the drop is
    1 - x, (1 + cos(pi * x)) / 2 or 1 - sqrt(x). No value before the decay depends on length, so that runs of
    different budgets can share those steps.
    """
    start = max(0, length - round(decay * length if decay < 1 else decay))
    # A run so short that its decay begins within the warm-up decays from the value that it has reached.
    warmed = min(n, start)
    peak = initial_value * (warmed + 1) / (warmup + 1) if warmed < warmup else initial_value
    if n <= start:
        return peak
    if n >= length:
        return final_value
    x = (n - start) / (length - start)
    left = {"linear": 1 - x, "cosine": (1 + math.cos(math.pi * x)) / 2, "sqrt": 1 - math.sqrt(x)}[shape]
    return final_value + (peak - final_value) * left


def chain(n: int, *, curves: Sequence[Curve], boundaries: Milestones) -> float:
    """Each curve in turn. The next one takes over at a boundary, and counts its n from there."""
    index = bisect.bisect_right(boundaries, n)
    return curves[index](n - boundaries[index - 1] if index else n)


@dataclass(kw_only=True)
class Plateau:
    """initial_value * factor ** reductions, with a reduction after more than `patience` validations without progress.

    The state holds counts and not the value, so a run that is continued with another initial_value uses that one.
    """

    initial_value: float
    factor: Factor = 0.1
    patience: Natural = 10
    threshold: Fraction = 1e-4
    cooldown: Natural = 0
    min_value: float = 0.0
    metric: str = "val/loss"
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        self.best: float | None = None
        # `bad` counts the validations without progress, and `cooling` those that are left of the cooldown.
        self.reductions = self.bad = self.cooling = 0

    def __call__(self, n: int) -> float:
        return max(self.initial_value * self.factor**self.reductions, min(self.min_value, self.initial_value))

    def observe(self, metrics: Mapping[str, Any]) -> None:
        if self.metric not in metrics:
            raise UsageError(f"validation gives no metric {self.metric!r}. {suggest(self.metric, metrics)}")
        score = math.nan if metrics[self.metric] is None else float(metrics[self.metric])
        if self._improves(score):
            self.best, self.bad = score, 0
        else:
            self.bad += 1
        if self.cooling:
            self.cooling, self.bad = self.cooling - 1, 0
        if self.bad > self.patience:
            self.reductions += self(0) > self.min_value
            self.cooling, self.bad = self.cooldown, 0

    def _improves(self, score: float) -> bool:
        if self.best is None or not math.isfinite(score):
            return math.isfinite(score)
        gain = self.best - score if self.mode == "min" else score - self.best
        return gain > self.threshold * abs(self.best)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("metric", "mode", "best", "reductions", "bad", "cooling")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reductions, self.cooling = state["reductions"], state["cooling"]
        same_metric = (state["metric"], state["mode"]) == (self.metric, self.mode)
        self.best, self.bad = (state["best"], state["bad"]) if same_metric else (None, 0)


plateau = Plateau

CURVES: dict[str, Callable[..., Any]] = {
    "constant": constant,
    "linear": linear,
    "exponential": exponential,
    "step": step,
    "multistep": multistep,
    "cosine": cosine,
    "wsd": wsd,
    "plateau": plateau,
    "chain": chain,
}
