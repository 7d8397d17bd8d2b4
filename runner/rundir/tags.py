"""A run's `tags` and `notes`. They are no part of its id, so a rerun can change them."""

import contextlib
from collections.abc import Mapping
from typing import Any

from runner.errors import RunError, UsageError
from runner.rundir.directory import RunDirectory


def labels_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a config sets: the tags as a list of text, and the notes as text."""
    tags, notes = config.get("tags") or [], config.get("notes")
    labels: dict[str, Any] = {"tags": list(map(str, tags if isinstance(tags, list) else [tags]))} if tags else {}
    return labels | ({} if notes in (None, "") else {"notes": str(notes)})


def with_stored_labels(config: Mapping[str, Any], directory: RunDirectory) -> dict[str, Any]:
    """A command that gives no tags, or no notes, keeps the run's."""
    stored, given = labels_of(directory.read_config_fast() or {}), labels_of(config)
    return {**config, **{key: value for key, value in stored.items() if key not in given}}


def relabel(directory: RunDirectory, config: Mapping[str, Any]) -> None:
    """Give a finished run the labels that `config` sets, unless its directory is read-only."""
    if (given := labels_of(config)) and given != labels_of(directory.read_config_fast() or {}):
        with contextlib.suppress(RunError, UsageError):
            directory.write_config(directory.read_config() | given)
