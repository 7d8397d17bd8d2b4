"""Which values of its stored parameter groups an optimizer gets: all on a resume, and fewer in most warm starts."""

from typing import Any, Literal

from torch.optim import Optimizer

from runner.imports import parameters

GroupValues = Literal["all", "counters", "none"]
"""Counters are the values that are no hyperparameters. Some optimizers, such as schedule-free ones, have those."""

_SCHEDULED_KEYS = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"}


def is_standard(state_dict: Any) -> bool:
    """Whether it has torch's layout. A wrapper of other optimizers may have one of its own."""
    return isinstance(state_dict, dict) and "state" in state_dict and "param_groups" in state_dict


def inherited_values(optimizer: Optimizer, stored: list[dict[str, Any]], wanted: GroupValues) -> list[dict[str, Any]]:
    """For each of the optimizer's groups in turn, the stored values that a warm start loads."""
    names = [group.get("name") for group in optimizer.param_groups]
    if wanted == "none":
        return []
    if wanted == "all" and names == [group.get("name") for group in stored]:
        return stored
    constructors = (parameters(cls) or () for cls in type(optimizer).__mro__)
    hyperparameters = _SCHEDULED_KEYS.union(*constructors)
    by_name = {group.get("name"): group for group in stored}
    groups = (by_name.get(name, {}) for name in names)
    return [{key: value for key, value in group.items() if key not in hyperparameters} for group in groups]


def with_own_hyperparameters(stored: Any, own: Any, wanted: GroupValues) -> Any:
    """A wrapper's stored state, in which each inner optimizer has the values of `own` that are not `wanted`."""
    if wanted == "all":
        return stored
    if is_standard(stored) and is_standard(own) and len(stored["param_groups"]) == len(own["param_groups"]):
        groups = []
        for then, now in zip(stored["param_groups"], own["param_groups"], strict=True):
            keys = now.keys() - {"params", "param_names"} if wanted == "none" else now.keys() & _SCHEDULED_KEYS
            groups.append(then | {key: now[key] for key in keys})
        return stored | {"param_groups": groups}
    if isinstance(stored, dict) and isinstance(own, dict):
        keys = stored.keys() & own.keys()
        return stored | {key: with_own_hyperparameters(stored[key], own[key], wanted) for key in keys}
    if type(stored) in (list, tuple) and type(own) is type(stored) and len(stored) == len(own):
        return type(stored)(with_own_hyperparameters(then, now, wanted) for then, now in zip(stored, own, strict=True))
    return stored
