"""The slots of a target such as `optimizer.lr`, which are the values that it names, and the setter that writes them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from runner.errors import UsageError, suggest
from runner.typed import BELOW_ONE, NOT_NEGATIVE, Rule


class Slot(Protocol):
    """One value that a schedule sets. `GroupSlot` explains the attributes."""

    label: str
    specificity: int
    scale: tuple[float, float] | None

    @property
    def identity(self) -> tuple[Any, ...]: ...

    @property
    def rule(self) -> Rule | None: ...

    def get(self) -> Any: ...

    def set(self, value: Any) -> None: ...


@dataclass
class GroupSlot:
    """A hyperparameter of one parameter group. The group is kept by index, as loading an optimizer replaces it."""

    optimizer: Optimizer
    group: int
    key: str
    index: int | None
    label: str
    specificity: int
    """How specifically the target names this group: 0 not at all, 1 by its phase, 2 by its name, 3 by both."""
    scale: tuple[float, float] | None = None
    """The group's own value and the base value, if they differ."""

    @property
    def identity(self) -> tuple[Any, ...]:
        return id(self.optimizer), self.group, self.key, self.index

    @property
    def rule(self) -> Rule | None:
        return BELOW_ONE if self.key == "betas" else NOT_NEGATIVE

    def get(self) -> Any:
        value = self.optimizer.param_groups[self.group][self.key]
        return value if self.index is None else value[self.index]

    def set(self, value: Any) -> None:
        group = self.optimizer.param_groups[self.group]
        if self.index is not None:
            value = (*group[self.key][: self.index], value, *group[self.key][self.index + 1 :])
        group[self.key] = value


class TargetSetter:
    """Sets every slot that one target names."""

    def __init__(self, slots: list[Slot], sets_lr: bool) -> None:
        self.slots, self.sets_lr = slots, sets_lr
        self._last_fills: dict[int, tuple[torch.Tensor, int, float]] = {}

    def __call__(self, value: float) -> None:
        for slot in self.slots:
            # Divide first, so that the base value gives exactly the group's own value, without rounding.
            scaled = value if slot.scale is None else slot.scale[0] * (value / slot.scale[1])
            current = slot.get()
            if type(current) is not float and isinstance(current, torch.Tensor):
                self._fill(current, scaled)
            else:
                slot.set(scaled)

    def _fill(self, tensor: torch.Tensor, value: float) -> None:
        # Fill in place, because a CUDA graph may read this, and only if the value changes. Reading the tensor
        # would wait for the GPU, so its version counter tells whether other code has written to it.
        last = self._last_fills.get(id(tensor))
        if last is None or last[1:] != (tensor._version, value):
            tensor.detach().fill_(value)
            if last is None and len(self._last_fills) >= len(self.slots):
                self._last_fills.clear()  # The tensors were replaced.
            self._last_fills[id(tensor)] = tensor, tensor._version, value


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's hyperparameters that can be scheduled, by names such as `lr` and `betas.0`."""
    flat = {key: value for key, value in group.items() if key != "params"}
    for key, value in list(flat.items()):
        if isinstance(value, list | tuple):
            flat |= {f"{key}.{index}": item for index, item in enumerate(value)}
    return {key: value for key, value in flat.items() if is_number(value) and not isinstance(value, bool)}


def find_group_slots(
    path: str, optimizers: Mapping[str, Optimizer], base: Mapping[str, Any], where: str, on_gpu: Iterable[Optimizer]
) -> list[GroupSlot]:
    """The slots for `[phase.][group.]hyperparameter`. Unless a group is named, each keeps its ratio to the base.

    The optimizers `on_gpu` read their learning rates there, as float32.
    """
    float32_groups = {id(group) for optimizer in on_gpu for group in optimizer.param_groups}
    parts = path.split(".")
    size = 2 if parts[-1].isdecimal() else 1
    name, hyperparam = ".".join(parts[:-size]), ".".join(parts[-size:])
    key, _, index = hyperparam.partition(".")
    slots = []
    names: dict[str, None] = {}
    available: dict[str, Any] = {}
    for phase, optimizer in optimizers.items():
        for position, group in enumerate(optimizer.param_groups):
            own_name = str(group.get("name", position))
            aliases = ["", phase, own_name, f"{phase}.{own_name}"]
            names |= dict.fromkeys(aliases[1:3])
            if name not in aliases:
                continue
            available |= (numbers := _hyperparameters(group))
            if hyperparam not in numbers:
                continue
            label, specificity = f"{hyperparam} of group {own_name!r}", aliases.index(name)
            slot = GroupSlot(optimizer, position, key, int(index) if index else None, label, specificity)
            if specificity < 2:
                bases = _hyperparameters(optimizer.defaults) | (_hyperparameters(base) if specificity == 0 else {})
                own = numbers[hyperparam]
                if hyperparam == "lr" and id(group) in float32_groups:
                    own = torch.as_tensor(own, dtype=torch.float32)  # Stored runs took their ratios from this value.
                slot.scale = _scale(own, bases.get(hyperparam, numbers[hyperparam]))
            if specificity and _shares_tensor(slot.get(), hyperparam, optimizers):
                slot.set(slot.get().clone())
            slots.append(slot)
    if slots or (not optimizers and not name):  # A network without parameters has no optimizer, and nothing to set.
        return slots
    if not available:
        raise UsageError(f"{where}: there is no parameter group or phase named {name!r}. {suggest(name, names)}")
    raise UsageError(f"{where}: the optimizer has no number {hyperparam!r} to set. {suggest(hyperparam, available)}")


def _scale(own: Any, base: Any) -> tuple[float, float] | None:
    # A tensor holds the configured value rounded to float32.
    same = math.isclose(float(own), float(base), rel_tol=1e-6 if isinstance(own, torch.Tensor) else 0)
    return None if same else (float(own), float(base))


def _shares_tensor(value: Any, hyperparam: str, optimizers: Mapping[str, Optimizer]) -> bool:
    """An optimizer that is given a tensor as its lr puts that one tensor into every group."""
    groups = (group for optimizer in optimizers.values() for group in optimizer.param_groups)
    return torch.is_tensor(value) and sum(_hyperparameters(group).get(hyperparam) is value for group in groups) > 1
