"""When to validate, and on which weights."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from runner.data.loader import Loader
from runner.progress import Progress
from runner.task import Figure
from runner.train.best import BestTracker
from runner.train.ema import EMA
from runner.train.evaluation import Evaluator
from runner.train.optimizer_modes import optimizers_in_eval

_FIGURES_EVERY = 1000
"""Figures are drawn at the first validation after each such number of steps, and at the last."""


@dataclass(frozen=True)
class Validation:
    evaluator: Evaluator
    val_loader: Loader | None
    test_loader: Loader | None
    best: BestTracker
    every: int
    ema: EMA | None = None
    optimizers: Sequence[Optimizer] = ()

    @property
    def nan_metrics(self) -> dict[str, float]:
        """NaN for each metric that the task declares. A task leaves out one that is undefined, as AUC on one class."""
        return {f"val/{name}": math.nan for name in getattr(self.evaluator.task, "names", None) or ()}

    def due(self, progress: Progress) -> bool:
        return progress.step % self.every == 0 or progress.ended is not None

    def validate(self, progress: Progress) -> tuple[dict[str, float], dict[str, Figure]]:
        with optimizers_in_eval(self.optimizers), self.ema.applied() if self.ema else contextlib.nullcontext():
            scores = self.evaluator(self.val_loader) if self.val_loader else None
            metrics = _prefixed("val", scores.metrics) if scores else {}
            if (monitor := self.best.monitor) in self.nan_metrics:
                metrics.setdefault(monitor, math.nan)
            self.best.update(progress.step, metrics)
            draw = progress.step % _FIGURES_EVERY < self.every or progress.ended or self.best.out_of_patience
            return metrics, _prefixed("val", self.evaluator.figures(scores)) if draw else {}

    def test_best(self) -> tuple[dict[str, float], dict[str, Figure]]:
        """Put the best weights in the module, and score them on the test rows."""
        self.best.load_best_weights(self.evaluator.device)
        if not self.test_loader:
            return {}, {}
        scores = self.evaluator(self.test_loader)
        return _prefixed("test", scores.metrics), _prefixed("test", self.evaluator.figures(scores))


def _prefixed(split: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{split}/{name}": value for name, value in values.items()}
