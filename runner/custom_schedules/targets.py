"""Targets outside the optimizer: an attribute such as `model.*.p`, and a setter of the user's."""

import fnmatch
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from runner.errors import UsageError, did_you_mean, suggest
from runner.imports import check_arguments, instantiate, locate, parameters
from runner.schedule.scheduler import Setter
from runner.schedule.setters import is_number
from runner.typed import Rule

_PROBABILITY = Rule("between 0 and 1", lambda value: 0 <= value <= 1)


class AttributeSlot:
    """An attribute of an object, or an item of a dict."""

    specificity = 0
    scale: tuple[float, float] | None = None

    def __init__(self, owner: Any, key: str, label: str) -> None:
        self.owner, self.key, self.label = owner, key, label
        self.identity = id(owner), key
        self.rule = _PROBABILITY if key == "p" and is_dropout(owner) else None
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


def _lookup(owner: Any, key: str) -> Any:
    return owner.get(key) if isinstance(owner, dict) else getattr(owner, key, None)


def find_attribute_slots(root: str, rest: str, roots: Mapping[str, object], where: str) -> list[AttributeSlot]:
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
            AttributeSlot(owner, key, ".".join(filter(None, (root, name, key))))
            for name, owner in owners.items()
            if is_number(_lookup(owner, key))
        ]
        if owners is nested and len(slots) > 1 and path.partition(".")[0].isdecimal():
            labels = ", ".join(slot.label for slot in slots)
            raise UsageError(f"{where}: the position {path} could mean any of {labels}. Give the whole path.")
        if slots:
            return [_check_writable(slot, where) for slot in slots]
    named = [module for name, module in modules.items() if fnmatch.fnmatchcase(f".{name}", f"*.{rest}")]
    if named and all(is_dropout(module) and hasattr(module, "p") for module in named):
        return find_attribute_slots(root, f"{rest}.p", roots, where)  # A dropout layer's name is short for its `p`.
    raise UsageError(f"{where}: {_not_found_message(root, path, key, exact | nested, modules)}")


def _check_writable(slot: AttributeSlot, where: str) -> AttributeSlot:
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
        if name and is_number(_lookup(module, attribute))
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
        if not str(name).startswith("_") and is_number(value := _lookup(owner, name)) and not isinstance(value, bool)
    }
    return f"{'.'.join(filter(None, (root, path)))} has no number {key!r} to set.{hint(key, numbers)}"


def bind_setter(node: Mapping[str, Any], offered: Mapping[str, Any], where: str) -> Setter:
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


def is_dropout(owner: object) -> bool:
    """It goes by the name, so that other libraries' dropout layers count too."""
    return "Dropout" in type(owner).__name__
