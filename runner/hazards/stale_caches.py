"""Noticing that the user's dataset has read its own cache of data that has changed since.

The run then names the new data, and trains on the old rows. Only the signs of that can be seen, so it is a warning.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.errors import list_first_few
from runner.hazards.open_watch import OpenWatch
from runner.hazards.opened_files import changed_files
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import walk
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.other_inputs import task_and_data_paths
from runner.rundir.provenance import read_attempts
from runner.rundir.version import Version

log = logging.getLogger(__name__)

STALE_CACHES_KEY = "stale_caches"
_CACHE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".joblib", ".npy", ".npz", ".cache")


def find_stale_caches(root: Path, version: Version, watch: OpenWatch) -> list[str]:
    """The files that the dataset may have read in the place of data which it has not opened."""
    now = _data_hashes(version.data, version.task_and_data_files)
    read = {path: value for path, value in watch.hashes().items() if path in watch.dataset_files}
    read |= {path: value for path, value in version.data.items() if watch.has_read(path)}  # A `cache_path`, say.
    if not (candidates := [path for path in read if _may_be_cache(path)]):
        return []
    found = []
    sources = {path: [path] for path in version.data} | task_and_data_paths(version.config, now)
    for name, paths in sources.items():
        if any(map(watch.has_read, paths)):
            continue
        others = [path for path in version.data if path not in (name, *candidates)]
        caches = {file: read[file] for file in _caches_of(paths, others, candidates)}
        with contextlib.suppress(OSError):
            if caches and _last_modified(caches) < _last_modified(paths) and _runs_confirm(root, name, now, caches):
                found += [f"{file} (for {name})" for file in caches]
    return found


def warn_if_caches_were_stale(run: object, found: Sequence[str]) -> None:
    if found:
        log.warning(
            "The scores of %s may be those of earlier data. Your dataset was not seen to open data that had changed, "
            "and read an older file: %s. If that is a cache of the data, delete it; if not, touch it. "
            "Then add run.resume=restart.",
            *(run, list_first_few(found)),
        )


def _data_hashes(data: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A file or a folder goes by its path, and a list or a glob by its config key."""
    return {**data, **{key: entry["hash"] for key, entry in inputs.items() if key.startswith("data.")}}


def _may_be_cache(path: str) -> bool:
    is_named_so = path.endswith(_CACHE_SUFFIXES) or "cache" in os.path.basename(path).lower()
    return is_named_so and os.path.isfile(os.path.expanduser(path))


def _caches_of(data: Sequence[str], other_data: Sequence[str], files: Sequence[str]) -> list[str]:
    """The files that have this data's name, as train.pt has for train.csv; or else those with "cache" in their path.

    A folder's name is not enough: val.npy may be the labels of the images in val/, which are opened only later.
    """
    if own := _namesakes([path for path in data if not os.path.isdir(path)], files):
        return own
    taken = set(_namesakes(other_data, files)) - set(_namesakes(data, files))
    return [file for file in files if "cache" in file.lower() and file not in taken]


def _namesakes(data: Sequence[str], files: Sequence[str]) -> list[str]:
    names = [name for path in data if (name := _words(os.path.basename(path).partition(".")[0]))]
    return [file for file in files if any(map(_words(os.path.basename(file)).issuperset, names))]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _last_modified(paths: Iterable[str]) -> float:
    """The latest mtime of these files. Their ctime would not do, since any copy of the project renews it."""
    times = []
    for path in map(os.path.expanduser, paths):
        statuses = [status for _, status in walk(path) if status] if os.path.isdir(path) else [os.stat(path)]
        times += [status.st_mtime for status in statuses]
    return max(times, default=0)


def _runs_confirm(root: Path, name: str, now: Mapping[str, Any], caches: Mapping[str, Any]) -> bool:
    """Whether a run in `root` had other content in this data, and none shows that the caches are of its present one.

    Their age is not enough, because saving or restoring the data makes it newer too.
    """
    has_changed = False
    for run, hashes in _runs_in(root):
        if name not in hashes:  # A run that has fetched the data has its hash among the opened files.
            has_changed = has_changed or name in changed_files(read_attempts(run))
        elif hashes[name] != now[name]:
            has_changed = True
        elif _vouches_for(caches, run, hashes):
            return False
    return has_changed


def _runs_in(root: Path) -> Iterator[tuple[RunDirectory, dict[str, Any]]]:
    """Each with the hashes of its data. Those that `restart` has moved count too."""
    for run in map(RunDirectory, root.iterdir()):
        if stored := Fingerprints.read(run):
            yield run, _data_hashes(stored.data, stored.inputs)


def _vouches_for(caches: Mapping[str, Any], run: RunDirectory, data_hashes: dict[str, Any]) -> bool:
    """Whether the run has read or written these very files, and was not in doubt for it."""
    attempts = read_attempts(run)
    records = (opened if isinstance(opened := attempt.get("opened_files"), dict) else {} for attempt in attempts)
    has_read = any(caches.items() <= (data_hashes | record).items() for record in records)
    written_at = _last_modified(caches)
    has_written = any(_was_built_at(attempt, written_at) for attempt in attempts)
    return (has_read or has_written) and not any(attempt.get(STALE_CACHES_KEY) for attempt in attempts)


def _was_built_at(attempt: Mapping[str, Any], time: float) -> bool:
    """torch.save goes past the watch, so only the time tells who wrote a file. An attempt's own is in whole seconds."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return bool(attempt["composed_at"] <= time < datetime.fromisoformat(attempt["time"]).timestamp() + 1)
    return False
