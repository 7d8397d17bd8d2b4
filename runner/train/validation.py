"""When to validate, the best weights so far, and patience."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from runner.data.loader import Loader
from runner.errors import UsageError, suggest
from runner.progress import Progress
from runner.task import Figure
from runner.train.ema import EMA
from runner.train.evaluation import Evaluator

_FIGURES_EVERY = 1000
"""Figures are drawn at the first validation after each such number of steps, and at the last."""


@dataclass
class Best:
    """The validation with the best monitored value. Without a monitor, that is the latest one."""

    monitor: str | None
    mode: str
    patience: int | None = None
    learners: nn.Module | None = None
    """The loss and the task, if they have parameters. The test needs those that went with the best weights."""
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Any] | None = None
    learnt: dict[str, Any] | None = None
    bad: int = 0
    """Validations since the best."""

    def consider(self, step: int, metrics: dict[str, float], weights: Callable[[], Mapping[str, Any]]) -> None:
        """`weights()` is called only if they are to be kept."""
        if self.monitor is None:
            better = unrivalled = True
        else:
            if self.monitor not in metrics:
                hint = suggest(self.monitor, metrics)
                raise UsageError(f"train.monitor: validation does not report {self.monitor!r}. {hint}")
            value, best = metrics[self.monitor], self.metrics.get(self.monitor, math.nan)
            unrivalled = math.isnan(best)
            better = not math.isnan(value) and (unrivalled or (value < best if self.mode == "min" else value > best))
        self.bad = 0 if better else self.bad + 1
        if better or unrivalled:
            self.step, self.metrics = step, metrics
            self.weights = _copied(weights())
            self.learnt = _copied(self.learners.state_dict()) if self.learners else None

    @property
    def exhausted(self) -> bool:
        return self.patience is not None and self.bad >= self.patience

    def state_dict(self) -> dict[str, Any]:
        state = {"step": self.step, "metrics": self.metrics, "weights": self.weights, "bad": self.bad}
        return state | {"learnt": self.learnt} if self.learnt else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics, self.weights, self.bad = (state[key] for key in ("step", "metrics", "weights", "bad"))
        self.learnt = state.get("learnt")


@dataclass
class Validation:
    evaluator: Evaluator
    val: Loader | None
    test: Loader | None
    best: Best
    every: int
    ema: EMA | None = None

    @property
    def undefined(self) -> dict[str, float]:
        """NaN for each metric that the task names, since it leaves out those that a validation does not define."""
        return {f"val/{name}": math.nan for name in getattr(self.evaluator.task, "names", None) or ()}

    def due(self, progress: Progress) -> bool:
        return progress.step % self.every == 0 or progress.ended is not None

    def validate(self, progress: Progress) -> tuple[dict[str, float], dict[str, Figure]]:
        with self.ema.applied() if self.ema else contextlib.nullcontext():
            scores = self.evaluator(self.val) if self.val else None
            metrics = _prefixed("val", scores.metrics) if scores else {}
            if (monitor := self.best.monitor) in self.undefined:
                metrics.setdefault(monitor, math.nan)
            self.best.consider(progress.step, metrics, self.evaluator.module.state_dict)
            draw = progress.step % _FIGURES_EVERY < self.every or progress.ended or self.best.exhausted
            return metrics, _prefixed("val", self.evaluator.figures(scores)) if draw else {}

    def test_best(self) -> tuple[dict[str, float], dict[str, Figure]]:
        """Put the best weights in the module, and score them on the test rows."""
        assert self.best.weights is not None, "the last step is always validated"
        self.evaluator.module.load_state_dict(self.best.weights)
        if self.best.learners and self.best.learnt:
            self.best.learners.load_state_dict(self.best.learnt)
        if not self.test:
            return {}, {}
        scores = self.evaluator(self.test)
        return _prefixed("test", scores.metrics), _prefixed("test", self.evaluator.figures(scores))


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in state.items()
    }


def _prefixed(split: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{split}/{name}": value for name, value in values.items()}
