"""A rerun of a finished run repairs its config.yaml, since the command that has found the run holds the same config."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from runner.errors import RunError, UsageError, explain_write_errors
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import run_id
from runner.rundir.tags import with_stored_tags_and_notes

log = logging.getLogger(__name__)


def repair_config(run: RunDirectory, config: Mapping[str, Any]) -> None:
    """An intact copy goes before the command's `config`, as it has the run's own name, options and order of keys."""
    with contextlib.suppress(UsageError):
        if _has_same_id(stored := run.read_config(), config):
            if not run.agrees_with_json_config(stored):
                with contextlib.suppress(RunError):  # The directory may be read-only.
                    run.write_config(stored)
            return
    copy = run.read_config_fast() or {}
    intact = copy if _has_same_id(copy, config) else with_stored_tags_and_notes(config, run)
    aside = run.config.with_name(f"{run.config.name}.damaged")
    problem, kept = (
        ("is damaged", f" The old file is kept as {aside.name}.") if run.config.exists() else ("is missing", "")
    )
    try:
        with explain_write_errors(run.config), contextlib.suppress(FileNotFoundError):
            run.config.replace(aside)
        run.write_config(intact)
    except RunError as error:
        log.warning("%s %s, and was not restored. %s", run.config, problem, error)
    else:
        log.warning("%s %s, so it was written again.%s", run.config, problem, kept)


def _has_same_id(stored: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    try:
        return run_id(stored) == run_id(config)
    except TypeError:  # An edit has left a value that no config holds, such as a date.
        return False
