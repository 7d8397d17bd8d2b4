"""Freeing what earlier trials left behind. A run's objects form reference cycles, which hold its tensors."""

import gc
import math
import time

_INTERVAL_SECONDS = 2.0
_collected_at = -math.inf


def collect_garbage() -> None:
    """Collect, unless that was done just now.

    With torch imported, a collection takes longer than a small trial does. Trials that short leave little behind.
    """
    global _collected_at
    if time.monotonic() - _collected_at >= _INTERVAL_SECONDS:
        gc.collect()
        _collected_at = time.monotonic()
