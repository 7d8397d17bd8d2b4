"""Which of a config's runs belongs to the present code and data.

The first run has the config's id. A fork's id is a hash of that id and of the fingerprints, so no search is needed,
unless a file or another fork is gone.
"""

import contextlib
import enum
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from datetime import datetime

from runner.errors import list_first_few
from runner.overrides import shell_command
from runner.rundir.directory import RUN_NAME, RunDirectory
from runner.rundir.fingerprints import Change, Fingerprints, digest
from runner.rundir.identity import run_id
from runner.rundir.lock import is_locked
from runner.rundir.provenance import read_attempts
from runner.rundir.version import Version, image_change

log = logging.getLogger(__name__)

_known_config_ids: dict[str, set[str]] = {}


class _Fit(enum.IntEnum):
    """Whether a run was trained with a version and no other."""

    NONE = 0
    POSSIBLE = 1
    """It was, unless a file of its task or dataset differs for another reason than that the run writes to it."""
    EXACT = 2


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
    first_fit = _fit(first, version) if stored.images or stored.inputs else None
    if first_fit is _Fit.EXACT:
        return first  # A fork may fit too, such as one that has left out images which were missing.
    possible = []
    for fork_id in _fork_ids(first.id, version):
        fork = RunDirectory.find(root, name, fork_id)
        if not (known := records(fork)).path.is_dir():
            break
        if (fit := _fit(known, version)) is _Fit.POSSIBLE:
            possible.append(fork)
        elif fit is _Fit.EXACT or (may_fork and _is_unused(known) and not possible):
            return fork
    if possible:
        return possible[0]
    # A fork that was deleted has left a gap in the numbers, at which the loop has stopped.
    if first_fit is _Fit.NONE and (runs := _runs_of_version(first, version, _Fit.EXACT)):
        return RunDirectory.find(root, name, runs[-1].id)
    first_is_taken = may_fork and not _is_unused(known := records(first)) and not _fit(known, version, first=True)
    return fork if first_is_taken else first


def announce_if_fork(directory: RunDirectory, name: object, config_id: str) -> None:
    if directory.id != config_id:
        first = RunDirectory.find(directory.path.parent, name, config_id)
        command = shell_command(["diff", str(first), str(directory)])
        log.info("This is a fork of %s. To see how they differ:\n  %s", first, command)


def _latest_ignoring_missing_files(first: RunDirectory, stored: Fingerprints, version: Version) -> RunDirectory | None:
    """Of the runs that agree with all that is still there, the one that was trained last. `stored` is the first's."""
    paths = [path for path, value in stored.data.items() if value and version.data.get(path) is None]
    keys = [key for key in stored.inputs if key not in version.inputs and key not in version.task_and_data_files]
    images = image_change(first, stored)
    if not (gone := sorted([*paths, *keys]) or ([images.name.capitalize()] if images and images.is_missing else [])):
        return None
    runs = _runs_of_version(first, version, _Fit.POSSIBLE)
    if len(runs) > 1:
        log.warning(
            "%s is gone, so it is not known which version is meant. This is %s, which was trained last, and not %s.",
            *(list_first_few(gone), runs[-1], list_first_few(runs[:-1])),
        )
    return runs[-1] if runs else None


def _runs_of_version(first: RunDirectory, version: Version, at_least: _Fit) -> list[RunDirectory]:
    """The config's runs that have recorded this version, in the order of their latest starts."""
    root = first.path.parent
    runs = [RunDirectory(root / name) for name in os.listdir(root) if RUN_NAME.fullmatch(name)]
    runs = [run for run in runs if first.id in _config_ids(run) and run.has_trained()]
    runs = [run for run in runs if _fit(run, version, first=True) >= at_least]
    return sorted(runs, key=_latest_start)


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


def _fit(directory: RunDirectory, version: Version, first: bool = False) -> _Fit:
    """A fork without fingerprints has only just begun, and its id is a hash of this version.

    The id of the `first` run is not.
    """
    stored = Fingerprints.read(directory)
    if stored is None:
        return _Fit.NONE if first and (version.code.hashes or version.data or version.inputs) else _Fit.EXACT
    changes = [change for change in version.changes_since(directory, stored) if not change.is_missing]
    if stored.changes or (changes and not _may_have_written(directory, changes)):
        return _Fit.NONE
    return _Fit.POSSIBLE if changes or stored.rewritten else _Fit.EXACT


def _may_have_written(directory: RunDirectory, changes: list[Change]) -> bool:
    """An unfinished run has not yet recorded which files it writes to.

    A dataset hardly does that, and a search on other data must not go on with the trials that another has pruned.
    """
    result = directory.read_result() or {}
    if result.get("status") == "finished" or any(change.kind != "file" for change in changes):
        return False
    return result.get("reason") != "pruned" or not any(str(change.key).startswith("data.") for change in changes)
