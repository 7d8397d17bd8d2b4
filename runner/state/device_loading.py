"""Returning the tensors that were saved from a device to the device of the run that loads them."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.state.codec import is_from_device, map_tensors
from runner.state.manager import StateDictSource


def return_to_device(state: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return state
    # A sharded tensor is on the device already, or is copied into one that is.
    return map_tensors(lambda tensor: tensor.to(device) if is_from_device(tensor) else tensor, state, skip_sharded=True)


@dataclass
class DeviceLoadingWrapper:
    """Loads `source`'s state with each tensor where it was when saved: on the run's device, or on the CPU."""

    source: StateDictSource
    device: torch.device

    def state_dict(self) -> Any:
        return self.source.state_dict()

    def load_state_dict(self, state: Any, **options: Any) -> None:
        if isinstance(self.source, nn.Module) and isinstance(state, dict):
            # A module copies its parameters and buffers in place, and a second set of them may not fit on the device.
            kinds = self.source.named_parameters, self.source.named_buffers
            own = {name for named in kinds for name, _ in named(remove_duplicate=False)}
            state = copy.copy(state)
            state.update(return_to_device({key: value for key, value in state.items() if key not in own}, self.device))
        else:
            state = return_to_device(state, self.device)
        self.source.load_state_dict(state, **options)


def with_device_loading(candidate: Any, device: torch.device) -> Any:
    """`candidate` within `DeviceLoadingWrapper` if it has state, and otherwise as it is."""
    return DeviceLoadingWrapper(candidate, device) if isinstance(candidate, StateDictSource) else candidate
