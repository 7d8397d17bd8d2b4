"""In a warm start, telling the hyperparameters in an optimizer's groups from the counters that it keeps there."""

import logging
import math
from numbers import Number
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from runner.imports import parameters

log = logging.getLogger(__name__)

_SET_BY_SCHEDULERS = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"}
_COMMON_ARGUMENTS = {"weight_decay", "momentum", "dampening", "nesterov", "betas", "eps"}


def is_standard(state_dict: Any) -> bool:
    """Whether it has torch's layout. A wrapper of other optimizers may have one of its own."""
    return isinstance(state_dict, dict) and "state" in state_dict and "param_groups" in state_dict


def group_values(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A copy of each group without its hyperparameters. A value that is no number is None here."""
    skipped = _hyperparameters(optimizer) | _COMMON_ARGUMENTS
    return [{key: _as_number(group[key]) for key in group.keys() - skipped} for group in optimizer.param_groups]


def counter_keys(optimizer: Optimizer, initial: list[dict[str, Any]]) -> list[str] | None:
    """The keys whose numbers are no longer the `initial` ones of `group_values`. None if the groups have no numbers."""
    pairs = zip(group_values(optimizer), initial, strict=False)
    numbers = [(key, value, then.get(key)) for now, then in pairs for key, value in now.items() if value is not None]
    return sorted({key for key, value, first in numbers if value != first}, key=str) if numbers else None


def counters(optimizer: Optimizer, stored: dict[str, Any]) -> list[dict[str, Any]]:
    """For each of its groups, the stored values that are no hyperparameters, as a schedule-free optimizer has."""
    groups = _by_name(optimizer, stored["source_groups"])
    if stored["has_same_arguments"]:
        hyperparameters = _hyperparameters(optimizer)
        return [{key: value for key, value in group.items() if key not in hyperparameters} for group in groups]
    # A value that training has not changed may be derived from the source's arguments. A new group counts as the first.
    groups = [group or next(iter(stored["source_groups"]), {}) for group in groups]
    if "counter_keys" not in stored and (differing := counter_keys(optimizer, groups)):
        log.warning(
            "init.source: its optimizer's %s cannot be taken, since its checkpoint does not say whether those are "
            "counters. If they are, its other state does harm without them: leave optimizer out of init.parts.",
            ", ".join(differing),
        )
    return [{key: group[key] for key in stored.get("counter_keys", ()) if key in group} for group in groups]


def warn_of_reset_rate(optimizer: Optimizer, stored_groups: list[dict[str, Any]]) -> None:
    for group, stored in zip(optimizer.param_groups, _by_name(optimizer, stored_groups), strict=True):
        then, now = _as_number(stored.get("lr")), _as_number(group.get("lr"))
        if then is not None and now is not None and not math.isclose(then, now, rel_tol=1e-6):
            return log.warning(
                "init.source: its learning rate was %g, and this run starts with the config's %g. What a callback has "
                "set in an optimizer is not taken over. To go on with that rate, give it in the config.",
                *(then, now),
            )


def group_sizes(state: Any) -> list[int]:
    """How many parameters each group has, of each optimizer in a wrapper's state."""
    if is_standard(state):
        return [len(group.get("params", ())) for group in state["param_groups"]]
    inner = state.values() if isinstance(state, dict) else state if isinstance(state, list | tuple) else ()
    return [size for value in inner for size in group_sizes(value)]


def with_own_hyperparameters(wrapper: Optimizer, stored: Any) -> Any:
    """A wrapper's stored state, in which each inner optimizer has the hyperparameters that it has now."""
    # The inner classes are unknown, so their arguments are taken to have the usual names, or those of the wrapper's.
    keys = (_hyperparameters(wrapper) | _COMMON_ARGUMENTS) - {"params"}

    def merge(then: Any, now: Any) -> Any:
        if is_standard(then) and is_standard(now) and len(then["param_groups"]) == len(now["param_groups"]):
            pairs = zip(then["param_groups"], now["param_groups"], strict=True)
            return then | {"param_groups": [old | {key: new[key] for key in keys & new.keys()} for old, new in pairs]}
        if isinstance(then, dict) and isinstance(now, dict):
            return then | {key: merge(then[key], now[key]) for key in then.keys() & now.keys()}
        if type(then) in (list, tuple) and type(now) is type(then) and len(then) == len(now):
            return type(then)(map(merge, then, now))
        return then

    return merge(stored, wrapper.state_dict())


def _by_name(optimizer: Optimizer, stored_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each of its groups, the stored one of that name, or an empty one."""
    found = {group.get("name"): group for group in stored_groups}
    return [found.get(group.get("name"), {}) for group in optimizer.param_groups]


def _hyperparameters(optimizer: Optimizer) -> set[str]:
    classes = type(optimizer).__mro__[:-1]  # `object` has no arguments, and its signature is slow to read.
    return _SET_BY_SCHEDULERS.union(*(parameters(cls) or () for cls in classes))


def _as_number(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else None
    return value if isinstance(value, Number) else None
