"""The numbers that schedules set in a model, such as a temperature. Its weights are scored and used with them."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from runner.custom_schedules.targets import AttributeSlot, find_attribute_slots
from runner.schedule.setters import TargetSetter


class ScheduledAttributes:
    """A state source for the values of `model.…` targets. `targets` has each under the key that errors are to name."""

    def __init__(self, module: nn.Module, targets: Mapping[str, str]) -> None:
        self.slots: dict[str, list[AttributeSlot]] = {}
        saved_names = functools.cache(lambda: set(module.state_dict()))  # Only a target that is a tensor needs them.
        for where, target in targets.items():
            found = find_attribute_slots("model", target.removeprefix("model."), {"model": module}, where)
            slots = [slot for slot in found if not _is_torch_dropout(slot) and not _is_a_weight(slot, saved_names)]
            if slots:
                self.slots[target] = slots

    def state_dict(self) -> dict[str, float]:
        """A target is left out while its slots still have different values from their constructors."""
        state = {}
        for target, slots in self.slots.items():
            value = _number(max(slots, key=_precision))
            if all(_holds(slot, value) for slot in slots):
                state[target] = value
        return state

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        for target, slots in self.slots.items():
            if target in state:
                TargetSetter([*slots], sets_lr=False)(state[target])


def _number(slot: AttributeSlot) -> float:
    value = slot.get()
    return float(value.item() if isinstance(value, Tensor) else value)


def _precision(slot: AttributeSlot) -> float:
    """A Python number has the value that was set, and a tensor may have rounded it."""
    value = slot.get()
    return value.itemsize * value.is_floating_point() if isinstance(value, Tensor) else math.inf


def _holds(slot: AttributeSlot, value: float) -> bool:
    own = slot.get()
    rounded = torch.tensor(value, dtype=torch.float64).to(own.dtype).item() if isinstance(own, Tensor) else value
    return _number(slot) == rounded


def _is_torch_dropout(slot: AttributeSlot) -> bool:
    """It does nothing in evaluation, whereas one with the user's own `forward` or `train` may."""
    kinds = type(slot.owner).__mro__
    kind = next((kind for kind in kinds if vars(kind).keys() & {"forward", "train"}), kinds[0])
    is_rate = slot.key == "dropout" or (slot.key == "p" and "Dropout" in kind.__name__)
    return is_rate and kind.__module__.startswith("torch.nn.")


def _is_a_weight(slot: AttributeSlot, saved_names: Callable[[], set[str]]) -> bool:
    return isinstance(slot.get(), Tensor) and slot.label.removeprefix("model.") in saved_names()
