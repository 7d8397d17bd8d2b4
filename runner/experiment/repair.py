"""A rerun of a finished run repairs its *views*: weights/* and model.json, which repeat its checkpoint and config.

It also redraws TensorBoard's curves if they are gone. torch is imported only if there is something to repair.
"""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.errors import RunError, UsageError
from runner.loggers.jsonl import warn_if_damaged
from runner.model.views import BEST, DESCRIPTION, LAST, Condition, check_view, intact_stamps_file, saved_logger_state
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import MANY_BYTES, are_old_enough_to_cache, write_cache
from runner.rundir.json_files import read_json
from runner.state.frozen_files import file_of, hashes_in, is_intact

log = logging.getLogger(__name__)


def repair_views(run: RunDirectory) -> None:
    """The result is true whatever has become of the views, so what cannot be repaired is only a warning."""
    views = DESCRIPTION, BEST, LAST
    stamps = _stamps([*(run.path / view for view in views), *run.frozen.glob("*.safetensors")])
    if stamps and read_json(intact_stamps_file(run)) == stamps:
        return
    # Without checkpoints, only a checksum tells of damage. A file that is gone too has been deleted to save space.
    harmless = {Condition.INTACT} if run.has_checkpoint() else set(Condition) - {Condition.DAMAGED}
    try:
        suspects = {view: condition for view in views if (condition := check_view(run, view)) not in harmless}
        incomplete = _lacking_frozen_tensors(run, [view for view in (BEST, LAST) if view not in suspects])
    except UsageError as error:
        log.warning("%s", error)
        return
    if suspects or incomplete:
        _repair(run, suspects, incomplete)
    elif stamps:
        write_cache(intact_stamps_file(run), stamps)


def repair_curves(run: RunDirectory, config: Mapping[str, Any], result: Mapping[str, Any]) -> None:
    """This waits until no events are left, because new curves would hide the figures that remain."""
    if any(run.event_sizes().values()) or not os.path.isfile(run.metrics):
        return
    from runner.loggers.redraw import redraw_curves

    try:
        redraw_curves(run, run.read_any_config() or config, result)
    except RunError as error:
        log.warning("%s has lost its events, and they were not redrawn. %s", run.tensorboard, error)
    else:
        log.warning("%s had lost its events, so its curves were redrawn from metrics.jsonl.", run.tensorboard)


def warn_of_damaged_logs(run: RunDirectory) -> None:
    saved = saved_logger_state(run)
    warn_if_damaged(run.metrics, saved, is_complete=True)
    then, now = saved.get("event_sizes", {}), run.event_sizes()
    # If all of those files are gone, the events that are there now have been redrawn.
    if any(map(now.get, then)) and any(now.get(name, 0) < size for name, size in then.items()):
        log.warning(
            "%s has lost some events. If you delete it, a rerun redraws the curves, but no figures.", run.tensorboard
        )


def _lacking_frozen_tensors(run: RunDirectory, views: list[str]) -> list[str]:
    if (run.read_result() or {}).get("format", 1) == 1:
        return []
    try:
        needs = {view: hashes_in(run.path.glob(view)) for view in views}
        lost = {sha256 for sha256 in set().union(*needs.values()) if not is_intact(file_of(run.frozen, sha256))}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check that file and its disk.") from error
    return [view for view in views if needs[view] & lost]


def _repair(run: RunDirectory, suspects: dict[str, Condition], incomplete: list[str]) -> None:
    from runner.model.frozen_source import FrozenSource
    from runner.model.recovery import Recovery
    from runner.replay.retraining import state_at_step

    recovery = Recovery(run, FrozenSource(write=True, replay=state_at_step))
    try:
        for view in incomplete:
            recovery.read(view)  # This rebuilds what the view refers to.
    except (RunError, UsageError) as error:
        log.warning("%s", error)
    for view, condition in suspects.items():
        recovery.restore(view, condition)


def _stamps(paths: list[Path]) -> dict[str, list[int]] | None:
    """The files' sizes and times, so that a later rerun can see that they are unchanged without reading them.

    None if they are small enough to read each time, or so new that another write might leave the same times.
    """
    try:
        files = {path.name: path.stat() for path in paths}
    except OSError:
        return None
    if not are_old_enough_to_cache(files.values()) or sum(info.st_size for info in files.values()) <= MANY_BYTES:
        return None
    return {name: [info.st_size, info.st_mtime_ns, info.st_ctime_ns] for name, info in files.items()}
