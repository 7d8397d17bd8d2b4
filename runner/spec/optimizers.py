"""An optimizer as data, bound to parameters later."""

import fnmatch
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import torch
from torch import nn

from runner import imports
from runner.errors import UsageError, first_line, suggest
from runner.spec.arguments import convert_arguments
from runner.spec.base import Spec, plain_copy
from runner.spec.combined_optimizer import combine
from runner.typed import Natural, check

OPTIMIZERS: dict[str, Any] = {
    name: cls for name, cls in vars(torch.optim).items() if inspect.isclass(cls) and name != "Optimizer"
}
DEFAULT_GROUP = "default"

_Members: TypeAlias = dict[str, list[nn.Parameter]]
"""The parameters of each group, by its name."""


@dataclass
class OptimizerSpec(Spec):
    """`target` is a dotted name. Each of `groups` has a `name`, patterns to `match`, and arguments of its own.

    A group may also have `ndim`, to take only parameters with that many axes, and a `_target_` for another class.
    """

    target: str
    arguments: dict[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    where: str = field(default="optimizer", compare=False, repr=False)

    def __post_init__(self) -> None:
        self.target = f"torch.optim.{self.target}" if self.target in OPTIMIZERS else self.target
        self.arguments, self.groups = plain_copy(self.arguments, self.where), plain_copy(self.groups, self.where)

    @property
    def builtin(self) -> bool:
        return self.target.removeprefix("torch.optim.") in OPTIMIZERS

    @property
    def factory(self) -> Any:
        return imports.locate(self.target, f"{self.where}._target_")

    def accepts(self, name: str) -> bool:
        """Whether `build` can be given this argument: the class takes it, and the user has not chosen it."""
        own_groups = (group for group in self.groups if "_target_" not in group)
        given = [(key, value) for group in (self.arguments, *own_groups) for key, value in group.items()]
        # torch does not allow fused together with foreach or differentiable.
        if name == "fused" and any(key in ("foreach", "differentiable") and value for key, value in given):
            return False
        chosen = any(key == name and value is not None for key, value in given)
        return name in (imports.parameters(self.factory) or ()) and not chosen

    def build(self, parameters: nn.Module | Iterable[Any], **extra: Any) -> torch.optim.Optimizer:
        """Takes a module, named parameters or unnamed ones. Those that no pattern matches form the first group."""
        if isinstance(parameters, nn.Module):
            parameters = parameters.named_parameters(remove_duplicate=False)
        parameters = parameters.items() if isinstance(parameters, dict) else parameters
        named = [item if isinstance(item, tuple) else (None, item) for item in parameters]
        return combine([spec.build_groups(members, **extra) for spec, members in self.by_class(named)])

    def by_class(self, named: Sequence[tuple[Any, nn.Parameter]]) -> list[tuple["OptimizerSpec", _Members]]:
        """A spec for each optimizer that is needed, with its groups' parameters."""
        members = parameter_groups(self, list(named))
        own = [(spec, {name: members.pop(name)}) for name, spec in self._own_classes().items()]
        return [(self, members), *own] if members else own

    def _own_classes(self) -> dict[str, "OptimizerSpec"]:
        """By name, the groups that have a `_target_`. Of the shared arguments, they get only the learning rate."""
        lr = {"lr": self.arguments["lr"]} if "lr" in self.arguments else {}
        return {
            group["name"]: OptimizerSpec.from_dict(lr | _arguments_of(group), f"{self.where}.groups[{index}]")
            for index, group in enumerate(self.groups)
            if "_target_" in group
        }

    def build_groups(self, members: _Members, **extra: Any) -> torch.optim.Optimizer:
        """One optimizer of the class `target`."""
        arguments, options = self._convert_all()
        groups = [{"name": name, "params": params, **options.get(name, {})} for name, params in members.items()]
        try:
            return self.factory(groups, **imports.instantiate(arguments, self.where) | extra)
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.where} ({self.target}) cannot be built: {first_line(error)}.") from error

    def _convert_all(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """Check and convert the arguments. Returns the shared ones, and by name those of this class's groups."""
        shared = self._convert(self.arguments, {}, self.where)
        return shared, {
            group["name"]: self._convert(_arguments_of(group), shared, f"{self.where}.groups[{index}]")
            for index, group in enumerate(self.groups)
            if "_target_" not in group
        }

    def _convert(self, arguments: dict[str, Any], shared: dict[str, Any], where: str) -> dict[str, Any]:
        imports.check_arguments(self.factory, [*arguments, *shared], where, positional=1)
        arguments = convert_arguments(self.factory, arguments, where)
        if self.builtin and (error := self._error(shared | arguments)):
            # torch's message names no argument, so find the one whose removal changes the error.
            rest = {key: {other: arguments[other] for other in arguments if other != key} for key in arguments}
            key = next((key for key in reversed(arguments) if self._error(shared | rest[key]) != error), None)
            raise UsageError(f"{where}.{key}: {error}." if key else f"{where}: {error}.")
        return arguments

    def _error(self, arguments: dict[str, Any]) -> str | None:
        """Build the optimizer on a dummy parameter and return any error. torch does not check a group's values."""
        declared = imports.parameters(self.factory) or {}
        arguments = {key: value for key, value in arguments.items() if key not in imports.MODE_KEYS}
        for key, value in arguments.items():
            if isinstance(default := declared[key].default, tuple) and len(value) != len(default):
                return f"expected {len(default)} values, but got {list(value)}"
        try:
            self.factory([torch.zeros(1, 1, requires_grad=True)], **arguments)
        except (ValueError, TypeError, RuntimeError) as error:
            return first_line(error)
        return None

    def to_dict(self) -> dict[str, Any]:
        groups = {"groups": self.groups} if self.groups else {}
        return plain_copy({"_target_": self.target} | self.arguments | groups, self.where)

    @classmethod
    def from_dict(cls, raw: Any, where: str = "optimizer") -> Self:
        """torch's optimizers are checked in full here. Any other is imported and checked by `build`."""
        raw = check(dict[str, Any] | str, plain_copy(raw, where), where)
        raw = {"optimizer": raw} if isinstance(raw, str) else raw
        if ("optimizer" in raw) == ("_target_" in raw):
            raise UsageError(f"{where}: needs either _target_, such as torch.optim.AdamW, or FATE's key optimizer.")
        if "_target_" in raw:
            target = imports.check_dotted_name(raw.pop("_target_"), f"{where}._target_")
            raw.pop("_partial_", None)  # Hydra users often add this key. It has no effect here.
        elif (kind := raw.pop("config_type", "pytorch")) != "pytorch":
            raise UsageError(f"{where}.config_type: only pytorch is supported, but this is {kind!r}.")
        elif (target := check(str, raw.pop("optimizer"), f"{where}.optimizer")) not in OPTIMIZERS:
            raise UsageError(f"{where}: torch.optim has no optimizer {target!r}. {suggest(target, OPTIMIZERS)}")
        groups = check(list[dict[str, Any]] | None, raw.pop("groups", None), f"{where}.groups") or []
        names = [DEFAULT_GROUP]
        for index, group in enumerate(groups):
            at = f"{where}.groups[{index}]"
            name = check(str, group.get("name"), f"{at}.name")
            if name in names or not name or "." in name:
                raise UsageError(f"{at}.name: needs a name without dots that no other group has, but is {name!r}.")
            if not check(list[str] | str, group.get("match"), f"{at}.match"):
                raise UsageError(f"{at}.match: needs a pattern of parameter names, such as 'head.*'.")
            check(Natural | None, group.get("ndim"), f"{at}.ndim")
            names.append(name)
        spec = cls(target, raw, groups, where)
        # These two calls raise for a wrong argument. Their results are not needed yet.
        if spec.target.rpartition(".")[0] == "torch.optim":
            spec._convert_all()
        spec._own_classes()
        return spec

    def to_fate(self) -> dict[str, Any]:
        if self.groups or not self.builtin:
            raise UsageError(f"{self.where}: FATE has only torch.optim's optimizers, and no parameter groups.")
        named = {"optimizer": self.target.removeprefix("torch.optim."), "config_type": "pytorch"}
        return plain_copy(self.arguments | named, self.where)

    @classmethod
    def from_fate(cls, raw: Any, where: str = "optimizer") -> Self:
        return cls.from_dict(raw, where)


def _arguments_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("name", "match", "ndim")}


def parameter_groups(spec: OptimizerSpec, named: list[tuple[Any, nn.Parameter]]) -> _Members:
    """The trainable parameters of each of the spec's groups, in the order in which the optimizer gets them."""
    groups = {}
    taken: set[nn.Parameter] = set()
    for index, group in enumerate(spec.groups):
        at = f"{spec.where}.groups[{index}].match"
        matching = [param for param in _matching(named, group["match"], at) if group.get("ndim") in (None, param.ndim)]
        if not matching:
            raise UsageError(f"{at}: none of the parameters that it matches has ndim={group['ndim']}.")
        if not (members := [param for param in matching if param not in taken]):
            raise UsageError(f"{at}: earlier groups take all that it matches. Put the narrower group first.")
        groups[group["name"]] = members
        taken.update(members)
    rest = [param for _, param in named if param not in taken]
    if not groups or any(param.requires_grad for param in rest):
        groups = {DEFAULT_GROUP: rest} | groups
    # A tied parameter has several names, but the optimizer must get it only once.
    return {name: [param for param in dict.fromkeys(params) if param.requires_grad] for name, params in groups.items()}


def matches_parameter(name: str, pattern: str) -> bool:
    """Whether a pattern matches a parameter, or a layer that holds it. A config calls `layers.head` just `head`."""
    spellings = (name, name.removeprefix("layers."))
    return any(fnmatch.filter(spellings, glob) for glob in (pattern, f"{pattern}.*"))


def group_matches(group: dict[str, Any], names: Iterable[str]) -> bool:
    return any(matches_parameter(name, pattern) for name in names for pattern in _patterns(group["match"]))


def refuse_tied_names(spec: OptimizerSpec, module: nn.Module) -> None:
    """A run knows a tied parameter by its first name alone, so a pattern for another one needs an explanation."""
    if not spec.groups:
        return
    names = {param: name for name, param in module.named_parameters()}
    aliases = [(name, names[param]) for name, param in module.named_parameters(remove_duplicate=False)]
    for index, group in enumerate(spec.groups):
        for pattern in _patterns(group["match"]):
            matched = [(alias, name) for alias, name in aliases if matches_parameter(alias, pattern)]
            if matched and all(alias != name for alias, name in matched):
                raise UsageError(
                    f"{spec.where}.groups[{index}].match: {matched[0][0]} is tied to {matched[0][1]}, so the two are "
                    "one parameter. Match it by the latter name."
                )


def _patterns(match: str | list[str]) -> list[str]:
    return [match] if isinstance(match, str) else match


def _matching(named: list[tuple[Any, Any]], patterns: str | list[str], where: str) -> list[nn.Parameter]:
    """The parameters that any pattern matches, in the model's order. Frozen ones count, so freezing breaks no group."""
    names = [name for name, _ in named if name is not None]
    if named and not names:
        raise UsageError(f"{where}: these parameters have no names to match. Pass named_parameters().")
    matched: set[str] = set()
    for pattern in _patterns(patterns):
        if not (found := [name for name in names if matches_parameter(name, pattern)]):
            raise UsageError(f"{where}: {pattern!r} matches no parameter. {suggest(pattern, names)}")
        matched.update(found)
    return [param for name, param in named if name in matched]
