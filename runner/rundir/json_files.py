"""The run directory's small JSON files."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from runner import atomic
from runner.errors import explain_write_errors

AnyPath: TypeAlias = str | os.PathLike[str]


def json_safe(value: Any) -> Any:
    """A value as strict JSON can hold it: NaN and the infinities become None, and NumPy's numbers become Python's."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return json_safe(value.tolist()) if hasattr(value, "tolist") else str(value)


def nulls_as_nan(values: Mapping[str, Any]) -> dict[str, Any]:
    """Metrics that have been through `json_safe`, for a curve, which shows any number that is not finite as a gap."""
    return {name: math.nan if value is None else value for name, value in values.items()}


def is_json_of(copy: Any, original: Any) -> bool:
    """Whether `original` gives `copy` when it is written as JSON and read again, with its keys in the same order."""
    return json.dumps(copy) == json.dumps(json.loads(json.dumps(original, default=str, skipkeys=True)))


def undo_json(copy: Any, original: Any) -> Any:
    """`copy`, with what JSON has lost, such as keys that are not strings, from what is left of its `original`."""
    if is_json_of(copy, original):
        return original
    if isinstance(copy, dict) and isinstance(original, dict):
        keys = {key if isinstance(key, str) else json.dumps(key, default=str): key for key in original}
        return {keys.get(key, key): undo_json(item, original.get(keys.get(key, key))) for key, item in copy.items()}
    if isinstance(copy, list) and isinstance(original, list):
        return [*map(undo_json, copy, original), *copy[len(original) :]]
    return copy


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    with explain_write_errors(path):
        atomic.write_text(path, json.dumps(json_safe(value), indent=2) + "\n")


def read_json(path: AnyPath) -> dict[str, Any] | None:
    """The object in a JSON file, or None if the file is absent or damaged."""
    try:
        value = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
