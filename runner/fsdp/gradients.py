"""The gradients of a step, when every micro-batch's backward pass is a collective."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from runner.data.loader import StepBatch
from runner.distributed.collectives import broadcast_tensors
from runner.distributed.context import Distributed
from runner.fsdp.refusals import refusal
from runner.fsdp.units import Unit, differentiable
from runner.train.determinism import lacks_deterministic_kernel
from runner.train.gradients import GradientAccumulator, PhaseLoss, total_weight
from runner.train.meter import WeightedMetric


class UnusedParameters:
    """A rank whose code has skipped a parameter sends zeros for its gradient.

    One that no rank has used must then lose that gradient, or weight decay and momentum would move it.
    """

    def __init__(self, units: Sequence[Unit], distributed: Distributed) -> None:
        self.distributed, self._used, self._hooked = distributed, set[str](), set[str]()
        self._params = {name: param for unit in units for name, param in unit.parameters()}
        torch_sends_zeros = hasattr(units[-1].module, "set_reduce_scatter_unused_params")  # Older releases lack it.
        if torch_sends_zeros:
            units[-1].module.set_reduce_scatter_unused_params(True)
        for unit in units:
            unit.module.register_forward_pre_hook(functools.partial(self._hook_gathered, unit))
            if not torch_sends_zeros:
                unit.module.register_forward_hook(functools.partial(_start_from_zeros, unit), prepend=True)

    def begin_step(self) -> None:
        self._used.clear()

    def drop_gradients(self) -> None:
        for name in self._params.keys() - set().union(*self.distributed.all_gather(self._used)):
            self._params[name].grad = None

    def _hook_gathered(self, unit: Unit, *_: Any) -> None:
        """FSDP keeps one object for each gathered parameter, and frees only its memory."""
        for name, param in unit.parameters():
            if name not in self._hooked and param.requires_grad:
                self._hooked.add(name)
                param.register_post_accumulate_grad_hook(functools.partial(self._note, name))

    def _note(self, name: str, _: torch.Tensor) -> None:
        self._used.add(name)


def _start_from_zeros(unit: Unit, _: nn.Module, __: Any, output: Any) -> None:
    """A forward hook. When the backward pass reaches the unit, each of its parameters gets a gradient of zeros."""
    params = [param for _, param in unit.parameters() if param.requires_grad]

    def fill(_: torch.Tensor) -> None:
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros(param.shape, dtype=param.dtype, device=param.device)

    for tensor in differentiable(output):
        tensor.register_hook(fill)


@dataclass(frozen=True, kw_only=True)
class ShardedLoss(PhaseLoss):
    root: Any
    distributed: Distributed
    unused: UnusedParameters | None
    """None if all code is built in, so that every rank uses the same parameters and gives the same kind of loss."""


@dataclass(frozen=True)
class ShardedAccumulator(GradientAccumulator):
    """Each micro-batch's gradients are reduced at once. Putting that off would leave them whole on every rank."""

    def _accumulate(
        self, phase_loss: PhaseLoss, params: list[nn.Parameter], batch: StepBatch, scaler: torch.amp.GradScaler | None
    ) -> list[WeightedMetric]:
        assert isinstance(phase_loss, ShardedLoss)
        if phase_loss.unused:
            phase_loss.unused.begin_step()
            # Only rank 0's buffers are saved, so no other rank's may affect training.
            broadcast_tensors(phase_loss.root.buffers())
        try:
            metrics = super()._accumulate(phase_loss, params, self._padded(batch, phase_loss.distributed), scaler)
        except RuntimeError as error:
            if lacks_deterministic_kernel(error):  # The step is about to be tried again.
                if not hasattr(phase_loss.root, "reset_iter_state"):
                    raise refusal(str(error).partition(", but")[0], "Set run.deterministic=false") from error
                phase_loss.root.reset_iter_state()
            raise
        phase_loss.root.reshard()  # A phase without parameters has no backward pass to do this.
        if phase_loss.unused:
            phase_loss.unused.drop_gradients()
        return metrics

    def _padded(self, batch: StepBatch, distributed: Distributed) -> StepBatch:
        """A rank that has fewer micro-batches than another repeats its last one, which then counts for nothing."""
        count = len(batch.micro_batches)
        if self.accumulate > 1:
            count = max(distributed.all_gather(count))
        padding = [(dict(batch.micro_batches[-1][0]), 0) for _ in range(count - len(batch.micro_batches))]
        return StepBatch([*batch.micro_batches, *padding], batch.rows)

    def _backward_inputs(self, phase_loss: PhaseLoss, params: list[nn.Parameter]) -> None:
        """The graph holds the gathered parameters, not these. Another phase clears the gradients that it gets here."""

    def _denominator(
        self, phase_loss: PhaseLoss, weights: list[Any], has_weights: bool, params: list[nn.Parameter]
    ) -> torch.Tensor | None:
        assert isinstance(phase_loss, ShardedLoss)
        if not has_weights and not phase_loss.unused:
            return None
        dist.all_reduce(denominator := total_weight(weights, params[0].device))
        return denominator
