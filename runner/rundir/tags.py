"""A run's `tags` and `notes`. They are no part of its id, so a rerun can change them."""

import contextlib
from collections.abc import Mapping
from typing import Any

from runner.errors import RunError
from runner.rundir.directory import RunDirectory


def tags_and_notes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a config sets: the tags as a list of text, and the notes as text."""
    tags, notes = config.get("tags") or [], config.get("notes")
    found: dict[str, Any] = {"tags": list(map(str, tags if isinstance(tags, list) else [tags]))} if tags else {}
    return found | ({} if notes in (None, "") else {"notes": str(notes)})


def with_stored_tags_and_notes(config: Mapping[str, Any], directory: RunDirectory) -> dict[str, Any]:
    """A command that gives no tags, or no notes, keeps the run's."""
    stored, given = tags_and_notes(directory.read_config_fast() or {}), tags_and_notes(config)
    return {**config, **{key: value for key, value in stored.items() if key not in given}}


def update_tags_and_notes(directory: RunDirectory, config: Mapping[str, Any]) -> None:
    """Give a finished run the tags and notes that `config` sets, unless its directory is read-only."""
    if (given := tags_and_notes(config)) and given != tags_and_notes(directory.read_config_fast() or {}):
        with contextlib.suppress(RunError):
            if stored := directory.read_any_config():
                directory.write_config(stored | given)
