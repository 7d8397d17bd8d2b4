"""A rerun of a finished run repairs its config.yaml, since the command that has found the run holds the same config."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from runner.errors import RunError, UsageError, explain_write_errors
from runner.rundir.directory import RunDirectory, stored_config_yaml
from runner.rundir.identity import run_id
from runner.rundir.tags import with_stored_tags_and_notes

log = logging.getLogger(__name__)


def repair_config(run: RunDirectory, config: Mapping[str, Any]) -> None:
    """An intact copy is preferred to the command's `config`: it has the run's name, options and order of keys."""
    with contextlib.suppress(UsageError):
        if _has_same_id(from_yaml := run.read_config(), config):
            if not _has_same_id(run.correct_by_json_copy(from_yaml), config):  # It is the copy that is wrong.
                with contextlib.suppress(RunError):  # The directory may be read-only.
                    run.write_config(from_yaml)
            return
    stored = run.read_any_config()
    intact = stored if _has_same_id(stored, config) else with_stored_tags_and_notes(config, run)
    if _would_change(run, intact):
        _write_again(run, intact)


def _would_change(run: RunDirectory, config: Mapping[str, Any]) -> bool:
    """YAML cannot read all the text that it writes, and a file that may not be read need not be damaged."""
    try:
        return run.config.read_bytes() != stored_config_yaml(config).encode()
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _write_again(run: RunDirectory, config: Mapping[str, Any]) -> None:
    aside = run.config.with_name(f"{run.config.name}.damaged")
    problem, kept = "is missing", ""
    if run.config.exists():
        problem, kept = "is damaged or edited", f" The old file is kept as {aside.name}."
    try:
        with explain_write_errors(run.config), contextlib.suppress(FileNotFoundError):
            run.config.replace(aside)
        run.write_config(config)
    except RunError as error:
        log.warning("%s %s, and was not restored. %s", run.config, problem, error)
    else:
        log.warning("%s %s, so it was written again.%s", run.config, problem, kept)


def _has_same_id(stored: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    try:
        return run_id(stored) == run_id(config)
    except TypeError:  # An edit has left a value that no config holds, such as a date.
        return False
