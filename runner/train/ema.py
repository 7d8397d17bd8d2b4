"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from runner.errors import UsageError


class EMA:
    """Starts from zero and is divided by the mass that it has gathered, so the initial weights never count."""

    def __init__(self, module: nn.Module, decay: float) -> None:
        self.decay = decay
        self.parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.sums = {
            name: torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32))
            for name, each in self.parameters.items()
        }
        device = next((each.device for each in self.parameters.values()), None)
        self.mass, self._one = torch.zeros(1, device=device), torch.ones(1, device=device)

    @torch.no_grad()
    def update(self) -> None:
        current = [each if each.itemsize >= 4 else each.float() for each in self.parameters.values()]
        torch._foreach_lerp_([*self.sums.values(), self.mass], [*current, self._one], 1 - self.decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the module for a while."""
        kept = [each.detach().clone() for each in self.parameters.values()]
        with torch.no_grad():
            mass = self.mass[0]
            for each, total in zip(self.parameters.values(), self.sums.values(), strict=True):
                each.copy_(torch.where(mass > 0, total / mass, each))
        try:
            yield
        finally:
            with torch.no_grad():
                for each, value in zip(self.parameters.values(), kept, strict=True):
                    each.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "mass": self.mass}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if missing := self.sums.keys() - state["sums"].keys():
            raise UsageError(f"The stored moving average lacks {', '.join(sorted(missing))}.")
        self.mass.copy_(state["mass"])
        for name, total in self.sums.items():
            total.copy_(state["sums"][name])
