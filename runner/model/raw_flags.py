"""The built-in task for a target with `raw_output`: flags that release 1 gave to a binary loss as they were.

Such a config must keep its results. So it trains and predicts as a `raw` target does (see `Target.is_raw`), and only
gains a multi-label target's scores. These must not fail where release 1 worked, so in doubt they are left out.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from runner.data.joined_outputs import JoinedOutputs
from runner.model.many_classes import MAX_HELD_VALUES
from runner.model.supervised import Supervised
from runner.model.target_scores import score_target


class RawFlagsTask(Supervised):
    def score_batches(self, batches: Iterable[Sequence[Any]]) -> tuple[dict[str, float], tuple[Tensor, ...]]:
        """Release 1 held the outputs only for a user's function, and its runs must still fit in memory."""
        joined, values = JoinedOutputs(), 0
        for outputs in batches:
            values += 0 if self.metrics else outputs[0].numel()
            if values <= MAX_HELD_VALUES:
                joined.add(outputs)
        return self.score(*joined.pop()) if values <= MAX_HELD_VALUES else {}, ()

    def _is_reserved(self, name: str) -> bool:
        """Release 1 had no f1 here, so its users have their own, which takes the built-in one's place."""
        return name == "loss"

    def _builtin_scores(self, *outputs: Any) -> dict[str, float]:
        """Nothing has checked these, so they are scored only if they are what the first examples promised."""
        width = len(self.target.labels)
        if not all(isinstance(rows, Tensor) and rows.numel() == len(outputs[1]) * width for rows in outputs):
            return {}
        predicted, truth = self._decoded(*(rows.reshape(-1, width).float() for rows in outputs))
        if predicted.isnan().any() or not ((truth >= 0) & (truth <= 1)).all():
            return {}
        scores = score_target(self.target, predicted.numpy(), truth.numpy())
        return {name: value for name, value in scores.items() if name not in self.metric_objects}
