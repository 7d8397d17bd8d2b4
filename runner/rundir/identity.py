"""A run's id, which is a hash of its normalized config; comparing configs; and writing values as Hydra overrides."""

import enum
import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

ADDED_KEYS: dict[str, Any] = {}
"""Dotted keys added since the first release, each with the value at which it changes nothing.

A key that has this value is left out of the hash, so that older runs keep their ids.
"""


class Absent(enum.Enum):
    """The value of a key that a config lacks, which is not the same as null."""

    ABSENT = "(absent)"


ABSENT = Absent.ABSENT
_KEYWORDS = ("null", "true", "false", "inf", "nan")


def run_id(config: Mapping[str, Any]) -> str:
    return hashlib.sha256(canonical(_without_neutral_keys(hashed_config(config), "")).encode()).hexdigest()[:12]


def hashed_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a config that says what is computed, without `name` and the execution options under `run`."""
    return {key: value for key, value in config.items() if key not in ("name", "run")}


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


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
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


def as_override(key: str, value: Any) -> str:
    """The command-line override from which Hydra reads back this value."""
    return f"{key}={format_value(value)}"


def format_value(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, Mapping):
        # The grammar has no quoted keys, only escaped characters.
        keys = (
            re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", key) if isinstance(key, str) else format_value(key)
            for key in value
        )
        pairs = (f"{key}:{format_value(item)}" for key, item in zip(keys, value.values(), strict=True))
        return "{" + ",".join(pairs) + "}"
    text = str(value)
    if re.fullmatch(r"([A-Za-z_/]|\.+/)[\w./-]*", text, re.ASCII) and text.lower() not in _KEYWORDS:
        return text
    # Inside quotes, backslashes are special only before a quote, the closing one included.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + (found[2] and '\\"'), escape(text)) + '"'


def escape(text: str) -> str:
    """Escape `${`, so that OmegaConf does not take it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescape(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def override_key(override: str) -> str:
    """`a.b` from `a.b=1`, `++a.b=1` or `~a.b`."""
    return override.partition("=")[0].lstrip("+~").strip()


def persistent_overrides(overrides: Iterable[str]) -> list[str]:
    """The overrides that belong in a command to be run later: not those for one attempt, or for Hydra's launchers."""
    transient = ("run.pause_at", "run.max_time", "run.resume", "hydra.", "hydra/")
    return [override for override in overrides if not override_key(override).startswith(transient)]


def shell_command(arguments: Iterable[str]) -> str:
    """A `python -m runner` command that can be pasted into a shell."""
    return shlex.join(["python", "-m", "runner", *arguments])
