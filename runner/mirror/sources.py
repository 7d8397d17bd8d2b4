"""What is known of an `init.source` that may be a URL, short of downloading a checkpoint."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.errors import RunError, UsageError
from runner.mirror.reading import LAST_STATE, MANIFESTS, Need, local_path
from runner.rundir.other_inputs import fingerprint_local_source
from runner.urls import is_url


def source_records(source: str, need: Need = MANIFESTS) -> Path | None:
    """The source, or a copy of its small files. None if it cannot be had, which a run that has begun can bear."""
    with contextlib.suppress(RunError, UsageError):
        return local_path(source, need, "init.source")
    return None


def fingerprint_source(init: Mapping[str, Any]) -> dict[str, Any]:
    path = source_records(init["source"])
    if path and is_url(init["source"]) and not path.exists():  # It is a weights file in a run, which has no manifest.
        found = fingerprint_local_source(path, init) if (path := source_records(init["source"], LAST_STATE)) else {}
        return found and found | {"in_mirror": True}
    return fingerprint_local_source(path, init, manifest_only=is_url(init["source"])) if path else {}
