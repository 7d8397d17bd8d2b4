"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from runner.errors import UsageError
from runner.state.shards import local


class EMA:
    """It starts from zero and is bias-corrected as Adam's moments are, so the initial weights never count."""

    def __init__(self, module: nn.Module, decay: float) -> None:
        self.params = {name: param for name, param in module.named_parameters() if param.requires_grad}
        self.biased = {
            name: torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
            for name, param in self.params.items()
        }
        device = next((param.device for param in self.params.values()), None)
        # The same average of a constant 1 is 1 - decay ** steps. It is a tensor so that a CUDA graph can update it.
        self.bias_correction, self._one = torch.zeros(1, device=device), torch.ones(1, device=device)
        self._lerp = get_ema_multi_avg_fn(decay)

    @torch.no_grad()
    def update(self) -> None:
        current = [param if param.itemsize >= 4 else param.float() for param in map(local, self.params.values())]
        self._lerp([*map(local, self.biased.values()), self.bias_correction], [*current, self._one], None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averaged weights in the module for the block."""
        with torch.no_grad():
            params = list(map(local, self.params.values()))
            originals = [param.detach().clone() for param in params]
            correction = self.bias_correction[0]
            for param, biased in zip(params, map(local, self.biased.values()), strict=True):
                param.copy_(torch.where(correction > 0, biased / correction, param))
        try:
            yield
        finally:
            with torch.no_grad():
                for param, original in zip(params, originals, strict=True):
                    param.copy_(original)

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.biased, "mass": self.bias_correction}  # These keys are part of the checkpoint format.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if missing := self.biased.keys() - state["sums"].keys():
            raise UsageError(f"The stored moving average lacks {', '.join(sorted(missing))}.")
        self.bias_correction.copy_(state["mass"])
        for name, biased in self.biased.items():
            biased.copy_(state["sums"][name])


def copy_average(state: dict[str, Any], weights: dict[str, Any]) -> None:
    """Put the average in an EMA's stored state into these weights. This is in place, so tied weights stay tied."""
    for name, biased in state["sums"].items() if state["mass"] > 0 else ():
        weights[name].copy_(biased / state["mass"][0])
