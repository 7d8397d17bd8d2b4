"""The numbers that schedules set in a model, such as a temperature. Its weights are scored and used with them."""

from collections.abc import Mapping

from torch import Tensor, nn

from runner.custom_schedules.targets import AttributeSlot, find_attribute_slots
from runner.schedule.setters import TargetSetter


class ScheduledAttributes:
    """A state source for the values of `model.…` targets. `targets` has each under the key that errors are to name."""

    def __init__(self, module: nn.Module, targets: Mapping[str, str]) -> None:
        self.slots: dict[str, list[AttributeSlot]] = {}
        for where, target in targets.items():
            found = find_attribute_slots("model", target.removeprefix("model."), {"model": module}, where)
            # Dropout does nothing in evaluation, and a buffer is among the weights already.
            if slots := [slot for slot in found if not slot.is_dropout and not _is_in_state(slot.get(), module)]:
                self.slots[target] = slots

    def state_dict(self) -> dict[str, float]:
        values = {target: slots[0].get() for target, slots in self.slots.items()}
        return {target: float(value.item() if isinstance(value, Tensor) else value) for target, value in values.items()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        for target, slots in self.slots.items():
            if target in state:
                TargetSetter([*slots], sets_lr=False)(state[target])


def _is_in_state(value: object, module: nn.Module) -> bool:
    return isinstance(value, Tensor) and any(value is item for item in module.state_dict(keep_vars=True).values())
