"""Reading a run's views, and making those that are damaged again from its checkpoint."""

import contextlib
import functools
import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.data.schema import Schema
from runner.errors import RunError, UsageError, explain_write_errors
from runner.frozen.writing import with_refs
from runner.model.description import describe_model, parse_description
from runner.model.frozen_source import FrozenSource
from runner.model.views import BEST, DESCRIPTION, Condition, check_view, intact_stamps_file
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import json_safe
from runner.rundir.result import scheduled_with_best
from runner.state.checkpoints import Checkpoints
from runner.state.frozen_files import FrozenRef
from runner.state.weights import best_weights, load_weights, save_weights

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, run: RunDirectory, frozen: FrozenSource | None = None) -> None:
        # A live run writes its result after its views. So the views that are read later are at least this new.
        self.run, self.result = run, run.read_result() or {}
        self._frozen = frozen or FrozenSource()

    def read(self, view: str) -> dict[str, Any]:
        """What the view holds, or else what it should hold. Nothing in the run is written."""
        path, condition = self.run.path / view, check_view(self.run, view)
        if condition is Condition.INTACT:
            try:
                return self._read_file(view)
            except UsageError:  # Without a checksum, a flaw in the header shows only when the file is decoded.
                if view == DESCRIPTION:
                    raise
                condition = Condition.DAMAGED
        self._forget_stamps()
        if (content := self._rebuild(view)) is not None:
            lags = self.result.get("status") == "running" and self._step > (self.result.get("step") or 0)
            if not self._is_false_alarm(view, content) and (condition is Condition.DAMAGED or not lags):
                advice = "Run its training command again to repair it."
                log.warning("%s %s, so the checkpoint is used instead. %s", path, condition.value, advice)
            return content
        if condition is Condition.UNCONFIRMED:
            if view != DESCRIPTION:
                log.warning("%s has no checksum, and no intact checkpoint has its step, so it is not checked.", path)
            return self._read_file(view)
        if condition is Condition.MISSING and not self.run.has_checkpoint() and self.result.get("reason") == "diverged":
            step = self.result.get("step")
            raise UsageError(f"{self.run} diverged at step {step}, before it had saved. Name an earlier one: --step N.")
        if condition is Condition.MISSING and not self.run.has_checkpoint() and not self.result.get("step"):
            raise UsageError(f"{self.run} has no {view} yet. Run its command again, until it has saved a checkpoint.")
        raise UsageError(self._lost(view, condition))

    def read_best(self, has_scheduled: bool) -> tuple[dict[str, Any], Any]:
        """The best weights, and the values that schedules had set in the model when it had them.

        weights/ and result.json are written in turn, so they may be of different steps if the run is live or crashed.
        """
        may_differ = has_scheduled and self.result.get("status") not in ("finished", "paused")
        if may_differ and self._checkpoint and (weights := self._rebuild(BEST)) is not None:
            return weights, scheduled_with_best(self._checkpoint[1]["best"])
        return self.read(BEST), self.result.get("scheduled")

    def restore(self, view: str, condition: Condition) -> None:
        """Write a finished run's view again. The old file is kept, since it may have been edited on purpose."""
        path = self.run.path / view
        if (content := self._rebuild(view)) is None:
            log.warning("%s", self._lost(view, condition))
        elif not self._is_false_alarm(view, content):
            aside = path.with_name(f"{path.name}.damaged")
            try:
                with explain_write_errors(path), contextlib.suppress(FileNotFoundError):
                    path.replace(aside)
                if view == DESCRIPTION:
                    self.run.write_description(content)
                else:
                    save_weights(path, with_refs(content))
            except RunError as error:
                log.warning("%s %s, and was not restored. %s", path, condition.value, error)
            else:
                kept = "" if condition is Condition.MISSING else f" The old file is kept as {aside.name}."
                log.warning("%s %s, so it was restored from the checkpoint.%s", path, condition.value, kept)

    @functools.cached_property
    def _checkpoint(self) -> tuple[int, dict[str, Any]] | None:
        try:
            return self._frozen.checkpoints(self.run).load(repair=False)
        except RunError as error:
            log.warning("%s", error)
            return None

    @property
    def _step(self) -> int:
        return self._checkpoint[0] if self._checkpoint else 0

    def _rebuild(self, view: str) -> dict[str, Any] | None:
        if self._checkpoint is None:
            return None
        step, state = self._checkpoint
        if view == DESCRIPTION:
            if not (config := self.run.read_any_config()):
                return None
            return json_safe(describe_model(config, Schema.from_dict(state["schema"])))
        # If the newest checkpoint is damaged too, an older one may have other weights than the result tells of.
        best, is_newest = state["best"], step >= (self.result.get("step") or max(self._committed_steps()))
        if view == BEST and best["weights"] and (is_newest or best["step"] == self.result.get("best_step")):
            return best_weights(state)
        return state["model"] if is_newest else None

    def _committed_steps(self) -> list[int]:
        return [0, *Checkpoints(self.run.checkpoints).committed()]

    def _is_false_alarm(self, view: str, content: dict[str, Any]) -> bool:
        """The check reads only the plainest values of a checkpoint, and a user's field may have stored others."""
        return view == DESCRIPTION and self.run.read_description() == content

    def _read_file(self, view: str) -> dict[str, Any]:
        path = self.run.path / view
        if view == DESCRIPTION:
            return parse_description(json.dumps(self.run.read_description()), path)
        return load_weights(path, self._rebuild_frozen)

    def _rebuild_frozen(self, folder: Path, lost: Collection[FrozenRef]) -> dict[str, Tensor]:
        self._forget_stamps()
        return self._frozen(folder, lost)

    def _forget_stamps(self) -> None:
        with contextlib.suppress(OSError):
            intact_stamps_file(self.run).unlink()  # A failing disk changes bytes and leaves the times alone.

    def _lost(self, view: str, condition: Condition) -> str:
        source = "config and checkpoint" if view == DESCRIPTION else "checkpoint of that step"
        step = self.result.get("best_step") if view == BEST else None
        replay = f" With --step {step}, `evaluate`, `predict` and `export` replay the run to that step." * bool(step)
        return (
            f"{self.run.path / view} {condition.value}, and the run has no intact {source} to make it from. "
            f"Restore it from a backup, or train again with run.resume=restart.{replay}"
        )
