"""A run that has never done better than its `init.source`, so that its scores are those of the source's weights."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.rundir.directory import RunDirectory
from runner.rundir.provenance import last_recorded, read_attempts

log = logging.getLogger(__name__)

SOURCE_BEST_KEY = "source_best_step"
"""In provenance.json, the step of the best weights that came with the source's count of steps."""


def has_sources_best(attempts: list[dict[str, Any]], result: Mapping[str, Any]) -> bool:
    step = last_recorded(attempts, SOURCE_BEST_KEY)
    return step is not None and step == result.get("best_step")


def note_if_best_is_inherited(run: RunDirectory, result: Mapping[str, Any]) -> None:
    if result["status"] == "finished" and has_sources_best(read_attempts(run), result):
        log.info(
            "No step of this run has done better than its init.source, so its scores are those of the source's best "
            "weights. To score its own last step, use `evaluate` with --step %d.",
            result["step"],
        )
