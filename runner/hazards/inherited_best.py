"""A run whose best weights are still those that it took from its `init.source`, so that its scores are not its own."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.rundir.directory import RunDirectory
from runner.rundir.provenance import last_recorded, read_attempts

log = logging.getLogger(__name__)

SOURCE_BEST_KEY = "source_best"
"""In provenance.json, the step and the monitored score of the source's best weights, if the run has taken them."""


def has_sources_best(attempts: list[dict[str, Any]], result: Mapping[str, Any]) -> bool:
    """The step alone would not tell, because a run that counts its own steps from 0 may have its best at the same."""
    metrics = result.get("metrics")
    score = metrics.get(str(result.get("monitor"))) if isinstance(metrics, dict) else None
    return score is not None and last_recorded(attempts, SOURCE_BEST_KEY) == [result.get("best_step"), score]


def note_if_best_is_inherited(run: RunDirectory, result: Mapping[str, Any]) -> None:
    if result["status"] == "finished" and has_sources_best(read_attempts(run), result):
        log.info(
            "No step of this run has done better than step %d of its init.source, so its best weights and their "
            "scores are those of that step. To score its own last step, use `evaluate` with --step %d.",
            *(result["best_step"], result["step"]),
        )
