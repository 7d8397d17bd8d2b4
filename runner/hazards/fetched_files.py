"""Files that a path argument names, and that the user's constructor has fetched or made before it read them.

They were absent when the run's version was taken. So they are kept among its opened files, and a change is a warning.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from runner.errors import list_first_few
from runner.hazards.opened_files import changed_since
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import write_json
from runner.rundir.provenance import read_attempts

log = logging.getLogger(__name__)

FETCHED_KEY = "fetched_files"


def forget_if_updated(run: RunDirectory, hashes: dict[str, str]) -> None:
    """Take the files that have changed since the build out of the run's provenance, and out of `hashes`.

    A task may well create a file, read it, and go on updating it. That is its own record, and no input.
    """
    if updated := changed_since(hashes):
        write_json(run.provenance, {"attempts": [_without(attempt, updated) for attempt in read_attempts(run)]})
    for path in updated:
        del hashes[path]


def warn_if_fetched_changed(run: object, changed: Sequence[str]) -> None:
    if changed:
        log.warning(
            "The scores of %s may be out of date, as your code fetched files for it that have changed since: %s. "
            "Add run.resume=restart to train again.",
            *(run, list_first_few(changed)),
        )


def _without(attempt: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    opened, fetched = attempt.get("opened_files"), attempt.get(FETCHED_KEY)
    if not isinstance(opened, dict) or not isinstance(fetched, list):
        return attempt
    return attempt | {
        "opened_files": {path: value for path, value in opened.items() if path not in paths},
        FETCHED_KEY: [path for path in fetched if path not in paths],
    }
