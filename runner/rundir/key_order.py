"""The mappings of a config whose order has a meaning. A run's id does not see it, so it is compared separately."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runner.config_nodes import walk_mappings
from runner.rundir.fingerprints import Change, Kind

_NO_DRAWS = ("constant", "ones", "zeros", "eye", "dirac", "assign")


def key_order(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """By dotted key, the order of each initializer and mapping of layers in which another order gives other weights."""
    found = {}
    for where, node in walk_mappings(config.get("model"), "model"):
        if where.endswith(".initializer"):
            entries = {str(pattern): entry for pattern, entry in node.items() if entry}
            may_overlap = any(_overlap(*pair) for pair in itertools.permutations(entries, 2))
            if may_overlap or sum(map(_draws, entries.values())) > 1:
                found[where] = list(entries)
        elif where.endswith(".layers") and all(isinstance(layer, Mapping) for layer in node.values()):
            is_numbered = all(re.fullmatch(r"\d+(-.*)?", str(key)) for key in node)  # FATE's layers are then sorted.
            found |= {} if is_numbered else {where: list(map(str, node))}
    return found


def order_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Change]:
    """Only mappings that have the same keys in both configs are compared."""
    seen = set()
    for kind, orders in _ORDERS.items():
        before = orders(old)
        for where, keys in orders(new).items():
            if (then := before.get(where, keys)) != keys and sorted(then) == sorted(keys) and where not in seen:
                seen.add(where)
                yield Change(kind, where, f"has the order {', '.join(keys)}, and had {', '.join(then)}")


def all_orders(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """What `order_changes` compares. Two configs have an entry in common if they have the same keys in that place."""
    found = (item for orders in _ORDERS.values() for item in orders(config).items())
    return {f"{where} {sorted(keys)}": keys for where, keys in found if len(keys) > 1}


def _arguments(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """The order of the mappings that are passed to the user's model, loss, task or datasets, which may heed it.

    The arguments of a model that are built from a `_target_` of their own also draw their weights in order.
    """
    mappings = {
        where: list(map(str, argument))
        for group in ("model", "loss", "task", "data")
        for owner, node in walk_mappings(config.get(group), group)
        if "_target_" in node
        for where, argument in walk_mappings(node, owner)
        if "_target_" not in argument and ".initializer" not in where
    }
    return mappings | {
        where: [str(key) for key, value in node.items() if _builds_something(value)]
        for where, node in walk_mappings(config.get("model"), "model")
        if "_target_" in node
    }


def _builds_something(argument: Any) -> bool:
    return any("_target_" in node and not node.get("_partial_") for _, node in walk_mappings(argument, ""))


def _draws(entry: Any) -> bool:
    return str(entry.get("init_func") if isinstance(entry, Mapping) else entry).removesuffix("_") not in _NO_DRAWS


def _overlap(pattern: str, other: str) -> bool:
    """Whether two patterns could name one tensor. `weight` also stands for such names as `weight_hh_l0`."""
    return bool(re.search(r"[*?\[]", pattern)) or pattern in other


_ORDERS: dict[Kind, Callable[[Mapping[str, Any]], dict[str, list[str]]]] = {"config": key_order, "argument": _arguments}
