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
from typing import Any, NamedTuple

from runner.config_nodes import walk_mappings
from runner.errors import list_first_few
from runner.hazards.open_watch import OpenWatch, files_within
from runner.hazards.opened_files import changed_since, opened_by
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import single_hashes, walk
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.other_inputs import task_and_data_paths
from runner.rundir.provenance import read_attempts
from runner.rundir.version import Version

log = logging.getLogger(__name__)

STALE_CACHES_KEY = "stale_caches"
DATA_HASHES_KEY = "data_hashes"
"""In provenance.json, each attempt's own. If a run has saved nothing, its next attempt replaces fingerprints.json."""
_CACHE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".joblib", ".npy", ".npz", ".cache")


class _Data(NamedTuple):
    """A file, a folder, a list or a glob. `name` and `hash` are as in `data_hashes`."""

    name: str
    paths: list[str]
    hash: str | None

    def is_as_in(self, hashes: Mapping[str, str], opened: Mapping[str, str]) -> bool | None:
        """None if an attempt's records do not tell. One that has fetched the data knows only the files it opened."""
        if self.name in hashes:
            return hashes[self.name] == self.hash
        fetched = {file: opened[file] for file in files_within(self.paths, opened)}
        if changed_since(fetched):
            return False
        return True if fetched and len(fetched) == len(_modification_times(self.paths)) else None


def find_stale_caches(root: Path, version: Version, watch: OpenWatch) -> list[str]:
    """The files that the dataset may have read in the place of data which it has not opened."""
    read = {path: value for path, value in watch.hashes().items() if path in watch.dataset_files}
    read |= {path: value for path, value in version.data.items() if watch.has_read(path)}  # A `cache_path`, say.
    if not (candidates := [path for path in read if _may_be_cache(path)]):
        return []
    now, found = data_hashes(version), []
    sources = {path: [path] for path in version.data} | task_and_data_paths(version.config, now)
    for name, paths in sources.items():
        if any(map(watch.has_read, paths)):
            continue
        others = {*version.data} - {name, *candidates}
        # A file that has no cache of its own may be in that of another, as labels.csv is in cache/train.pt.
        files = _caches_of(paths, others, candidates)
        files = files or _caches_of(paths, others - _paths_of_same_dataset(name, version.config), candidates)
        caches = {file: read[file] for file in files}
        with contextlib.suppress(OSError):
            is_older = caches and (written_at := _last_modified(caches)) < _last_modified(paths)
            if is_older and _runs_confirm(root, _Data(name, paths, now.get(name)), caches, written_at):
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


def data_hashes(version: Version | Fingerprints) -> dict[str, str]:
    """A file or a folder goes by its path, and a list or a glob by its config key."""
    lists = {key: item["hash"] for key, item in version.task_and_data_files.items() if key.startswith("data.")}
    return single_hashes(version.data) | lists


def _paths_of_same_dataset(file: str, config: Mapping[str, Any]) -> set[str]:
    """The path arguments of each dataset that takes this file. A folder gets none, as it may be read row by row."""
    nodes = walk_mappings(config.get("data"), "data") if os.path.isfile(os.path.expanduser(file)) else ()
    arguments = [{os.path.normpath(value) for value in node.values() if isinstance(value, str)} for _, node in nodes]
    return {path for paths in arguments if file in paths for path in paths}


def _may_be_cache(path: str) -> bool:
    is_named_so = path.endswith(_CACHE_SUFFIXES) or "cache" in os.path.basename(path).lower()
    return is_named_so and os.path.isfile(os.path.expanduser(path))


def _caches_of(data: Sequence[str], other_data: Iterable[str], files: Sequence[str]) -> list[str]:
    """The files that have this data's name, as train.pt has for train.csv; or else those with "cache" in their path.

    A folder's name is not enough: val.npy may be the labels of the images in val/, which are opened only later.
    """
    if own := _namesakes([path for path in data if not os.path.isdir(path)], files):
        return own
    taken = set(_namesakes(other_data, files)) - set(_namesakes(data, files))
    return [file for file in files if "cache" in file.lower() and file not in taken]


def _namesakes(data: Iterable[str], files: Sequence[str]) -> list[str]:
    names = [name for path in data if (name := _words(os.path.basename(path).partition(".")[0]))]
    return [file for file in files if any(map(_words(os.path.basename(file)).issuperset, names))]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _last_modified(paths: Iterable[str]) -> float:
    return max(_modification_times(paths), default=0)


def _modification_times(paths: Iterable[str]) -> list[float]:
    """Those of these files and of the files in these folders. A ctime would not do, since any copy renews it."""
    times = []
    for path in map(os.path.expanduser, paths):
        statuses = [status for _, status in walk(path) if status] if os.path.isdir(path) else [os.stat(path)]
        times += [status.st_mtime for status in statuses]
    return times


def _runs_confirm(root: Path, data: _Data, caches: Mapping[str, Any], written_at: float) -> bool:
    """Whether an attempt in `root` had other content in this data, and none shows that the caches fit its present one.

    Their age is not enough, because saving or restoring the data makes it newer too.
    """
    has_changed = False
    for attempt, hashes in _attempts_in(root):
        opened = opened_by(attempt)
        is_same = data.is_as_in(hashes, opened)
        has_used = caches.items() <= (hashes | opened).items() or _was_built_at(attempt, written_at)
        was_built_without_warning = bool(attempt) and not attempt.get(STALE_CACHES_KEY)
        if is_same and has_used and was_built_without_warning:
            return False
        has_changed = has_changed or is_same is False
    return has_changed


def _attempts_in(root: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each with the hashes of its data, or else with those of its run. Runs that `restart` has moved count too.

    A run that has not got as far as recording an attempt gives an empty one.
    """
    for run in map(RunDirectory, root.iterdir()):
        if stored := Fingerprints.read(run):
            of_run = data_hashes(stored)
            for attempt in read_attempts(run) or [{}]:
                yield attempt, own if isinstance(own := attempt.get(DATA_HASHES_KEY), dict) else of_run


def _was_built_at(attempt: Mapping[str, Any], time: float) -> bool:
    """torch.save goes past the watch, so only the time tells who wrote a file. An attempt's own is in whole seconds."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return bool(attempt["composed_at"] <= time < datetime.fromisoformat(attempt["time"]).timestamp() + 1)
    return False
