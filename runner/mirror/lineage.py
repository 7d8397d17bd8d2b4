"""How two copies of a run are related. Its provenance tells which attempt trained each step."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from runner.mirror.download import read_file
from runner.mirror.head import Files, checkpoint_steps
from runner.mirror.remote import RemoteRun
from runner.rundir.directory import RunDirectory, is_final
from runner.rundir.fingerprints import digest
from runner.rundir.provenance import attempts_in, read_attempts
from runner.state.manifest import DamagedCheckpoint, verify


@dataclass(frozen=True)
class Lineage:
    attempts: list[dict[str, Any]]
    step: int
    """That of the last commit, or -1 if there is none."""
    has_ended: bool

    @classmethod
    def of_directory(cls, run: RunDirectory) -> Self:
        return cls._of(read_attempts(run), run.read_result() or {}, lambda: _newest_intact(run))

    @classmethod
    def of_remote(cls, run: RemoteRun, files: Files) -> Self:
        provenance, result = (_read_json(run, files, name) for name in ("provenance.json", "result.json"))
        return cls._of(attempts_in(provenance), result, lambda: max(checkpoint_steps(files), default=-1))

    @classmethod
    def _of(cls, attempts: list[dict[str, Any]], result: dict[str, Any], newest_checkpoint: Callable[[], int]) -> Self:
        if is_final(result) and isinstance(result.get("step"), int):  # Its checkpoints may have been deleted since.
            return cls(attempts, result["step"], True)
        return cls(attempts, newest_checkpoint(), False)

    @property
    def origin(self) -> str:
        """The same in every copy of a run, and different in a run that was started again."""
        return digest(self.attempts[:1])

    def includes(self, other: "Lineage") -> bool:
        """Whether all that the other copy has committed is this one's work too. Without provenance, steps decide."""
        if (self.step, self.has_ended) < (other.step, other.has_ended):
            return False
        return not (self.attempts and other.attempts) or self._trainers(other.step) == other._trainers(other.step)

    def _trainers(self, step: int) -> list[dict[str, Any]]:
        """The attempts whose steps lead to this one, newest first. Each trained from where it began."""
        found = []
        for attempt in reversed(self.attempts):
            if isinstance(began := attempt.get("step", 0), int) and began < step:
                found.append(attempt)
                step = began
        return found


def _newest_intact(run: RunDirectory) -> int:
    for step, path in reversed(run.checkpoints_with_steps()):
        with contextlib.suppress(DamagedCheckpoint):
            verify(path, step)
            return step
    return -1


def _read_json(run: RemoteRun, files: Files, name: str) -> dict[str, Any]:
    try:
        value = json.loads(read_file(run, files.get(name, [])) or b"{}")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
