"""When to validate, the best weights so far, and early stopping."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.data.loader import Loader
from runner.errors import UsageError, suggest
from runner.progress import Progress
from runner.state.codec import map_tensors
from runner.state.on_device import OnDevice
from runner.task import Figure
from runner.train.ema import EMA
from runner.train.evaluation import Evaluator
from runner.train.optimizer_modes import optimizers_in_eval

_FIGURES_EVERY = 1000
"""Figures are drawn at the first validation after each such number of steps, and at the last."""


@dataclass
class BestTracker:
    """Keeps the weights of the validation with the best monitored value. Without a monitor, that is the latest."""

    module: nn.Module
    aux_modules: nn.ModuleDict
    monitor: str | None
    mode: str
    patience: int | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Any] | None = None
    aux_weights: dict[str, Any] | None = None
    """Those of the loss and the task, if they have parameters. The test needs the ones that went with `weights`."""
    validations_since_best: int = 0

    def update(self, step: int, metrics: dict[str, float]) -> None:
        if self.monitor is None:
            improved = has_no_best = True
        else:
            if self.monitor not in metrics:
                hint = suggest(self.monitor, metrics)
                raise UsageError(f"train.monitor: validation does not report {self.monitor!r}. {hint}")
            value, best = metrics[self.monitor], self.metrics.get(self.monitor, math.nan)
            has_no_best = math.isnan(best)
            improved = not math.isnan(value) and (has_no_best or (value < best if self.mode == "min" else value > best))
        self.validations_since_best = 0 if improved else self.validations_since_best + 1
        if improved or has_no_best:
            self.step, self.metrics = step, metrics
            self.weights = _copy_to_cpu(self.module.state_dict())
            has_aux_params = bool(list(self.aux_modules.parameters()))
            self.aux_weights = _copy_to_cpu(self.aux_modules.state_dict()) if has_aux_params else None

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.validations_since_best >= self.patience

    def load_best_weights(self, device: torch.device) -> None:
        assert self.weights is not None, "the last step is always validated"
        OnDevice(self.module, device).load_state_dict(self.weights)
        if self.aux_weights and list(self.aux_modules.parameters()):
            OnDevice(self.aux_modules, device).load_state_dict(self.aux_weights)

    def state_dict(self) -> dict[str, Any]:
        state = {"step": self.step, "metrics": self.metrics, "weights": self.weights}
        return state | {"bad": self.validations_since_best} | ({"learnt": self.aux_weights} if self.aux_weights else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics, self.weights = state["step"], state["metrics"], state["weights"]
        self.validations_since_best, self.aux_weights = state["bad"], state.get("learnt")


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


def _copy_to_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: map_tensors(lambda tensor: tensor.to("cpu", copy=True), value, f"state['model'][{key!r}]")
        for key, value in state.items()
    }


def _prefixed(split: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{split}/{name}": value for name, value in values.items()}
