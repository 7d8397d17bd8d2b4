"""When to validate, on which sets, and with which weights."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from runner.data.loader import Loader
from runner.progress import Progress
from runner.task import Figure
from runner.train.best import BestTracker
from runner.train.ema import EMA
from runner.train.evaluation import Evaluator, Scores
from runner.train.optimizer_modes import optimizers_in_eval

_FIGURES_EVERY = 1000
"""Figures are drawn at the first validation after each such number of steps, and at the last."""


@dataclass(frozen=True)
class Validation:
    evaluator: Evaluator
    val_loaders: Mapping[str, Loader]
    """By the prefix of their metrics: `val`, or `val/NAME` for each named set."""
    test_loader: Loader | None
    best: BestTracker
    every: int
    ema: EMA | None = None
    optimizers: Sequence[Optimizer] = ()
    watched: Sequence[str] = ()
    """The metrics that are monitored or steer a schedule, if there are callbacks that might log them."""

    @property
    def nan_metrics(self) -> dict[str, float]:
        """NaN for each metric that the task declares. A task leaves out one that is undefined, as AUC on one class."""
        return dict.fromkeys(declared_metrics(self.evaluator.task, self.val_loaders), math.nan)

    def due(self, progress: Progress) -> bool:
        return progress.step % self.every == 0 or progress.ended is not None

    def awaited_from_callbacks(self, metrics: Mapping[str, float]) -> list[str]:
        """The watched metrics that validation does not give. The best weights wait until they are logged."""
        return [name for name in self.watched if name not in metrics and name not in self.nan_metrics]

    @contextlib.contextmanager
    def validated_weights(self) -> Iterator[None]:
        with optimizers_in_eval(self.optimizers), self.ema.applied() if self.ema else contextlib.nullcontext():
            yield

    def validate(self, progress: Progress) -> tuple[dict[str, float], dict[str, Figure]]:
        with self.validated_weights():
            metrics, by_set = self.score()
            monitor = self.best.monitor
            if monitor in self.nan_metrics and not any(name.startswith(f"{monitor}/") for name in metrics):
                metrics.setdefault(monitor, math.nan)
            if not self.awaited_from_callbacks(metrics):
                self.best.update(progress.step, metrics)
            figures: dict[str, Figure] = {}
            if progress.step % _FIGURES_EVERY < self.every or progress.ended or self.best.out_of_patience:
                for prefix in by_set or ["val"]:
                    figures |= _prefixed(prefix, self.evaluator.figures(by_set.get(prefix)))
            return metrics, figures

    def score(self) -> tuple[dict[str, float], dict[str, Scores]]:
        """The metrics of the weights that the module has now, and each set's scores."""
        by_set = {prefix: self.evaluator(loader) for prefix, loader in self.val_loaders.items()}
        metrics = _prefixed("val", _mean_over_sets([scores.metrics for scores in by_set.values()]))
        for prefix, scores in by_set.items():
            metrics |= _prefixed(prefix, scores.metrics)
        return metrics, by_set

    def test_best(self, last_step: int) -> tuple[dict[str, float], dict[str, Figure]]:
        """Put the best weights in the module, and score them on the test rows."""
        self.best.load_best_weights(last_step, self.evaluator.device)
        if not self.test_loader:
            return {}, {}
        scores = self.evaluator(self.test_loader)
        return _prefixed("test", scores.metrics), _prefixed("test", self.evaluator.figures(scores))


def declared_metrics(task: Any, sets: Collection[str]) -> list[str]:
    names = getattr(task, "names", None)
    if not isinstance(names, list | tuple):  # A user's task may keep something else under that name.
        return []
    return [f"{prefix}/{name}" for prefix in dict.fromkeys(["val", *sets] if sets else []) for name in names]


def _mean_over_sets(sets: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each set counts the same, however many rows it has. A metric that some set lacks has no mean."""
    shared = [name for name in sets[0] if all(name in metrics for metrics in sets)] if sets else []
    return {name: sum(metrics[name] for metrics in sets) / len(sets) for name in shared}


def _prefixed(split: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{split}/{name}": value for name, value in values.items()}
