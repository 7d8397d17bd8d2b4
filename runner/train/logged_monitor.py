"""Ranking a validation's weights by a metric that a callback logs, which is known only once the callbacks have run."""

import logging
from collections.abc import Mapping

from runner.distributed.context import Distributed
from runner.errors import UsageError, suggest
from runner.train.validation import Validation

log = logging.getLogger(__name__)


def rank_by_logged(
    validation: Validation, step: int, scores: Mapping[str, float], logged: dict[str, float], distributed: Distributed
) -> dict[str, float] | None:
    """Update the best weights, and return `scores` with the watched ones of what was `logged` in this step.

    Rank 0's values count on all ranks. Returns None if this validation does not count, since one was not logged.
    """
    logged, wanted = distributed.run_on_rank_zero(lambda: logged), validation.left_to_callbacks(scores)
    if missing := [name for name in wanted if name not in logged]:
        if validation.best.step is None:
            key = "train.monitor" if missing[0] == validation.best.monitor else "scheduler"
            error = UsageError(
                f"{key}: validation does not report {missing[0]!r}, and no callback has logged it at step {step}, "
                f"the first to be validated. {suggest(missing[0], [*scores, *logged])}"
            )
            raise distributed.raised_on_all_ranks(error)
        log.warning("No callback has logged %s at step %d, so these weights cannot be the best.", missing[0], step)
        return None
    metrics = {**scores, **{name: logged[name] for name in wanted}}
    with validation.validated_weights():
        validation.best.update(step, metrics)
    return metrics
