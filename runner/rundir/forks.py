"""Which of a config's runs belongs to the present code and data.

The first run has the config's id. A fork's id is a hash of that id and of the fingerprints, so no search is needed,
unless a file or another fork is gone.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

from runner.errors import list_first_few
from runner.overrides import shell_command
from runner.rundir.directory import RUN_NAME, RunDirectory
from runner.rundir.fingerprints import Change, Fingerprints, digest
from runner.rundir.identity import run_id
from runner.rundir.lock import is_locked
from runner.rundir.provenance import read_attempts
from runner.rundir.version import Version

log = logging.getLogger(__name__)

_known_config_ids: dict[str, set[str]] = {}


class _Match(NamedTuple):
    """How closely a run matches a version. These compare as tuples, and of several runs the smallest is taken.

    The counts are of files that differ, but that the run may have written itself, so that they do not rule it out. Such
    a file has either changed since the run's last attempt, or is already marked as rewritten.
    """

    has_no_fingerprints: bool = False
    dataset_files: int = 0
    """How many of the files are a dataset's. A task may well write to its files, but a dataset hardly does."""
    changed_files: int = 0
    rewritten_files: int = 0


_EXACT = _Match()


def find_run(
    root: str, name: object, version: Version, *, may_fork: bool, records: Callable[[RunDirectory], RunDirectory]
) -> RunDirectory:
    """The fork that was trained with this version, or else the config's first run.

    With `may_fork`, a new fork if the first run was trained with another version. `records` gives the directory in
    which to read a run's result and fingerprints, which for a mirrored run may be a copy.
    """
    first = RunDirectory.find(root, name, run_id(version.config))
    stored = Fingerprints.read_or_empty(first)
    if found := _latest_ignoring_missing_files(first, stored, version):
        return found
    # Forks that differ only in images or other inputs are told apart by a number. Without those, the id is enough.
    has_other_inputs = bool(stored.images or stored.inputs)
    if has_other_inputs and _match(first, version) == _EXACT:
        return first  # A fork may fit too, such as one that has left out images which were missing.
    fitting, free = [], []
    for fork in (RunDirectory.find(root, name, fork_id) for fork_id in _fork_ids(first.id, version)):
        known = records(fork)
        match = _match(known, version) if (exists := known.path.is_dir()) else None
        if match == _EXACT:
            return fork
        if match:
            fitting.append((match, fork))
        elif not exists or _is_unused(known):
            free.append(fork)
        if not exists:
            break
    if not (fitting or has_other_inputs or may_fork):
        return first
    if match := _match(known := records(first), version, needs_fingerprints=True):
        fitting.insert(0, (match, first))
    elif has_other_inputs:  # A fork that was deleted has left a gap in the numbers, at which the loop has stopped.
        beyond = [(match, run) for match, run in _runs_of_version(first, version) if not match.dataset_files]
        fitting += [(match, RunDirectory.find(root, name, run.id)) for match, run in beyond]
    if fitting:
        return min(fitting, key=lambda found: found[0])[1]
    return free[0] if may_fork and not _is_unused(known) else first


def announce_if_fork(directory: RunDirectory, name: object, config_id: str) -> None:
    if directory.id != config_id:
        first = RunDirectory.find(directory.path.parent, name, config_id)
        command = shell_command(["diff", str(first), str(directory)])
        log.info("This is a fork of %s. To see how they differ:\n  %s", first, command)


def _latest_ignoring_missing_files(first: RunDirectory, stored: Fingerprints, version: Version) -> RunDirectory | None:
    """Of the runs that agree with all that is still there, the one that was trained last. `stored` is the first's."""
    paths = [path for path, value in stored.data.items() if value and version.data.get(path) is None]
    keys = [key for key in stored.inputs if key not in version.inputs and key not in version.task_and_data_files]
    images = version.image_change(first, stored)
    if not (gone := sorted([*paths, *keys]) or ([images.name.capitalize()] if images and images.is_missing else [])):
        return None
    runs = [run for _, run in _runs_of_version(first, version)]
    if len(runs) > 1:
        log.warning(
            "%s is gone, so it is not known which version is meant. This is %s, which was trained last, and not %s.",
            *(list_first_few(gone), runs[0], list_first_few(runs[:0:-1])),
        )
    return runs[0] if runs else None


def _runs_of_version(first: RunDirectory, version: Version) -> list[tuple[_Match, RunDirectory]]:
    """The config's runs that may have this version. The one that was started last comes first."""
    root = first.path.parent
    runs = [RunDirectory(root / name) for name in os.listdir(root) if RUN_NAME.fullmatch(name)]
    runs = [run for run in runs if first.id in _config_ids(run) and run.has_trained()]
    fitting = [(match, run) for run in runs if (match := _match(run, version, needs_fingerprints=True))]
    return sorted(fitting, key=lambda found: _latest_start(found[1]))[::-1]


def _latest_start(run: RunDirectory) -> tuple[float, int]:
    """The recorded time is in whole seconds. The file's own is finer, but does not survive a copy."""
    with contextlib.suppress(LookupError, TypeError, ValueError, OSError):
        return datetime.fromisoformat(read_attempts(run)[-1]["time"]).timestamp(), run.provenance.stat().st_mtime_ns
    return 0, 0


def _config_ids(run: RunDirectory) -> set[str]:
    """The hashes of the copies of the run's config, one of which is the id of that config's first run.

    They are cached, since each trial of a sweep asks for every run's.
    """
    if not (ids := _known_config_ids.setdefault(run.id, set())):
        with contextlib.suppress(TypeError):  # An edit of config.yaml may have left a value that no config has.
            ids.update(map(run_id, run.config_copies()))
    return ids


def _fork_ids(config_id: str, version: Version) -> Iterator[str]:
    """The ids that a fork of this version may have, in order.

    Two versions can have the same code and data, and differ in another input, such as a table's images. The later of
    the two gets the next number.
    """
    return (digest([config_id, version.code.hashes, version.data, number]) for number in itertools.count())


def _is_unused(directory: RunDirectory) -> bool:
    return not directory.has_trained() and not is_locked(directory)


def _match(directory: RunDirectory, version: Version, needs_fingerprints: bool = False) -> _Match | None:
    """None if the run has another version.

    A fork that was looked up by its id matches even without fingerprints, since that id is a hash of this version. The
    first run's id hashes only the config, so it `needs_fingerprints`, as does any run that was found by a search.
    """
    stored = Fingerprints.read(directory)
    if stored is None:
        return None if needs_fingerprints and (version.code.hashes or version.data or version.inputs) else _Match(True)
    changes = [change for change in version.changes_since(directory, stored) if not change.is_missing]
    if stored.changes or (changes and not _may_have_written(directory, changes)):
        return None
    dataset_files = sum(map(_is_of_dataset, changes)) + len(stored.rewritten_data)
    return _Match(False, dataset_files, len(changes), len(stored.rewritten))


def _may_have_written(directory: RunDirectory, changes: list[Change]) -> bool:
    """Whether the run itself may have changed these files. Only a finished run has recorded which ones it writes to.

    A pruned trial whose dataset's file has changed counts as another version. A dataset hardly writes to its files, and
    a search on new data must not go on with the trials that a search on the old data has pruned.
    """
    result = directory.read_result() or {}
    if result.get("status") == "finished" or any(change.kind != "file" for change in changes):
        return False
    return result.get("reason") != "pruned" or not any(map(_is_of_dataset, changes))


def _is_of_dataset(change: Change) -> bool:
    return str(change.key).startswith("data.")
