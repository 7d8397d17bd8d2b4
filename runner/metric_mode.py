"""Whether a metric is better low or high, judged by its name."""

import re
from typing import Literal

_MAXIMIZED = ("accuracy", "subset_accuracy", "f1", "micro_f1", "auc", "average_precision", "r2")
_MIN_SUFFIXES = ("loss", "losses", "error", "errors", "perplexity", "entropy", "distance", "divergence", "mse", "msle")
_MIN_WORDS = frozenset(
    "err mae mape smape medae nll ce bce kl kld ppl bpc bpb wer cer eer fid ece brier l1 l2 cost regret".split()  # noqa: SIM905
)
_SCORES = ("accuracy", "acc", "auc", "auroc")
"""These do not lend their names to losses, as Dice, IoU and F1 do."""


def metric_mode(name: str) -> Literal["min", "max"]:
    """`min` for val/loss, test/rmse, top5_error and their like; `max` for any other."""
    if name.rpartition("/")[2] in _MAXIMIZED:  # What comes before it may be a target named cost.
        return "max"
    words = re.findall(r"[a-z0-9]+", name.lower())
    minimized = any(word in _MIN_WORDS or word.rstrip("0123456789").endswith(_MIN_SUFFIXES) for word in words)
    return "min" if minimized else "max"


def ends_in_score(name: str) -> bool:
    """Whether a name is that of a score to maximize, whatever its first words are, as val/error_detection_accuracy is.

    `metric_mode` cannot heed this, since stored runs chose their best weights by it.
    """
    return re.split(r"[^a-z0-9]+", name.lower())[-1] in _SCORES and "loss" not in name.lower()
