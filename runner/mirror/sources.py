"""What is known of an `init.source` that may be a URL, short of downloading a checkpoint."""

import contextlib
from pathlib import Path

from runner.errors import RunError, UsageError
from runner.mirror.reading import MANIFESTS, Need, local_path


def source_records(source: str, need: Need = MANIFESTS) -> Path | None:
    """The source, or a copy of its small files. None if it cannot be had, which a run that has begun can bear."""
    with contextlib.suppress(RunError, UsageError):
        return local_path(source, need, "init.source")
    return None
