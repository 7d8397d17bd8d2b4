"""State that a new run or a replay takes from its source, and that holds a path in that run's directory.

runner only reads the source. But a callback that remembers its last file, and deletes it, would delete the source's.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.rundir.directory import ID_PATTERN, RunDirectory

log = logging.getLogger(__name__)


def warn_of_paths_in_source(state: Mapping[str, Any], source: RunDirectory, taker: str) -> None:
    suffix = _suffix_of(source)
    parts = {name: state.get(name) for name in ("task", "loss")}
    parts |= {f"callbacks.{name}": part for name, part in state.get("callbacks", {}).items()}
    for name, part in parts.items():
        folders = {folder for path in _paths_in(part, suffix) for folder in (path, *path.parents)}
        runs = (folder for folder in folders if re.search(f"{suffix}$", folder.name))
        if run := next((run for run in runs if os.path.exists(RunDirectory(run).provenance)), None):
            log.warning(
                "The state of %s has a path in %s, so whatever %s writes or deletes there changes that run. "
                "Keep only names in the state, and join them to run.dir when you use them.",
                *(name, run, taker),
            )


def _suffix_of(source: RunDirectory) -> str:
    """A pattern for the end of the source's name. The user may have named a link to it, a copy or its mirror."""
    resolved = RunDirectory(source.path.resolve())
    id = (source.read_result() or {}).get("id") or (resolved.provenance.exists() and resolved.id)
    return re.escape(f"-{id}") if id else f"-{ID_PATTERN}"  # A checkpoint that was copied out may be of any run.


def _paths_in(node: Any, containing: str) -> Iterator[Path]:
    if isinstance(node, Mapping):
        yield from _paths_in([*node, *node.values()], containing)
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _paths_in(item, containing)
    elif isinstance(node, str | Path) and re.search(containing, str(node)):
        yield Path(node)
