"""What a tracker is told of a run, apart from its curves."""

import contextlib
from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any

from runner import atomic
from runner.loggers.logger import RunInfo
from runner.loggers.redaction import without_credentials
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import digest
from runner.rundir.identity import flatten, hashed_config
from runner.rundir.json_files import read_json
from runner.rundir.lock import is_locked
from runner.rundir.provenance import read_attempts
from runner.rundir.tags import tags_and_notes

NOTES = ".trackers"
"""The folder in a run that holds its key, and how far each tracker has got."""


def read_run_info(directory: RunDirectory, ending: Mapping[str, Any] | None = None) -> RunInfo | None:
    """None if there is nothing to send yet. `ending` is how an attempt has ended that result.json calls running."""
    was_locked = is_locked(directory)
    result, config = directory.read_result(), directory.read_config_fast()
    if not result or config is None:
        return None
    if result["status"] == "running":
        result |= ending or ({} if was_locked or is_locked(directory) else {"status": "crashed"})
    step, scores, labels = result.get("step"), result.get("metrics"), tags_and_notes(config)
    # Until its first commit a run may still begin anew elsewhere, under another key.
    if not isinstance(step, int) or (not step and result["status"] not in ("failed", "finished")):
        return None
    return RunInfo(
        key=tracker_key(directory),
        id=str(result.get("id") or directory.id),
        dir=directory.path.resolve(),
        start_time=_start_time(directory),
        params=flatten(without_credentials(hashed_config(config))),
        tags=labels.get("tags", []),
        notes=labels.get("notes"),
        status=result["status"],
        reason=result.get("reason"),
        step=step,
        scores=scores if result["status"] == "finished" and isinstance(scores, dict) else {},
    )


def fingerprint(run: RunInfo) -> str:
    """It changes whenever there is more to send."""
    return digest(asdict(run) | {"dir": run.dir.name, "params": None})


def tracker_key(directory: RunDirectory) -> str:
    """It follows from the run's first start, so every copy of the directory has it, and a restart has another."""
    noted = (read_json(directory.path / NOTES / "key.json") or {}).get("key")
    if isinstance(noted, str) and noted.isascii() and noted.isalnum():  # It goes into queries and paths.
        return noted
    first = (read_attempts(directory) or [{}])[0]
    # The first event file's name has the milliseconds that the attempt's time lacks.
    event_file = min((path.name for path in directory.tensorboard.glob("*.runner")), default=None)
    run_id = (directory.read_result() or {}).get("id") or directory.id
    return digest([run_id, first.get("time"), first.get("host"), event_file])


def keep_key(directory: RunDirectory) -> None:
    """Note the key, so that it outlives the files that it follows from. A read-only run does without."""
    with contextlib.suppress(OSError):
        (directory.path / NOTES).mkdir(exist_ok=True)
        if not (path := directory.path / NOTES / "key.json").exists():
            atomic.write_text(path, f'{{"key": "{tracker_key(directory)}"}}')


def _start_time(directory: RunDirectory) -> float:
    try:
        return datetime.fromisoformat(read_attempts(directory)[0]["time"]).timestamp()
    except (LookupError, TypeError, ValueError):
        return 0.0
