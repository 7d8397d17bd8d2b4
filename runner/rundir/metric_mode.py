"""Whether a metric is better low or high, judged by its name."""

import re
from typing import Literal

_ENDINGS = ("loss", "losses", "error", "errors", "perplexity", "entropy", "distance", "divergence", "mse", "msle")
_WORDS = frozenset(
    "err mae mape smape medae nll ce bce kl kld ppl bpc bpb wer cer eer fid ece brier l1 l2 cost regret".split()  # noqa: SIM905
)


def metric_mode(name: str) -> Literal["min", "max"]:
    """`min` for val/loss, test/rmse, top5_error and their like; `max` for any other."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return "min" if any(word in _WORDS or word.rstrip("0123456789").endswith(_ENDINGS) for word in words) else "max"
