"""Learning rates that are tensors on the device within a step, and floats for everyone else."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass
class _LearningRate:
    optimizer: Optimizer
    group: int
    """An index, because loading an optimizer replaces its groups."""
    tensor: Tensor
    sent: float | None = None
    """The value that `tensor` is known to hold."""


class DeviceLearningRates:
    """Keeps a tensor for each `lr` of these optimizers, on the device of their parameters.

    A CUDA graph needs a tensor that changes in place. Eager steps get it too, so both give the same bits. Schedules and
    callbacks get a float, as on the CPU, so a value that they have read stays as it was, and reading it never waits.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.set_by_hook = False
        """Whether a learning rate has been set within a step, which a graph could not repeat."""
        self._rates: list[_LearningRate] = []
        for optimizer in self.optimizers:
            device = next(param.device for group in optimizer.param_groups for param in group["params"])
            for index in range(len(optimizer.param_groups)):
                self._rates.append(_LearningRate(optimizer, index, torch.zeros((), dtype=torch.float32, device=device)))

    def send(self) -> None:
        """Write the rates that have changed to the device."""
        for rate in self._rates:
            value = rate.optimizer.param_groups[rate.group]["lr"]
            if isinstance(value, Tensor):
                rate.tensor.copy_(value.detach().reshape(()))
                rate.sent = None
            elif value != rate.sent:
                rate.tensor.fill_(value)
                rate.sent = value

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the tensors in the optimizers' groups for the block. What a step hook sets meanwhile is kept."""
        groups = [rate.optimizer.param_groups[rate.group] for rate in self._rates]
        before = [(group["lr"], rate.tensor._version) for group, rate in zip(groups, self._rates, strict=True)]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate.tensor
        written = []
        try:
            yield
        finally:
            for group, rate, (value, version) in zip(groups, self._rates, before, strict=True):
                if group["lr"] is not rate.tensor or rate.tensor._version != version:  # `*=` works in place.
                    written.append((group, group["lr"]))
                    rate.sent = None
                group["lr"] = value
        if written:
            self.set_by_hook = True
            for group, value in written:
                group["lr"] = float(value)
            self.send()  # The next phase's optimizer may be among them.
