"""Optimizers of several classes behind the interface of one, so that they share a backward pass and schedules."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer


class CombinedOptimizer(Optimizer):
    """`param_groups` and `state` show those of its `optimizers`, which replace them when they load a state."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        # Unpickling sets up the hooks as the constructor does, but does not ask for groups and a state of its own.
        self.__setstate__({"defaults": dict(self.optimizers[0].defaults)})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        return {param: values for optimizer in self.optimizers for param, values in optimizer.state.items()}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizers[0].add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)


def combine(optimizers: Sequence[Optimizer]) -> Optimizer:
    return optimizers[0] if len(optimizers) == 1 else CombinedOptimizer(optimizers)


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, CombinedOptimizer) else [optimizer]
