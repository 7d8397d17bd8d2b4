"""A run whose `init.source` may have trained on the rows that this run is scored on."""

import logging
from typing import Any

from runner.rundir.provenance import last_recorded

log = logging.getLogger(__name__)

MOVED_ROWS_KEY = "moved_rows"
"""In provenance.json, the cause that the run warned of when it began."""


def warn_if_rows_had_moved(run: object, attempts: list[dict[str, Any]]) -> None:
    if cause := last_recorded(attempts, MOVED_ROWS_KEY):
        log.warning(
            "The scores of %s may be too good: rows that its init.source trained on may have moved into the "
            "validation or test split (%s). Score it on rows that neither run has seen: runner evaluate RUN FILE.",
            *(run, cause),
        )
