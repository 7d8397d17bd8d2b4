"""Whether two `data` groups divide the same rows differently, so that one's training rows are the other's test rows."""

import os
from collections.abc import Mapping
from typing import Any

from runner.rundir.identity import config_diff


def split_changes(one: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> list[str] | None:
    """The keys by which `other` holds out other rows than `one`. None if they do not read the same training data."""
    if not one or not other or config_diff(_source(one), _source(other)):
        return None
    split = other.get("split") or {}
    keys = list(config_diff({"data": {"split": one.get("split")}}, {"data": {"split": other.get("split")}}))
    is_random = split.get("time") is None and split.get("group") is None  # The others take the last rows for the test.
    for name in ("val", "test") if is_random else ("test",):
        before, after = _own_set(one, name), _own_set(other, name)
        if (before and not after) or (is_random and after and not before):
            keys.append(f"data.{before or after}")
    then, now = (target if isinstance(target := group.get("target"), list) else [target] for group in (one, other))
    are_names = all(isinstance(target, str) for target in (*then, *now))  # A position may stand for the same column.
    return keys + (["data.target"] if is_random and split.get("stratify") and are_names and then != now else [])


def with_named_target(group: Any, description: Mapping[str, Any] | None) -> Any:
    """A run's `data` group, with the name that its model's description gives to a target that is a position."""
    name = (((description or {}).get("schema") or {}).get("target") or {}).get("name")
    is_position = isinstance(group, Mapping) and group.get("kind") == "table" and isinstance(group.get("target"), int)
    return {**group, "target": name} if is_position and name else group


def draws_split(group: Mapping[str, Any], name: str) -> bool:
    """Whether `val` or `test` is drawn from the training data."""
    split = group.get("split") or {}
    return bool(split.get(name) or (name == "val" and split.get("folds"))) and not _own_set(group, name)


def has_own_test_set(group: Mapping[str, Any]) -> bool:
    return _own_set(group, "test") is not None


def _own_set(group: Mapping[str, Any], name: str) -> str | None:
    """The key that gives this split a file or a dataset of its own, if one does."""
    return next((key for key in (name, f"{name}_path") if group.get(key)), None)


def _source(group: Mapping[str, Any]) -> dict[str, Any]:
    path = os.path.realpath(os.path.expanduser(group["path"])) if isinstance(group.get("path"), str) else None
    return {"data": {"kind": group.get("kind"), "path": path, "train": group.get("train")}}
