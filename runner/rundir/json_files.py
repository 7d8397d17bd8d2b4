"""The run directory's small JSON files, and the error message for a failed write."""

import contextlib
import errno
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from runner import atomic
from runner.errors import RunError

AnyPath: TypeAlias = str | os.PathLike[str]


def write_error(path: AnyPath, error: OSError) -> RunError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        advice = "Free some space on that disk"
    elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        advice = "Make the directory writable, or choose another run.root"
    else:
        advice = "Check that path and its disk"
    return RunError(f"Cannot write {os.fspath(path)}: {error.strerror or error}. {advice}, then run the command again.")


@contextlib.contextmanager
def explain_write_errors(path: AnyPath) -> Iterator[None]:
    """Turn an OSError in the block into a RunError that names `path` and says what to do."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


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
