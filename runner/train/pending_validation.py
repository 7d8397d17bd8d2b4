"""A validation whose monitored metric is logged by a callback, and so is known only once the callbacks have run."""

import contextlib
import logging
import math
from collections.abc import Iterator

import torch

from runner.errors import UsageError, suggest
from runner.progress import Progress
from runner.train.validation import Validation

log = logging.getLogger(__name__)


class PendingValidation:
    """It holds the validated weights, since callbacks may change the model before the metric is known."""

    def __init__(self, validation: Validation, scores: dict[str, float]) -> None:
        self.validation, self.scores = validation, scores

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Give callbacks the model as validation had it: in evaluation mode, and with the EMA's weights if any."""
        with self.validation.validated_weights():
            self._snapshot = self.validation.best.copy_weights()  # Evaluation mode may merge adapters into the weights.
            with self.validation.evaluator.eval_mode(), torch.enable_grad():
                yield

    def update_best(self, progress: Progress, logged: dict[str, float]) -> dict[str, float] | None:
        """Update the best weights, and return the scores, plus the watched metrics among those `logged`.

        Rank 0's values count on all ranks. Returns None if this validation does not count, since one was not logged.
        """
        best, distributed, step = self.validation.best, self.validation.evaluator.distributed, progress.step
        logged, wanted = (
            distributed.run_on_rank_zero(lambda: logged),
            self.validation.awaited_from_callbacks(self.scores),
        )
        if missing := next((name for name in wanted if name not in logged), None):
            if best.step is None and not progress.debug_steps:  # A debug run may end before an epoch does.
                error = UsageError(
                    f"{'train.monitor' if missing == best.monitor else 'scheduler'}: validation does not report "
                    f"{missing!r}, and no callback has logged it at step {step}, the first to be validated. "
                    f"{suggest(missing, [*self.scores, *logged])}"
                )
                raise distributed.raised_on_all_ranks(error)
            log.warning("No callback has logged %s at step %d, so these weights cannot be ranked.", missing, step)
            if best.step is not None:
                return None
        metrics = self.scores | {name: logged.get(name, math.nan) for name in wanted}
        best.update(step, metrics, self._snapshot)
        return metrics
