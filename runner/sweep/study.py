"""A search's stored state: one JSON file, replaced atomically under a lock. docs/sweeps.md gives its format."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner import atomic
from runner.errors import RunError
from runner.rundir.json_files import read_json, write_json
from runner.rundir.lock import RunLock, RunLocked

STUDY_FORMAT = 1


@dataclass
class Study:
    path: Path
    metadata: dict[str, Any]
    """The search space and options. They are written for human readers, and never read back."""

    def trials(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        stored = read_json(self.path) or {}
        if isinstance(stored.get("format"), int) and stored["format"] > STUDY_FORMAT:
            raise RunError(f"{self.path} was written by a newer release of runner. Upgrade to open it.")
        trials, keys = stored.get("trials"), {"values", "state", "cost", "rungs"}
        if not isinstance(trials, list) or not all(isinstance(item, dict) and keys <= item.keys() for item in trials):
            raise RunError(f"{self.path} is damaged. Restore it, or delete it to search anew; the runs are kept.")
        return trials

    @contextlib.contextmanager
    def transaction(self) -> Iterator[list[dict[str, Any]]]:
        """Lock the study, yield its trials to be modified in place, and write them back."""
        with contextlib.ExitStack() as stack:
            while True:
                with contextlib.suppress(RunLocked):
                    stack.enter_context(RunLock(self.path.parent))
                    break
                time.sleep(0.02)
            atomic.remove_leftovers(self.path.parent)
            trials = self.trials()
            yield trials
            write_json(self.path, {"format": STUDY_FORMAT, **self.metadata, "trials": trials})
