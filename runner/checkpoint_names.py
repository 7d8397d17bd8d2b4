"""The names of checkpoints' directories. Anything else under checkpoints/ may be the user's, and is left alone."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path


def checkpoint_name(step: int) -> str:
    """The zeros make the names sort by step."""
    return f"step-{step:09d}"


def checkpoint_step(name: str) -> int | None:
    """None unless `checkpoint_name` gives this very name, which step-40 and step-000000040.tar are not."""
    digits = name.removeprefix("step-")
    return int(digits) if digits.isdecimal() and checkpoint_name(int(digits)) == name else None


def checkpoints_among(paths: Iterable[Path]) -> dict[int, Path]:
    """By step, oldest first. If two hold one step, the one that runner has named counts."""
    found: dict[int, Path] = {}
    for path in paths:
        if (step := checkpoint_step(path.name)) is not None:
            found[step] = path
        elif (step := _step_in_users_folder(path)) is not None:
            found.setdefault(step, path)
    return dict(sorted(found.items()))


def _step_in_users_folder(path: Path) -> int | None:
    """Release 1 saved step 40 into a step-40/ that the user's code had made, so such a run may have no other."""
    if match := re.fullmatch(r"step-([0-9]+)", path.name):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads((path / "manifest.json").read_bytes())
            if manifest["step"] == int(match[1]) and "crc32" in manifest["files"][0]:
                return int(match[1])
    return None
