"""DistributedDataParallel around each phase of a step, and the state that differs between ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.data.devices import move_to_device
from runner.distributed.context import Distributed
from runner.state.manager import StateDictSource
from runner.task import Batch, Loss
from runner.train.step import PhaseStep, TrainStep, as_loss


class _PhaseModule(nn.Module):
    """Shows DDP one phase's parameters and its loss, so that a task may call the model in any way that it likes."""

    def __init__(self, phase: PhaseStep, buffered: Sequence[nn.Module]) -> None:
        super().__init__()
        self.compute, self.denominator_carrier, self.buffered = phase.loss, phase.denominator_carrier, tuple(buffered)
        self.trained = nn.ModuleList(map(_holder, phase.parameters))

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        """DDP gives every rank rank 0's before each step. Only those are saved, so no other may affect training."""
        buffers = (each for module in self.buffered for each in module.buffers())
        return ((str(index), each) for index, each in enumerate(buffers))

    def forward(self, batch: Callable[[], Batch]) -> Tensor:
        self.loss = as_loss(self.compute(batch()))
        return self.loss.value if self.denominator_carrier is None else self.loss.value + 0 * self.denominator_carrier


def _holder(parameter: nn.Parameter) -> nn.Module:
    """DDP expects a sparse gradient only for the weight of a sparse Embedding."""
    holder = nn.Embedding(1, 1, sparse=True) if getattr(parameter.grad, "is_sparse", False) else nn.Module()
    holder.weight = parameter
    return holder


def _wrap(phase: PhaseStep, buffered: Sequence[nn.Module], find_unused: bool) -> None:
    module = _PhaseModule(phase, buffered)
    parallel = DistributedDataParallel(module, find_unused_parameters=find_unused, gradient_as_bucket_view=True)

    def loss(batch: Batch) -> Loss:
        value = parallel(lambda: batch)  # Hidden in a function, the batch is spared DDP's search for tensors.
        return Loss(value, module.loss.weight, module.loss.metrics)

    phase.loss, phase.no_sync = loss, parallel.no_sync


def distribute(train_step: TrainStep, modules: Sequence[nn.Module], example: Batch, rows: int, builtin: bool) -> None:
    """Make the stepper average its gradients over the ranks.

    `builtin`: every step uses the same parameters, and training reads no buffer that it changes.

    This runs the model on `example`, and the caller undoes what that changes. DDP lays its buckets out anew after its
    first backward pass, and the layout decides the order in which three or more ranks are added up. If that pass were
    a real step, a resumed run would differ from an unbroken one. Searching for unused parameters fixes the layout too.
    """
    for phase in train_step.phases:
        if phase.parameters:
            train_step.gradients(phase, [(example, rows)], rows)
            with train_step.autocast():
                if not builtin or as_loss(phase.loss(example)).weight is not None:
                    phase.denominator_carrier = nn.Parameter(torch.zeros((), device=phase.parameters[0].device))
            unused = any(each.grad is None for each in phase.parameters)
            _wrap(phase, () if builtin else modules, find_unused=unused or not builtin)
            train_step.gradients(phase, [(example, rows)], rows)


@dataclass
class PerRankState:
    """A source whose state follows from the rows that its rank saw. A rank that is new takes rank 0's."""

    source: StateDictSource
    distributed: Distributed

    def state_dict(self) -> Any:
        state = self.source.state_dict()
        return (
            state
            if self.distributed.world_size == 1
            else {"__by_rank__": self.distributed.all_gather(move_to_device(state, "cpu"))}
        )

    def load_state_dict(self, state: Any) -> None:
        states = state.get("__by_rank__", [state]) if isinstance(state, dict) else [state]
        self.source.load_state_dict(states[self.distributed.rank if self.distributed.rank < len(states) else 0])
