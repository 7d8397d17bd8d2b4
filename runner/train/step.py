"""One optimizer update: forward, backward, clipping, the optimizer and the moving average."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.loader import StepBatch
from runner.errors import UsageError
from runner.task import Batch, Loss
from runner.train.backend import DeterminismFallback
from runner.train.ema import EMA
from runner.train.meter import WeightedMetric

_NOTHING = contextlib.nullcontext()


def as_loss(outcome: Any) -> Loss:
    loss = outcome if isinstance(outcome, Loss) else Loss(outcome)
    if not isinstance(loss.value, Tensor) or loss.value.ndim:
        got = (
            f"a tensor of shape {list(loss.value.shape)}" if isinstance(loss.value, Tensor) else type(outcome).__name__
        )
        raise UsageError(f"task: expected the batch's mean loss, as a scalar tensor or a runner.Loss, but got {got}.")
    return loss


def weighted_metrics(loss: Loss, rows: int, prefix: str = "") -> list[WeightedMetric]:
    weight = rows if loss.weight is None else _number(loss.weight, "the weight")
    readings = [WeightedMetric(prefix + "loss", loss.value.detach(), weight)]
    for name, mean in loss.metrics.items():
        if name == "loss":
            raise UsageError("task: 'loss' is the name under which Loss.value is logged. Give the metric another.")
        value = _number(mean, f"the metric {name!r}")
        # It is read many steps later, by when a view of a parameter or a buffer would have changed.
        readings.append(WeightedMetric(prefix + name, value.clone() if isinstance(value, Tensor) else value, weight))
    return readings


def _number(value: Any, what: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().squeeze() if value.ndim or value.requires_grad else value
    if isinstance(value, Real):
        return float(value)
    got = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise UsageError(f"task: {what} must be one number for the whole batch, but is {got}.")


@dataclass
class PhaseStep:
    """A phase, ready to run."""

    prefix: str
    loss: Callable[[Batch], Any]
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None = None
    no_sync: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Within this, a backward pass keeps its gradients on this rank."""
    denominator_carrier: nn.Parameter | None = None
    """Its gradient is this rank's loss weight, which so travels with the gradients and needs no collective."""
    parameters: list[nn.Parameter] = field(init=False)

    def __post_init__(self) -> None:
        self.parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        self.groups = len(self.optimizer.param_groups)


def _total(weights: list[Any], phase: PhaseStep) -> Tensor:
    return sum(weights, torch.zeros((), device=phase.parameters[0].device)).detach().float()


@dataclass
class TrainStep:
    phases: Sequence[PhaseStep]
    finish: Callable[[Batch], Batch]
    autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    clip_norm: float | None = None
    ema: EMA | None = None
    divided: bool = False
    """Whether an update can come in several pieces: accumulation slices, or the shares of ranks."""
    ranks: int = 1
    determinism_fallback: DeterminismFallback | None = None

    def __call__(self, update: StepBatch) -> list[WeightedMetric]:
        batches = [(self.finish(staged), rows) for staged, rows in update.micro_batches]
        readings = []
        for phase in self.phases:
            readings += self.gradients(phase, batches, update.rows)
            self.optimizer_step(phase)
        if self.ema:
            self.ema.update()
        return readings

    def gradients(self, phase: PhaseStep, batches: list[tuple[Batch, int]], rows: int) -> list[WeightedMetric]:
        """Leave the gradient of the whole update's mean loss on the turn's parameters."""
        if self.determinism_fallback:
            return self.determinism_fallback(self._gradients, phase, batches, rows)
        return self._gradients(phase, batches, rows)

    def _gradients(self, phase: PhaseStep, batches: list[tuple[Batch, int]], all_rows: int) -> list[WeightedMetric]:
        for parameter in phase.parameters:
            parameter.grad = None
        readings: list[WeightedMetric] = []
        weights, by_rows = [], phase.denominator_carrier is None
        inputs = (
            [*phase.parameters, *([] if phase.denominator_carrier is None else [phase.denominator_carrier])]
            if len(self.phases) > 1
            else None
        )
        for position, (batch, rows) in enumerate(batches, start=1):
            with phase.no_sync() if position < len(batches) else _NOTHING:
                with self.autocast():
                    loss = as_loss(phase.loss(batch))
                value, own = loss.value, weighted_metrics(loss, rows, phase.prefix)
                if self.divided:
                    weight = own[0].weight if rows else 0
                    value = value * (weight * (self.ranks / all_rows))  # Ranks average their gradients.
                    weights.append(weight)
                    by_rows &= loss.weight is None
                    if phase.denominator_carrier is not None and position == len(batches):
                        phase.denominator_carrier.grad = _total(weights, phase) * self.ranks
                if phase.parameters:
                    value = phase.scaler.scale(value) if phase.scaler else value
                    value.backward(inputs=inputs)
            if rows:
                readings += own
        if not by_rows and phase.parameters:
            self._reweigh(
                phase,
                _total(weights, phase) if phase.denominator_carrier is None else phase.denominator_carrier.grad,
                all_rows,
            )
        return readings

    def _reweigh(self, phase: PhaseStep, total: Any, rows: int) -> None:
        """The pieces were divided by the rows, as their total weight was not yet known. Now it is."""
        gradients = [each.grad for each in phase.parameters if each.grad is not None]
        torch._foreach_mul_(gradients, torch.where(total > 0, rows / total, 0.0))

    def optimizer_step(self, phase: PhaseStep) -> None:
        if len(phase.optimizer.param_groups) != phase.groups:
            raise UsageError(
                "callbacks: a parameter group was added or removed during the run, which a resume cannot follow. "
                "Leave the parameters trainable at first, and switch their requires_grad in on_before_step."
            )
        if not phase.parameters:
            return
        if self.clip_norm is not None:
            if phase.scaler:
                phase.scaler.unscale_(phase.optimizer)
            nn.utils.clip_grad_norm_(phase.parameters, self.clip_norm)
        if phase.scaler:
            phase.scaler.step(phase.optimizer)
            phase.scaler.update()
        else:
            phase.optimizer.step()
