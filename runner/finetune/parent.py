"""Reading the checkpoints and the history of another run, which may be read-only or still training."""

import functools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.checkpoint_names import MANIFEST
from runner.errors import RunError, UsageError
from runner.loggers.jsonl import read_metrics, warn_if_damaged
from runner.model.frozen_source import FrozenSource
from runner.model.step_code import code_at_step
from runner.model.views import saved_logger_state
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.json_files import read_json
from runner.rundir.other_inputs import fingerprint_checkpoint
from runner.state.checkpoints import NoIntactCheckpoint, read_checkpoint
from runner.state.frozen_refs import Rebuild
from runner.state.manifest import DamagedCheckpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParentState:
    """A run's whole state at one step."""

    run: RunDirectory
    state: dict[str, Any]
    fingerprint: dict[str, Any] = field(default_factory=dict)
    """That of the checkpoint, if the state was read from one."""

    @property
    def step(self) -> int:
        return int(self.state["progress"]["step"])

    @functools.cached_property
    def trained_with(self) -> Fingerprints:
        """The run's fingerprints, with the code of this step."""
        return code_at_step(self.run, Fingerprints.read_or_empty(self.run), self.step).fingerprints


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path.is_dir() and path.match("checkpoints/step-?????????"))


def read_named_checkpoint(path: Path, wanted_step: int | None, rebuild: Rebuild, lazy: bool = False) -> ParentState:
    """The checkpoint whose directory the user gave. It may have been copied out of its run, and renamed."""
    step = (read_json(path / MANIFEST) or {}).get("step", -1)
    try:
        state = read_checkpoint(path, step, rebuild, lazy=lazy)
    except DamagedCheckpoint as damage:
        advice = "Name another checkpoint, or the run's directory with init.step."
        raise UsageError(f"init.source: the checkpoint {path} is damaged: {damage}. {advice}") from damage
    except OSError as error:
        raise _unreadable(path, error) from error
    if not isinstance(state, dict) or not {"model", "progress", "best"} <= state.keys():
        raise UsageError(f"init.source: {path} is not the checkpoint of a run. Save its weights in a file instead.")
    if wanted_step not in (None, step):
        raise UsageError(
            f"init.step: {path} is the checkpoint of step {step}. For step {wanted_step}, name the run's directory."
        )
    in_run = [place.parents[1] for place in (path, path.resolve()) if place.parent.name == "checkpoints"]
    run = RunDirectory(in_run[0] if in_run else path)
    return ParentState(run, state, fingerprint_checkpoint(path))


def read_newest(run: RunDirectory, rebuild: FrozenSource, lazy: bool = False) -> ParentState | None:
    checkpoints = rebuild.checkpoints(run, lazy)
    try:
        found = checkpoints.load(repair=False)
    except NoIntactCheckpoint as error:
        raise RunError(
            f"init.source: {error.args[0]} Set init.step, and the steps up to it are replayed; or, for the weights "
            f"alone, name a file in {run.weights}."
        ) from error
    if found is None:
        return None
    step, state = found
    if not state["progress"]["ended"] and (run.read_result() or {}).get("status") == "finished":
        log.warning(
            "init.source: %s has lost the checkpoint of its last step, so this run starts from the one at step %d. "
            "To start from a later step, set init.step; or name a file in the source's weights/.",
            *(run, step),
        )
    elif not state["progress"]["ended"]:
        log.warning(
            "init.source: %s has not finished, so this run starts from its checkpoint at step %d. "
            "To choose the step, and have it in this run's id, set init.step.",
            *(run, step),
        )
    path = checkpoints.committed().get(step)
    return ParentState(run, state, fingerprint_checkpoint(path) if path else {})


def read_first_intact(checkpoints: dict[int, Path], lazy: bool = False) -> dict[str, Any] | None:
    """The state in the first of these checkpoints that is intact."""
    for step, path in checkpoints.items():
        try:
            return dict(read_checkpoint(path, step, FrozenSource(), lazy=lazy))
        except (DamagedCheckpoint, FileNotFoundError) as damage:
            if path.exists():  # Otherwise a live run has just pruned it.
                log.warning("Checkpoint %s is damaged: %s. It is not used.", path, damage)
        except OSError as error:
            raise _unreadable(path, error) from error
    return None


def read_history(run: RunDirectory, warn: bool = False) -> list[dict[str, Any]]:
    """The intact lines of the run's metrics.jsonl. With `warn`, the user is told if some are lost."""
    try:
        lines = list(read_metrics(run.metrics))
    except OSError as error:
        if warn:
            log.warning("Cannot read %s: %s. Its curves are left out.", run.metrics, error.strerror)
        return []
    if warn:
        has_finished = (run.read_result() or {}).get("status") == "finished"
        warn_if_damaged(run.metrics, saved_logger_state(run), is_complete=has_finished)
    return lines


def _unreadable(path: Path, error: OSError) -> RunError:
    return RunError(f"Cannot read {path}: {error.strerror or error}. Check the permissions and the disk.")
