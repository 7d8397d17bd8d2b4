"""Resolves a target such as `optimizer.lr` or `model.*.p` to its slots, the values it names, and a setter for them."""

import fnmatch
import functools
import inspect
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer

from runner.errors import UsageError, did_you_mean, suggest
from runner.imports import check_arguments, instantiate, locate, parameters
from runner.schedule.scheduler import Setter
from runner.typed import Rule

log = logging.getLogger(__name__)

_NOT_NEGATIVE = Rule("at least 0", lambda value: value >= 0)
_BETA = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)
_PROBABILITY = Rule("between 0 and 1", lambda value: 0 <= value <= 1)


@dataclass
class _GroupSlot:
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
        return _BETA if self.key == "betas" else _NOT_NEGATIVE

    def get(self) -> Any:
        value = self.optimizer.param_groups[self.group][self.key]
        return value if self.index is None else value[self.index]

    def set(self, value: Any) -> None:
        group = self.optimizer.param_groups[self.group]
        if self.index is not None:
            value = (*group[self.key][: self.index], value, *group[self.key][self.index + 1 :])
        group[self.key] = value


class _AttributeSlot:
    """An attribute of an object, or an item of a dict."""

    specificity = 0
    scale = None

    def __init__(self, owner: Any, key: str, label: str) -> None:
        self.owner, self.key, self.label = owner, key, label
        self.identity = id(owner), key
        self.rule = _PROBABILITY if key == "p" and "Dropout" in type(owner).__name__ else None
        self._is_int = type(self.get()) is int

    def get(self) -> Any:
        return _lookup(self.owner, self.key)

    def set(self, value: Any) -> None:
        if self._is_int and value == int(value):
            value = int(value)  # The curves give floats, and a count may be used as an index.
        if isinstance(self.owner, dict):
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)


_Slot = _GroupSlot | _AttributeSlot


class TargetSetter:
    """Sets every slot that one target names."""

    def __init__(self, slots: list[_Slot], sets_lr: bool) -> None:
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


def resolve_targets(
    targets: Mapping[str, str | Mapping[str, Any]],
    *,
    optimizers: Mapping[str, Optimizer],
    base: Mapping[str, Any],
    roots: Mapping[str, object],
) -> dict[str, Setter]:
    """A setter for each target, by its config key. The optimizers must still hold their configured values."""
    found: dict[str, list[Any]] = {}
    setters: dict[str, Setter] = {}
    # Of several targets that name one slot, the most specific wins. Two that are equally specific are an error.
    claims: dict[Any, dict[int, str]] = {}

    def claim(identity: Any, specificity: int, where: str, label: str) -> None:
        other = claims.setdefault(identity, {}).setdefault(specificity, where)
        if other != where:
            raise UsageError(
                f"{where}: {label} is already set by {other}. "
                f"Chain the two curves, or turn one off with {other.removesuffix('.target')}=null."
            )

    for where, target in targets.items():
        if isinstance(target, str):
            root, _, rest = target.partition(".")
            if root == "optimizer":
                found[where] = _find_group_slots(rest, optimizers, base, where)
            else:
                found[where] = _find_attribute_slots(root, rest, roots, where)
            for slot in found[where]:
                claim(slot.identity, slot.specificity, where, slot.label)
        else:
            claim(repr(sorted(target.items())), 0, where, str(target.get("_target_")))
            single = {"optimizer": next(iter(optimizers.values()))} if len(optimizers) == 1 else {}
            setters[where] = _bind_setter(target, {**roots, **single, "optimizers": optimizers}, where)
    for where, slots in found.items():
        kept = {slot.identity: slot for slot in slots if slot.specificity == max(claims[slot.identity])}
        sets_lr = all(isinstance(slot, _GroupSlot) and slot.key == "lr" for slot in slots)
        setters[where] = TargetSetter([slot for slot in kept.values() if _can_scale(slot, where)], sets_lr)
    return setters


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _can_scale(slot: _Slot, where: str) -> bool:
    if slot.scale is None or slot.scale[1] != 0:
        return True
    log.warning("%s: %s stays at %g, as it has no ratio to a base value of 0.", where, slot.label, slot.scale[0])
    return False


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's hyperparameters that can be scheduled, by names such as `lr` and `betas.0`."""
    flat = {key: value for key, value in group.items() if key != "params"}
    for key, value in list(flat.items()):
        if isinstance(value, list | tuple):
            flat |= {f"{key}.{index}": item for index, item in enumerate(value)}
    return {key: value for key, value in flat.items() if _is_number(value) and not isinstance(value, bool)}


def _find_group_slots(
    path: str, optimizers: Mapping[str, Optimizer], base: Mapping[str, Any], where: str
) -> list[_GroupSlot]:
    """The slots for `[phase.][group.]hyperparameter`. Unless a group is named, each keeps its ratio to the base."""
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
            slot = _GroupSlot(optimizer, position, key, int(index) if index else None, label, specificity)
            if specificity < 2:
                bases = _hyperparameters(optimizer.defaults) | (_hyperparameters(base) if specificity == 0 else {})
                own = numbers[hyperparam]
                if hyperparam == "lr" and _has_device_rate(group, base):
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


def _has_device_rate(group: Mapping[str, Any], base: Mapping[str, Any]) -> bool:
    """Whether runner has fused this group on a GPU, where the step reads its learning rate as a float32."""
    return bool(group.get("fused")) and "fused" not in base and any(param.is_cuda for param in group["params"])


def _scale(own: Any, base: Any) -> tuple[float, float] | None:
    # A tensor holds the configured value rounded to float32.
    same = math.isclose(float(own), float(base), rel_tol=1e-6 if isinstance(own, torch.Tensor) else 0)
    return None if same else (float(own), float(base))


def _shares_tensor(value: Any, hyperparam: str, optimizers: Mapping[str, Optimizer]) -> bool:
    """An optimizer that is given a tensor as its lr puts that one tensor into every group."""
    groups = (group for optimizer in optimizers.values() for group in optimizer.param_groups)
    return torch.is_tensor(value) and sum(_hyperparameters(group).get(hyperparam) is value for group in groups) > 1


def _lookup(owner: Any, key: str) -> Any:
    return owner.get(key) if isinstance(owner, dict) else getattr(owner, key, None)


def _find_attribute_slots(root: str, rest: str, roots: Mapping[str, object], where: str) -> list[_AttributeSlot]:
    top = roots.get(root)
    if top is None:
        present = ["optimizer", *(name for name, value in roots.items() if value is not None)]
        raise UsageError(f"{where}: this run has no {root!r} to schedule. {suggest(root, present)}")
    path, _, key = rest.rpartition(".")
    modules = dict(top.named_modules(remove_duplicate=False)) if isinstance(top, torch.nn.Module) else {}
    direct = functools.reduce(_lookup, path.split("."), top) if path else top
    exact = {name: module for name, module in modules.items() if path and fnmatch.fnmatchcase(name, path)}
    nested = {name: module for name, module in modules.items() if path and fnmatch.fnmatchcase(name, f"*.{path}")}
    if direct is not None:
        exact[path] = direct
    for owners in (exact, nested):  # A path from the root wins over one that matches only the end of a module's name.
        slots = [
            _AttributeSlot(owner, key, ".".join(filter(None, (root, name, key))))
            for name, owner in owners.items()
            if _is_number(_lookup(owner, key))
        ]
        if owners is nested and len(slots) > 1 and path.partition(".")[0].isdecimal():
            labels = ", ".join(slot.label for slot in slots)
            raise UsageError(f"{where}: the position {path} could mean any of {labels}. Give the whole path.")
        if slots:
            return [_check_writable(slot, where) for slot in slots]
    named = [module for name, module in modules.items() if fnmatch.fnmatchcase(f".{name}", f"*.{rest}")]
    if named and all("Dropout" in type(module).__name__ and hasattr(module, "p") for module in named):
        return _find_attribute_slots(root, f"{rest}.p", roots, where)  # A dropout layer's name is short for its `p`.
    raise UsageError(f"{where}: {_not_found_message(root, path, key, exact | nested, modules)}")


def _check_writable(slot: _AttributeSlot, where: str) -> _AttributeSlot:
    if not isinstance(slot.get(), torch.Tensor):
        try:
            slot.set(slot.get())
        except AttributeError as error:
            raise UsageError(f"{where}: {slot.label} is read-only. Schedule what it is computed from.") from error
    return slot


def _not_found_message(root: str, path: str, key: str, owners: Mapping[str, Any], modules: Mapping[str, Any]) -> str:
    keys = (key, "p") if key == "dropout" else (key,)
    candidates = [
        f"{root}.{name}.{attribute}"
        for name, module in modules.items()
        for attribute in keys
        if name and _is_number(_lookup(module, attribute))
    ]
    elsewhere = f" These exist: {', '.join(candidates[:6])}." if candidates else ""

    def hint(name: str, known: Mapping[str, None]) -> str:
        return elsewhere if elsewhere and not did_you_mean(name, known) else f" {suggest(name, known)}{elsewhere}"

    if not owners:
        names = dict.fromkeys(alias for name in modules if name for alias in (name, name.rpartition(".")[2]))
        return f"{root} has no part {path!r}.{hint(path, names)}"
    numbers = {
        name: None
        for owner in owners.values()
        for name in (owner if isinstance(owner, dict) else dir(owner))
        if not str(name).startswith("_") and _is_number(value := _lookup(owner, name)) and not isinstance(value, bool)
    }
    return f"{'.'.join(filter(None, (root, path)))} has no number {key!r} to set.{hint(key, numbers)}"


def _bind_setter(node: Mapping[str, Any], offered: Mapping[str, Any], where: str) -> Setter:
    """The user's function of the value, or an instance of their class, given the roots that its signature names."""
    function = locate(node.get("_target_"), f"{where}._target_")
    if inspect.isclass(function):
        return instantiate(node, where, **offered)
    bound = instantiate({**node, "_partial_": True}, where)
    leading = 1 + len(bound.args)
    named = list(parameters(function) or ())[leading:]
    given = {name: offered[name] for name in named if name in offered and name not in node}
    check_arguments(function, [*bound.keywords, *given], where, leading)
    return functools.partial(bound, **given)
