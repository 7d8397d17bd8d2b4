"""Noticing that the user's dataset has read its own cache of a data file that has changed since.

The run then names the new data, and trains on the old rows. Only the signs of that can be seen, so it is a warning.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.errors import list_first_few
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import walk
from runner.rundir.json_files import read_json
from runner.rundir.provenance import read_attempts

log = logging.getLogger(__name__)

STALE_CACHES_KEY = "stale_caches"


def find_stale_caches(root: Path, unread: Mapping[str, Any], opened: Mapping[str, str]) -> list[str]:
    """`unread` has the fingerprints of the data that the build has not opened, and `opened` the files that it has."""
    found = []
    for path, fingerprint in unread.items():
        with contextlib.suppress(OSError):
            caches = {file: opened[file] for file in _named_like_caches(path, opened)}
            is_older = caches and max(os.stat(file).st_mtime_ns for file in caches) < _last_change(path)
            if is_older and _has_other_content(root, path, fingerprint, caches):
                found += [f"{file} (for {path})" for file in caches]
    return found


def warn_if_caches_were_stale(run: object, found: Sequence[str]) -> None:
    if found:
        log.warning(
            "The scores of %s may be those of earlier data. Your code did not open data that had changed, and read "
            "an older file: %s. If that is a cache of the data, delete it and add run.resume=restart.",
            *(run, list_first_few(found)),
        )


def _named_like_caches(data: str, files: Iterable[str]) -> list[str]:
    """Those with the data's name, as train.pt has for train.csv; or else those with "cache" in their path."""
    name = _words(os.path.basename(os.path.abspath(data)).partition(".")[0])
    namesakes = [file for file in files if name and name <= _words(os.path.basename(file))]
    return namesakes or [file for file in files if "cache" in file.lower()]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _last_change(path: str) -> int:
    """A file that is moved into place keeps the time of its content, but not this one."""
    path = os.path.expanduser(path)
    files = [status for _, status in walk(path) if status] if os.path.isdir(path) else []
    return max(status.st_ctime_ns for status in [os.stat(path), *files])


def _has_other_content(root: Path, path: str, fingerprint: Any, caches: Mapping[str, str]) -> bool:
    """Copying or restoring the data makes it newer too, so the runs in `root` must show that it has changed."""
    runs = list(_runs_that_name(root, path))
    same = [run for run, then in runs if then == fingerprint]
    return len(same) < len(runs) and not any(_vouches_for(run, caches) for run in same)


def _vouches_for(run: RunDirectory, caches: Mapping[str, str]) -> bool:
    """Whether the run has read these very files, and was not in doubt for it."""
    attempts = read_attempts(run)
    records = (attempt.get("opened_files") for attempt in attempts)
    has_read = any(isinstance(record, dict) and caches.items() <= record.items() for record in records)
    return has_read and not any(attempt.get(STALE_CACHES_KEY) for attempt in attempts)


def _runs_that_name(root: Path, path: str) -> Iterator[tuple[RunDirectory, Any]]:
    """Each with its fingerprint of that data. Those that `restart` has moved count too."""
    for run in map(RunDirectory, root.iterdir()):
        data = (read_json(run.fingerprints) or {}).get("data")
        if isinstance(data, dict) and data.get(path):
            yield run, data[path]
