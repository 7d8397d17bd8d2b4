"""The filters that `list` and `board` share: by tag, by a key's value and by sweep."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import UsageError, suggest
from runner.overrides import format_value
from runner.rundir.identity import ABSENT, ADDED_KEYS, canonical
from runner.sweep.entries import Entry
from runner.sweep.membership import LAST, members, sweep_ids

_DEFAULTS = ADDED_KEYS | {"sampler": "shuffle"}
"""What a run leaves out of its `hparams` and `choices` if it has this value."""


@dataclass(frozen=True)
class Selection:
    tags: Sequence[str] = ()
    """A run must have all of these."""
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For each key, a run must have one of its values. Text is read as on a command line."""
    sweep: str | None = None
    best: int | None = None
    """How many of the matching runs a leaderboard keeps."""

    def __post_init__(self) -> None:
        if self.best is not None and (not isinstance(self.best, int) or self.best < 1):
            raise UsageError(f"--best: must be a number of runs, at least 1, but is {self.best!r}.")

    def matching(self, entries: Sequence[Entry]) -> list[Entry]:
        """Raises `UsageError` for a key or a sweep that none of the runs has."""
        kept = _in_sweep(entries, self.sweep) if self.sweep is not None else entries
        kept = [entry for entry in kept if set(self.tags) <= set(entry.labels.get("tags", ()))]
        known = {key: None for entry in entries for key in _values(entry)} if self.where else {}
        for name, wanted in self.where.items() if known else ():
            key = _full_key(name, known)
            kept = [entry for entry in kept if _is_any(_value(entry, key), wanted, key)]
        return kept


def _values(entry: Entry) -> dict[str, Any]:
    named = {"name": entry.result["name"]} if "name" in entry.result else {}
    return entry.hparams | entry.choices | named | {"state": entry.state}


def _value(entry: Entry, key: str) -> Any:
    values = _values(entry)
    is_section = any(name.startswith(f"{key}.") for name in values)
    is_users = f"{key.removesuffix('.kind')}._target_" in values  # The user's own sampler has no kind.
    return values.get(key, ABSENT if is_section or is_users else _DEFAULTS.get(key, ABSENT))


def _full_key(name: str, known: Iterable[str]) -> str:
    """A key may be given by its end, as a label shows it."""
    if name in known or name in _DEFAULTS:
        return name
    keys = [key for key in known if key.endswith(f".{name}")]
    if len(keys) > 1:
        raise UsageError(f"--where: {name!r} could mean {' or '.join(keys)}. Give the whole key.")
    if not keys:
        raise UsageError(f"--where: no run has a key {name!r}. {suggest(name, known)}")
    return keys[0]


def _is_any(value: Any, wanted: Sequence[Any], key: str) -> bool:
    if value is ABSENT:
        return False
    forms = {canonical(item, key) for item in wanted}
    for text in wanted:
        if isinstance(text, str):
            if format_value(value) in (text, text.replace(", ", ",")):
                return True
            with contextlib.suppress(ValueError):
                forms.add(canonical(float(text)))
    return canonical(value, key) in forms


def _in_sweep(entries: Sequence[Entry], sweep_id: str) -> list[Entry]:
    paths = [Path(os.path.abspath(entry.path)) for entry in entries]
    folders = {path.parent for path in paths}
    known = sweep_ids(folders)
    if entries and not known:
        raise UsageError(
            "No sweep has left a record of these runs. Run the sweep's command again: finished trials are not repeated."
        )
    if entries and sweep_id not in (*known, LAST):
        raise UsageError(f"--sweep: there is no sweep {sweep_id!r} here. {suggest(sweep_id, known[::-1])}")
    names = {folder: members(folder, known[-1] if sweep_id == LAST else sweep_id) for folder in folders}
    return [entry for entry, path in zip(entries, paths, strict=True) if path.name in names[path.parent]]
