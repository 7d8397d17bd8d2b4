"""Keeping Python from importing a run's files, as it would with the run or its code/ as the working directory."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from runner.rundir.trust import DOWNLOADED

_RUN_FILES = ("fingerprints.json", "provenance.json", ".config.json")


def is_in_a_run(folder: str) -> bool:
    """Two of a run's own files are enough to know it by, since it may be damaged or renamed."""
    path = Path(os.path.realpath(folder))
    return any(
        os.path.exists(parent / DOWNLOADED) or sum(os.path.exists(parent / name) for name in _RUN_FILES) >= 2
        for parent in (path, *path.parents)
    )


@contextlib.contextmanager
def not_importing_from_runs() -> Iterator[None]:
    hidden = [(index, entry) for index, entry in enumerate(sys.path) if is_in_a_run(entry)]
    for _, entry in hidden:
        sys.path.remove(entry)
    try:
        yield
    finally:
        for index, entry in hidden:
            sys.path.insert(index, entry)
