"""Files that the user's code opens by itself while a run is built, such as a table that a dataset's source names.

They are no part of the run's version, because only running the code shows them. But a later change gets a warning.
"""

import contextlib
import functools
import hashlib
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from runner.errors import list_first_few
from runner.rundir.version import changed_in_both

log = logging.getLogger(__name__)

_HASHED_BYTES = 16 * 2**20
"""Of a larger file only these and its size count, so that a start does not wait for all of a memory map."""


def hash_files(paths: Sequence[str], changed_before: float = math.inf) -> dict[str, str]:
    """Those that are gone, cannot be read, or have changed since that time in nanoseconds are left out."""
    found = {}
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError):
            if (status := os.stat(path)).st_ctime_ns < changed_before:
                found[path] = _hash_start(os.path.abspath(path), status.st_size, status.st_ctime_ns)
    return found


@functools.lru_cache(maxsize=1024)
def _hash_start(path: str, size: int, changed_at: int) -> str:
    """The trials of a sweep open the same files. `changed_at` is there to outdate the cached value."""
    with open(path, "rb") as file:
        return hashlib.sha256(b"%d " % size + file.read(_HASHED_BYTES)).hexdigest()


def changed_since(hashes: Mapping[str, str]) -> set[str]:
    """The files that have other content than when `hash_files` gave this. One that is gone does not count."""
    return changed_in_both(hashes, hash_files([*hashes]))


def opened_by(attempt: Mapping[str, Any]) -> dict[str, str]:
    """The hashes of the files that an attempt, from a run's provenance, has read."""
    return record if isinstance(record := attempt.get("opened_files"), dict) else {}


def changed_files(attempts: Sequence[Mapping[str, Any]]) -> list[str]:
    """The files that are no longer as one of these attempts has read them."""
    return sorted({path for attempt in attempts for path in changed_since(opened_by(attempt))})


def warn_if_changed(run: object, changed: Sequence[str]) -> None:
    if changed:
        log.warning(
            "The scores of %s may be out of date, as your code read files for it that have changed since: %s. "
            "Add run.resume=restart to train again. To have each version of a file in a run of its own, pass it as "
            "an argument whose name ends in _path, and add run.resume=fork.",
            *(run, list_first_few(changed)),
        )
