"""One optimizer update: forward, backward, clipping, the optimizer and the moving average."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.loader import Update
from runner.errors import UsageError
from runner.task import Batch, Loss
from runner.train.backend import Strictly
from runner.train.ema import Average
from runner.train.meter import Reading
from runner.train.optimizers import quick_step

_NOTHING = contextlib.nullcontext()


def as_loss(outcome: Any) -> Loss:
    loss = outcome if isinstance(outcome, Loss) else Loss(outcome)
    if not isinstance(loss.value, Tensor) or loss.value.ndim:
        got = (
            f"a tensor of shape {list(loss.value.shape)}" if isinstance(loss.value, Tensor) else type(outcome).__name__
        )
        raise UsageError(f"task: expected the batch's mean loss, as a scalar tensor or a runner.Loss, but got {got}.")
    return loss


def readings_of(loss: Loss, rows: int, prefix: str = "") -> list[Reading]:
    weight = rows if loss.weight is None else _number(loss.weight, "the weight")
    readings = [Reading(prefix + "loss", loss.value.detach(), weight)]
    for name, mean in loss.metrics.items():
        if name == "loss":
            raise UsageError("task: 'loss' is the name under which Loss.value is logged. Give the metric another.")
        value = _number(mean, f"the metric {name!r}")
        # It is read many steps later, by when a view of a parameter or a buffer would have changed.
        readings.append(Reading(prefix + name, value.clone() if isinstance(value, Tensor) else value, weight))
    return readings


def _number(value: Any, what: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().squeeze() if value.ndim or value.requires_grad else value
    if isinstance(value, Real):
        return float(value)
    got = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise UsageError(f"task: {what} must be one number for the whole batch, but is {got}.")


@dataclass
class Turn:
    """A phase, ready to run."""

    prefix: str
    loss: Callable[[Batch], Any]
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None = None
    unsynced: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Within this, a backward pass keeps its gradients on this rank."""
    tally: nn.Parameter | None = None
    """Its gradient is this rank's loss weight, which so travels with the gradients and needs no collective."""
    parameters: list[nn.Parameter] = field(init=False)

    def __post_init__(self) -> None:
        self.parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        self.groups = len(self.optimizer.param_groups)
        self.step = quick_step(self.optimizer)


def _total(weights: list[Any], turn: Turn) -> Tensor:
    return sum(weights, torch.zeros((), device=turn.parameters[0].device)).detach().float()


@dataclass
class Stepper:
    turns: Sequence[Turn]
    finish: Callable[[Batch], Batch]
    autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    clip_norm: float | None = None
    average: Average | None = None
    divided: bool = False
    """Whether an update can come in several pieces: accumulation slices, or the shares of ranks."""
    ranks: int = 1
    strictly: Strictly | None = None

    def __call__(self, update: Update) -> list[Reading]:
        batches = [(self.finish(staged), rows) for staged, rows in update.pieces]
        readings = []
        for turn in self.turns:
            readings += self.gradients(turn, batches, update.rows)
            self._descend(turn)
        if self.average:
            self.average.update()
        return readings

    def gradients(self, turn: Turn, batches: list[tuple[Batch, int]], rows: int) -> list[Reading]:
        """Leave the gradient of the whole update's mean loss on the turn's parameters."""
        if self.strictly:
            return self.strictly(self._gradients, turn, batches, rows)
        return self._gradients(turn, batches, rows)

    def _gradients(self, turn: Turn, batches: list[tuple[Batch, int]], all_rows: int) -> list[Reading]:
        for parameter in turn.parameters:
            parameter.grad = None
        readings: list[Reading] = []
        weights, by_rows = [], turn.tally is None
        inputs = [*turn.parameters, *([] if turn.tally is None else [turn.tally])] if len(self.turns) > 1 else None
        for position, (batch, rows) in enumerate(batches, start=1):
            with turn.unsynced() if position < len(batches) else _NOTHING:
                with self.autocast():
                    loss = as_loss(turn.loss(batch))
                value, own = loss.value, readings_of(loss, rows, turn.prefix)
                if self.divided:
                    weight = own[0].weight if rows else 0
                    value = value * (weight * (self.ranks / all_rows))  # Ranks average their gradients.
                    weights.append(weight)
                    by_rows &= loss.weight is None
                    if turn.tally is not None and position == len(batches):
                        turn.tally.grad = _total(weights, turn) * self.ranks
                if turn.parameters:
                    value = turn.scaler.scale(value) if turn.scaler else value
                    value.backward(inputs=inputs)
            if rows:
                readings += own
        if not by_rows and turn.parameters:
            self._reweigh(turn, _total(weights, turn) if turn.tally is None else turn.tally.grad, all_rows)
        return readings

    def _reweigh(self, turn: Turn, total: Any, rows: int) -> None:
        """The pieces were divided by the rows, as their total weight was not yet known. Now it is."""
        gradients = [each.grad for each in turn.parameters if each.grad is not None]
        torch._foreach_mul_(gradients, torch.where(total > 0, rows / total, 0.0))

    def _descend(self, turn: Turn) -> None:
        if len(turn.optimizer.param_groups) != turn.groups:
            raise UsageError(
                "callbacks: a parameter group was added or removed during the run, which a resume cannot follow. "
                "Leave the parameters trainable at first, and switch their requires_grad in on_before_step."
            )
        if not turn.parameters:
            return
        if self.clip_norm is not None:
            if turn.scaler:
                turn.scaler.unscale_(turn.optimizer)
            nn.utils.clip_grad_norm_(turn.parameters, self.clip_norm)
        if turn.scaler:
            turn.scaler.step(turn.optimizer)
            turn.scaler.update()
        else:
            turn.step()
