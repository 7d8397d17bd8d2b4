"""What the terminal shows, apart from the progress bar: logs on stderr, results on stdout."""

import contextlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

from runner.distributed.world import World


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with contextlib.suppress(OSError):  # A closed terminal is no reason to stop training.
            # Looked up now, as the progress bar puts itself in between while it runs.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_logs() -> None:
    """Send runner's notes to stderr, on rank 0 only. Calling this again changes nothing."""
    logger = logging.getLogger("runner")
    if not any(isinstance(handler, _Stderr) for handler in logger.handlers):
        handler = _Stderr(logging.INFO if World.from_environment().is_rank_zero else logging.CRITICAL)
        handler.addFilter(lambda record: not getattr(record, "file_only", False))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)


def scores_text(metrics: Mapping[str, Any]) -> str:
    """One metric a line, each with its baseline beside it."""
    width = max(map(len, metrics), default=0)
    lines = []
    for name, value in metrics.items():
        if "baseline_" not in name:
            split, slash, metric = name.rpartition("/")
            baseline = metrics.get(f"{split}{slash}baseline_{metric}")
            beside = "" if baseline is None else f"  (a constant guess: {_number(baseline)})"
            lines.append(f"  {name:<{min(width, 16)}}  {_number(value):>9}{beside}")
    return "\n".join(lines)


def _number(value: Any) -> str:
    if not isinstance(value, float):
        return "nan" if value is None else str(value)
    return f"{value:.4f}" if 0.001 <= abs(value) < 1e4 or not value else f"{value:.4g}"


def result_text(result: Mapping[str, Any]) -> str:
    head = f"{result['status'].capitalize()} at step {result['step']} of {result['steps']} ({result['reason']})."
    if result["status"] == "paused":
        head += " Run the same command to continue."
    if result["metrics"]:
        head += f" The best weights, from step {result['best_step']}, score:"
    return "\n".join(filter(None, [head, scores_text(result["metrics"]), f"Directory: {result['dir']}"]))
