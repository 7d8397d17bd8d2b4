"""State that a new run or a replay takes from its source, and that holds a path in that run's directory.

runner only reads the source. But a callback that remembers its last file, and deletes it, would delete the source's.
"""

import logging
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from runner.rundir.directory import RUN_NAME, RunDirectory

log = logging.getLogger(__name__)


def warn_of_paths_in_source(state: Mapping[str, Any], source: RunDirectory, taker: str) -> None:
    parts = {name: state.get(name) for name in ("task", "loss")}
    parts |= {f"callbacks.{name}": part for name, part in state.get("callbacks", {}).items()}
    id = (source.read_result() or {}).get("id")  # The user may have named a link to the run, a copy or its mirror.
    if names := [name for name, part in parts.items() if _has_path_in_run(part, id)]:
        log.warning(
            "The state of %s has a path in %s, so whatever %s writes or deletes there changes that run. "
            "Keep only names in the state, and join them to run.dir when you use them.",
            *(" and ".join(names), source, taker),
        )


def _has_path_in_run(node: Any, id: object) -> bool:
    if isinstance(node, Mapping):
        return _has_path_in_run([*node, *node.values()], id)
    if isinstance(node, list | tuple):
        return any(_has_path_in_run(item, id) for item in node)
    folders = str(node).split("/") if isinstance(node, str | PurePath) and os.path.isabs(node) else ()
    return any(name.endswith(f"-{id}") and RUN_NAME.fullmatch(name) for name in folders)
