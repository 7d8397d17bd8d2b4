"""A run's id, which is a hash of its normalized config, and how two configs differ."""

import enum
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

ADDED_KEYS: dict[str, Any] = {
    "data.split.folds": None,
    "data.split.fold": None,
    "init.step": None,
    "sampler": None,
    "sampler.kind": "shuffle",
    "train.limit_val_batches": None,
    "train.debug": None,
}
"""Dotted keys added since the first release, each with the value at which it changes nothing.

A key that has this value is left out of the hash, so that older runs keep their ids.
"""


class Absent(enum.Enum):
    """The value of a key that a config lacks, which is not the same as null."""

    ABSENT = "(absent)"


ABSENT = Absent.ABSENT


def run_id(config: Mapping[str, Any]) -> str:
    return hashlib.sha256(canonical(_without_neutral_keys(hashed_config(config), "")).encode()).hexdigest()[:12]


def hashed_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a config that says what is computed. The keys under `run` only say how."""
    return {key: value for key, value in config.items() if key not in ("name", "tags", "notes", "run")}


def canonical(value: Any, key: str = "") -> str:
    """Text that is equal for equivalent values, such as 1 and 1.0. Every id depends on it, so it must not change."""
    if isinstance(value, str):
        return json.dumps(os.path.normpath(value) if value and _is_path_key(key) else value)
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(float(value))
    if value is None or value is ABSENT or isinstance(value, int):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(canonical(item, key) for item in value)}]"
    if isinstance(value, Mapping):
        prefix = f"{key}." if key else ""
        pairs = (f"{canonical(name)}:{canonical(item, f'{prefix}{name}')}" for name, item in value.items())
        return "{" + ",".join(sorted(pairs)) + "}"
    if isinstance(value, os.PathLike):
        return canonical(os.fspath(value), key)
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    raise TypeError(f"{key}: a config holds plain values, not a {type(value).__name__}.")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config's values by dotted key. A list is one value, and so is an empty mapping."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def hashed_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, the values that decide a run's id."""
    return flatten(_without_neutral_keys(hashed_config(config), ""))


def config_diff(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys that give two configs different ids, each with its value in `a` and in `b` (or `ABSENT`)."""
    old, new = hashed_values(a), hashed_values(b)
    pairs = {key: (old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new}
    return {key: pair for key, pair in pairs.items() if canonical(pair[0], key) != canonical(pair[1], key)}


def _is_path_key(key: str) -> bool:
    *parents, last = key.split(".")
    in_data = parents[:1] == ["data"] and (last == "path" or last.endswith("_path"))
    return in_data or key == "init.source" or (last == "file" and "initializer" in parents)


def _without_neutral_keys(node: Any, prefix: str) -> Any:
    """The config without those `ADDED_KEYS` that have their neutral value."""
    if not isinstance(node, Mapping) or not any(key.startswith(prefix) for key in ADDED_KEYS):
        return node
    kept = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        rest = _without_neutral_keys(value, f"{key}.")
        neutral = key in ADDED_KEYS and canonical(value, key) == canonical(ADDED_KEYS[key], key)
        # A section that holds only neutral keys is one that older configs lack altogether.
        if not neutral and (rest or not value):
            kept[name] = rest
    return kept
