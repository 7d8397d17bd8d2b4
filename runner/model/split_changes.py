"""Whether two `data` groups divide the same rows differently, so that one's training rows are the other's test rows."""

import os
from collections.abc import Mapping
from typing import Any

from runner.rundir.identity import config_diff

FOLD_KEYS = ("data.split.folds", "data.split.fold")
"""These leave the test rows alone."""

_OWN_SPLITS = ("val_path", "test_path", "val", "test")


def split_changes(one: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> list[str] | None:
    """The keys that make the two splits differ. None if the groups do not read the same training data."""
    if not one or not other or config_diff(_source(one), _source(other)):
        return None
    split = other.get("split") or {}
    keys = list(config_diff({"data": {"split": one.get("split")}}, {"data": {"split": other.get("split")}}))
    keys += [f"data.{key}" for key in _OWN_SPLITS if (one.get(key) is None) != (other.get(key) is None)]
    is_stratified = split.get("stratify") and split.get("time") is None and split.get("group") is None
    return keys + (["data.target"] if is_stratified and one.get("target") != other.get("target") else [])


def has_own_test_set(group: Mapping[str, Any]) -> bool:
    return bool(group.get("test") or group.get("test_path"))


def _source(group: Mapping[str, Any]) -> dict[str, Any]:
    path = os.path.realpath(os.path.expanduser(group["path"])) if isinstance(group.get("path"), str) else None
    return {"data": {"kind": group.get("kind"), "path": path, "train": group.get("train")}}
