"""Which of a config's runs belongs to the present code and data.

The first run has the config's id. A fork's id is a hash of that id and of the fingerprints, so no search is needed.
"""

import itertools
from collections.abc import Callable, Iterator

from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.identity import run_id
from runner.rundir.lock import is_locked
from runner.rundir.version import Version


def find_run(
    root: str, name: object, version: Version, *, may_fork: bool, records: Callable[[RunDirectory], RunDirectory]
) -> RunDirectory:
    """The fork that was trained with this version, or else the config's first run.

    With `may_fork`, a new fork if the first run was trained with another version. `records` gives the directory in
    which to read a run's result and fingerprints, which for a mirrored run may be a copy.
    """
    first = RunDirectory.find(root, name, run_id(version.config))
    for fork_id in _fork_ids(first.id, version):
        fork = RunDirectory.find(root, name, fork_id)
        if not (known := records(fork)).path.is_dir():
            break
        if _has_version(known, version) or (may_fork and _is_unused(known)):
            return fork
    is_taken = may_fork and not _is_unused(known := records(first)) and not _has_version(known, version, first=True)
    return fork if is_taken else first


def _fork_ids(config_id: str, version: Version) -> Iterator[str]:
    """The ids that a fork of this version may have, in order.

    Two versions can have the same code and data, and differ in another input, such as a table's images. The later of
    the two gets the next number.
    """
    return (digest([config_id, version.code.hashes, version.data, number]) for number in itertools.count())


def _is_unused(directory: RunDirectory) -> bool:
    return not directory.has_trained() and not is_locked(directory)


def _has_version(directory: RunDirectory, version: Version, first: bool = False) -> bool:
    """Whether the run was trained with this version alone."""
    stored = Fingerprints.read(directory)
    if stored is None:
        return not first or not (version.code.hashes or version.data or version.inputs)
    changes = [change for change in version.changes_since(directory, stored) if not change.is_missing]
    if {change.kind for change in changes} == {"file"} and (directory.read_result() or {}).get("status") != "finished":
        changes = []  # The run may have written it, just before it was killed.
    return not stored.changes and not changes
