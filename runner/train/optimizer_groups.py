"""In a warm start, telling the hyperparameters in an optimizer's groups from the counters that it keeps there."""

from typing import Any

from torch.optim import Optimizer

from runner.imports import parameters

_SET_BY_SCHEDULERS = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"}
_COMMON_ARGUMENTS = {"weight_decay", "momentum", "dampening", "nesterov", "betas", "eps"}


def is_standard(state_dict: Any) -> bool:
    """Whether it has torch's layout. A wrapper of other optimizers may have one of its own."""
    return isinstance(state_dict, dict) and "state" in state_dict and "param_groups" in state_dict


def counters(optimizer: Optimizer, stored_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each of its groups, the stored values that are no hyperparameters, as a schedule-free optimizer has."""
    hyperparameters, by_name = _hyperparameters(optimizer), {group.get("name"): group for group in stored_groups}
    groups = (by_name.get(group.get("name"), {}) for group in optimizer.param_groups)
    return [{key: value for key, value in group.items() if key not in hyperparameters} for group in groups]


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


def _hyperparameters(optimizer: Optimizer) -> set[str]:
    return _SET_BY_SCHEDULERS.union(*(parameters(cls) or () for cls in type(optimizer).__mro__))
