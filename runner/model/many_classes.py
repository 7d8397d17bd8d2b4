"""A classifier's metrics on a set whose probabilities are too many to hold. They equal those of `classification`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from runner.data.joined_outputs import JoinedOutputs
from runner.model.metrics import label_scores

MAX_HELD_VALUES = 2**24
"""Up to this many rows times classes are held, and scored in one pass."""
_CHUNK_VALUES = 2**18

Batches = Iterable[Sequence[Tensor]]


def score_in_two_passes(
    first: Batches, second: Batches, decode: Callable[[Tensor], Tensor], classes: int, majority_label: int
) -> tuple[dict[str, float], tuple[Tensor, ...]]:
    """The metrics, and the predicted and true labels. Both passes give the same batches of outputs and targets.

    The first keeps three numbers of each row. The second is for the AUC, which ranks each probability against them.
    """
    rows, has_nan = JoinedOutputs(), False
    for output, truth in _chunks(first):
        has_nan = has_nan or bool(output.isnan().any())
        probabilities = decode(output.double())
        rows.add((probabilities.argmax(1), truth, probabilities.gather(1, truth.clamp_min(0)[:, None])[:, 0]))
    if has_nan:
        return {}, ()
    predicted, truth, own_probability = rows.pop()
    auc = _MacroAUC(own_probability, truth, classes)
    for output, part in _chunks(second):
        auc.add(decode(output.double()), part)
    return label_scores(predicted.numpy(), truth.numpy(), classes, majority_label, auc.compute()), (predicted, truth)


def _chunks(batches: Batches) -> Iterator[tuple[Tensor, Tensor]]:
    for output, truth in batches:
        rows = max(1, _CHUNK_VALUES // output.shape[1])
        yield from zip(output.split(rows), truth.split(rows), strict=True)


class _MacroAUC:
    """Counts the pairs that `macro_auc` does, but it searches each negative among the sorted positives of its label."""

    def __init__(self, own_probability: Tensor, truth: Tensor, classes: int) -> None:
        self.rows, seen = len(truth), truth >= 0
        own_probability, truth = own_probability[seen], truth[seen]
        self.positives = torch.bincount(truth, minlength=classes)
        self.twice_wins = torch.zeros(classes, dtype=torch.int64)
        by_label = own_probability[torch.from_numpy(np.lexsort((own_probability.numpy(), truth.numpy())))]
        starts, exponents = self.positives.cumsum(0) - self.positives, self.positives.double().frexp().exponent
        # Labels whose counts are within a factor of two share one padded table, so that one call searches them all.
        self.tables = []
        for exponent in exponents[self.positives > 0].unique():
            labels = (exponents == exponent).nonzero()[:, 0]
            columns = torch.arange(int(self.positives[labels].max()))
            table = by_label[(starts[labels, None] + columns).clamp_max(len(by_label) - 1)]
            self.tables.append((labels, table.masked_fill(columns >= self.positives[labels, None], math.inf)))

    def add(self, probabilities: Tensor, truth: Tensor) -> None:
        for labels, table in self.tables:
            scores = probabilities.T[labels].contiguous()
            not_above = torch.searchsorted(table, scores) + torch.searchsorted(table, scores, right=True)
            twice_wins = 2 * self.positives[labels, None] - not_above  # A tie counts once, and a win twice.
            self.twice_wins[labels] += twice_wins.masked_fill_(truth == labels[:, None], 0).sum(1)

    def compute(self) -> float:
        pairs = (self.positives * (self.rows - self.positives)).numpy()
        return float(np.mean(self.twice_wins.numpy()[pairs > 0] / (2 * pairs[pairs > 0]))) if pairs.any() else math.nan
