"""The names of checkpoints' directories. Anything else under checkpoints/ may be the user's, and is left alone."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

MANIFEST = "manifest.json"
"""Every checkpoint has a file of this name, which lists the others."""


def checkpoint_name(step: int) -> str:
    """The zeros make the names sort by step."""
    return f"step-{step:09d}"


def step_in_name(name: str) -> int | None:
    match = re.fullmatch(r"step-([0-9]+)", name)
    return int(match[1]) if match else None


def checkpoints_among(paths: Iterable[Path]) -> list[tuple[int, Path]]:
    """With their steps, oldest first. Of two that hold one step, the one that runner has named comes last."""
    found = []
    for path in paths:
        if (step := step_in_name(path.name)) is not None:
            is_own = path.name == checkpoint_name(step)
            found += [(step, is_own, path)] if is_own or _has_manifest(path, step) else []
    return [(step, path) for step, _, path in sorted(found)]


def _has_manifest(path: Path, step: int) -> bool:
    """Release 1 saved step 40 into a step-40/ that the user's code had made, so such a run may have no other."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((path / MANIFEST).read_bytes())
        return bool(manifest["step"] == step and "crc32" in manifest["files"][0])
    return False
