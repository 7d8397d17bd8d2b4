"""result.json: a run's status and its best scores."""

from collections.abc import Mapping
from typing import Any

from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import json_safe


class ResultFile:
    """Writes result.json. That tells only of what a checkpoint has committed, so it is still true after a crash."""

    def __init__(
        self, directory: RunDirectory, steps_per_epoch: int, schema_format: int, constants: Mapping[str, Any]
    ) -> None:
        self.directory, self.steps_per_epoch, self.schema_format = directory, steps_per_epoch, schema_format
        self.content: dict[str, Any] = {"format": self._format(), "status": "running", "reason": None, **constants}

    def _format(self) -> int:
        return max(self.directory.format, self.schema_format)

    def note_changes(self, changes: list[dict[str, Any]]) -> None:
        """The changes of code or data that the run was resumed across."""
        self.content |= {"changes": changes} if changes else {}

    def write_progress(
        self,
        step: int,
        best_step: int | None,
        best_metrics: Mapping[str, float],
        scheduled: Mapping[str, float] | None = None,
    ) -> None:
        """`scheduled` has the values that schedules had set in the model when it had the best weights."""
        epoch = step // self.steps_per_epoch
        self.content["format"] = self._format()
        self.content |= {"step": step, "epoch": epoch, "best_step": best_step, "metrics": dict(best_metrics)}
        self.content |= {"scheduled": dict(scheduled)} if scheduled else {}
        self.directory.write_result(self.content)

    def write_ending(self, status: str, reason: str | None, scores: Mapping[str, float]) -> dict[str, Any]:
        """Returns what was written."""
        self.content |= {"status": status, "reason": reason, "metrics": {**self.content["metrics"], **scores}}
        self.directory.write_result(self.content)
        return dict(json_safe(self.content))


def missing_keys(result: Mapping[str, Any]) -> list[str]:
    """Those that every release has written for a finished run, and that are needed to report it."""
    keys = [key for key in ("reason", "step", "steps", "best_step", "monitor", "monitor_mode") if key not in result]
    return keys if isinstance(result.get("metrics"), dict) else [*keys, "metrics"]


def scheduled_with_best(best: Mapping[str, Any]) -> dict[str, float] | None:
    """A result's `scheduled`, from a checkpoint's `best`. Before any validation, the last weights count as the best."""
    return best.get("scheduled" if best["weights"] else "scheduled_last")
