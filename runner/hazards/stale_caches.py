"""Noticing that the user's dataset has read its own cache of data that has changed since.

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
from runner.hazards.open_watch import OpenWatch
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
    for name, paths in ({path: [path] for path in version.data} | task_and_data_paths(version.config, now)).items():
        if any(map(watch.has_read, paths)):
            continue
        caches = {file: read[file] for file in _caches_of(paths, candidates)}
        with contextlib.suppress(OSError):
            is_older = caches and _last_change(caches) < _last_change(paths)
            if is_older and _has_other_content(root, name, now[name], caches):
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


def _caches_of(data: Sequence[str], files: Sequence[str]) -> list[str]:
    """Those with a data file's name, as train.pt has for train.csv; or else those with "cache" in their path.

    A folder's name does not count: val.npy may be the labels of the images in val/, which are opened only later.
    """
    names = [_words(os.path.basename(path).partition(".")[0]) for path in data if not os.path.isdir(path)]
    namesakes = [file for file in files if any(map(_words(os.path.basename(file)).issuperset, filter(None, names)))]
    return namesakes or [file for file in files if "cache" in file.lower()]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _last_change(paths: Iterable[str]) -> int:
    """That of the content, which a copy of the project can keep."""
    times = []
    for path in map(os.path.expanduser, paths):
        statuses = [status for _, status in walk(path) if status] if os.path.isdir(path) else [os.stat(path)]
        times += [status.st_mtime_ns for status in statuses]
    return max(times, default=0)


def _has_other_content(root: Path, name: str, fingerprint: Any, caches: Mapping[str, Any]) -> bool:
    """Saving or restoring the data makes it newer too, so the runs in `root` must show that it has changed."""
    runs = [(run, hashes) for run, hashes in _runs_in(root) if hashes.get(name)]
    same = [(run, hashes) for run, hashes in runs if hashes[name] == fingerprint]
    return len(same) < len(runs) and not any(_vouches_for(caches, *run) for run in same)


def _runs_in(root: Path) -> Iterator[tuple[RunDirectory, dict[str, Any]]]:
    """Each with the hashes of its data. Those that `restart` has moved count too."""
    for run in map(RunDirectory, root.iterdir()):
        if stored := Fingerprints.read(run):
            yield run, _data_hashes(stored.data, stored.inputs)


def _vouches_for(caches: Mapping[str, Any], run: RunDirectory, data_hashes: dict[str, Any]) -> bool:
    """Whether the run has read these very files, and was not in doubt for it."""
    attempts = read_attempts(run)
    records = (opened if isinstance(opened := attempt.get("opened_files"), dict) else {} for attempt in attempts)
    has_read = any(caches.items() <= (data_hashes | record).items() for record in records)
    return has_read and not any(attempt.get(STALE_CACHES_KEY) for attempt in attempts)
