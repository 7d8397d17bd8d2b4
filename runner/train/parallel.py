"""DistributedDataParallel around each phase of a step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.task import Batch, Loss
from runner.train.stepper import Stepper, Turn, as_loss


class _PhaseModule(nn.Module):
    """Shows DDP one phase's parameters and its loss, so that a task may call the model in any way that it likes."""

    def __init__(self, turn: Turn) -> None:
        super().__init__()
        self.trained = nn.ParameterList(turn.parameters)
        self.compute = turn.loss

    def forward(self, batch: Callable[[], Batch]) -> Tensor:
        self.loss = as_loss(self.compute(batch()))
        return self.loss.value


def _wrap(turn: Turn, find_unused: bool) -> None:
    phase = _PhaseModule(turn)
    parallel = DistributedDataParallel(phase, find_unused_parameters=find_unused)

    def loss(batch: Batch) -> Loss:
        value = parallel(lambda: batch)  # Hidden in a function, the batch is spared DDP's search for tensors.
        return Loss(value, phase.loss.weight, phase.loss.metrics)

    turn.loss, turn.unsynced = loss, parallel.no_sync


def distribute(stepper: Stepper, example: Batch, rows: int, static: bool) -> None:
    """Make the stepper average its gradients over the ranks. `static`: every step uses the same parameters.

    This runs the model on `example`, and the caller undoes what that changes. DDP lays its buckets out anew after its
    first backward pass, and the layout decides the order in which three or more ranks are added up. If that pass were
    a real step, a resumed run would differ from an unbroken one. Searching for unused parameters fixes the layout too.
    """
    for turn in stepper.turns:
        if turn.parameters:
            stepper.gradients(turn, [(example, rows)], rows)
            _wrap(turn, find_unused=not static or any(each.grad is None for each in turn.parameters))
            stepper.gradients(turn, [(example, rows)], rows)


def share(tensors: Any) -> None:
    """Give every rank the values that rank 0 has."""
    with torch.no_grad():
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)
