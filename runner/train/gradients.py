"""The forward and backward passes of a step, over its micro-batches and ranks."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from runner.data.loader import StepBatch
from runner.state.shards import local
from runner.task import Batch
from runner.train.determinism import DeterminismFallback
from runner.train.meter import WeightedMetric
from runner.train.task_output import as_loss, weighted_metrics

ContextFactory: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class PhaseLoss:
    """A phase's loss as a function of the batch, with the model in it: plain, compiled, or wrapped in DDP."""

    compute: Callable[[Batch], Any]
    metric_prefix: str = ""
    no_sync: ContextFactory = contextlib.nullcontext
    """Within this, a backward pass keeps its gradients on this rank."""
    # DDP all-reduces every gradient. Storing the loss denominator in a dummy parameter's .grad
    # sums it over ranks in that same all-reduce, without a collective of its own.
    denominator_carrier: nn.Parameter | None = None


@dataclass(frozen=True)
class GradientAccumulator:
    """Leaves the gradient of the whole batch's mean loss on the parameters, however the batch was divided.

    A micro-batch's mean loss counts in proportion to its weight, which is its rows unless the task gives another. The
    sum of those weights, the loss denominator, is known only at the end. So each loss is divided by the batch's rows
    at first, and the gradients are rescaled afterwards if the denominator turns out to be something else.
    """

    autocast: ContextFactory = contextlib.nullcontext
    accumulate: int = 1
    world_size: int = 1
    several_phases: bool = False
    determinism_fallback: DeterminismFallback | None = None

    def __call__(
        self, loss: PhaseLoss, params: list[nn.Parameter], batch: StepBatch, scaler: torch.amp.GradScaler | None = None
    ) -> list[WeightedMetric]:
        if self.determinism_fallback:
            accumulate = functools.partial(self._accumulate, loss, params, batch, scaler)
            return self.determinism_fallback(accumulate, loss.metric_prefix, batch)
        return self._accumulate(loss, params, batch, scaler)

    def _accumulate(
        self, phase_loss: PhaseLoss, params: list[nn.Parameter], batch: StepBatch, scaler: torch.amp.GradScaler | None
    ) -> list[WeightedMetric]:
        for param in params:
            param.grad = None
        carrier, inputs = phase_loss.denominator_carrier, self._backward_inputs(phase_loss, params)
        metrics: list[WeightedMetric] = []
        weights, has_weights = [], False
        for number, (micro_batch, rows) in enumerate(batch.micro_batches, start=1):
            is_last = number == len(batch.micro_batches)
            with contextlib.nullcontext() if is_last else phase_loss.no_sync():
                with self.autocast():
                    loss = as_loss(phase_loss.compute(micro_batch))
                value, new_metrics = loss.value, weighted_metrics(loss, rows, phase_loss.metric_prefix)
                if self.accumulate > 1 or self.world_size > 1:
                    weights.append(new_metrics[0].weight if rows else 0)
                    has_weights |= loss.weight is not None
                    # DDP averages over the ranks, and the factor world_size turns that into a sum.
                    value = value * (weights[-1] * (self.world_size / batch.rows))
                    if carrier is not None and is_last:
                        carrier.grad = total_weight(weights, carrier.device) * self.world_size
                if params:
                    (scaler.scale(value) if scaler else value).backward(inputs=inputs)
            if rows:
                metrics += new_metrics
        if params and (denominator := self._denominator(phase_loss, weights, has_weights, params)) is not None:
            factor = torch.where(denominator > 0, batch.rows / denominator, 0.0)
            for param in params:
                if param.grad is not None:
                    local(param.grad).mul_(factor)
        return metrics

    def _backward_inputs(self, phase_loss: PhaseLoss, params: list[nn.Parameter]) -> list[nn.Parameter] | None:
        """A phase's loss may pass through another phase's parameters, which must get no gradient from it."""
        carrier = phase_loss.denominator_carrier
        return [*params, *([] if carrier is None else [carrier])] if self.several_phases else None

    def _denominator(
        self, phase_loss: PhaseLoss, weights: list[Any], has_weights: bool, params: list[nn.Parameter]
    ) -> Tensor | None:
        """The sum of all ranks' weights, or None if that is sure to be the batch's rows."""
        if phase_loss.denominator_carrier is not None:
            return phase_loss.denominator_carrier.grad
        return total_weight(weights, params[0].device) if has_weights else None


def total_weight(weights: list[Any], device: torch.device) -> Tensor:
    return sum(weights, torch.zeros((), device=device)).detach().float()
