"""A search's stored state: one JSON file, replaced atomically under a lock. docs/sweeps.md gives its format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from runner import atomic
from runner.errors import RunError
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import read_json, write_json
from runner.rundir.lock import waiting_for_lock

T = TypeVar("T")
Trials: TypeAlias = list[dict[str, Any]]

STUDY_FORMAT = 1


@dataclass
class Study:
    path: Path
    metadata: dict[str, Any]
    """The search space and options. They are written for human readers, and never read back."""

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        return self.path.exists()

    def trials(self) -> Trials:
        return parse_trials(read_json(self.path) or {}, self.path) if self.path.exists() else []

    def update(self, change: Callable[[Trials], T]) -> T:
        """Let `change` modify the trials in place, and store them. It may be called again, on a newer version."""
        with waiting_for_lock(self.path.parent):
            atomic.remove_leftovers(self.path.parent)
            value = change(trials := self.trials())
            write_json(self.path, self.content(trials))
        return value

    def restart(self) -> None:
        RunDirectory(self.path.parent).prepare_restart()

    def content(self, trials: Trials) -> dict[str, Any]:
        return {"format": STUDY_FORMAT, **self.metadata, "trials": trials}


def parse_trials(stored: dict[str, Any], where: object) -> Trials:
    if isinstance(stored.get("format"), int) and stored["format"] > STUDY_FORMAT:
        raise RunError(f"{where} was written by a newer release of runner. Upgrade to open it.")
    trials, keys = stored.get("trials"), {"values", "state", "cost", "rungs"}
    if not isinstance(trials, list) or not all(isinstance(item, dict) and keys <= item.keys() for item in trials):
        raise RunError(f"{where} is damaged. Restore it, or delete it to search anew; the runs are kept.")
    return trials
