"""What the terminal shows, apart from the progress bar: logs on stderr, results on stdout."""

import contextlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

from runner.distributed.world import World
from runner.errors import LaunchError
from runner.rundir.directory import same_command
from runner.text_tables import aligned_lines, printable

_MAX_LINES = 30


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        try:
            # sys.stderr is looked up for each record, because the progress bar redirects it while it is shown.
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except OSError:
            pass  # A closed terminal is no reason to stop training.
        except Exception:
            self.handleError(record)  # Nor is a mistake in the arguments of a user's message.


def show_logs() -> None:
    """Send runner's log messages to stderr, on rank 0 only. Calling this again changes nothing."""
    logger = logging.getLogger("runner")
    if not any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        handler = _StderrHandler(logging.INFO)
        handler.addFilter(lambda record: record.levelno >= logging.CRITICAL or _is_rank_zero())
        handler.addFilter(lambda record: not getattr(record, "file_only", False))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)


def _is_rank_zero() -> bool:
    """This is asked for each message, because one of srun's tasks becomes a rank only once its config is known."""
    with contextlib.suppress(LaunchError):
        return World.from_environment().is_rank_zero
    return True


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """One metric a line, each with its baseline beside it. If they are many, those of single targets make a table."""
    shown = {name: value for name, value in metrics.items() if not name.rpartition("/")[2].startswith("baseline_")}
    groups: dict[str, dict[str, Any]] = {}
    for name, value in shown.items():
        prefix, _, metric = name.rpartition("/")
        groups.setdefault(prefix, {})[metric] = value
    # A split's own metrics come first. Whatever has a longer prefix belongs to a target or to a named set.
    depth = min((prefix.count("/") for prefix in groups), default=0)
    table = {prefix: row for prefix, row in groups.items() if len(shown) > _MAX_LINES and prefix.count("/") > depth}
    listed = {name: value for name, value in shown.items() if name.rpartition("/")[0] not in table}
    width = max([min(max(map(len, metrics), default=0), 16), *(len(name) for name in listed if len(name) <= 40)])
    lines = []
    for name, value in listed.items():
        split, slash, metric = name.rpartition("/")
        baseline = metrics.get(f"{split}{slash}baseline_{metric}")
        suffix = "" if baseline is None else f"  (a constant guess: {_format_number(baseline)})"
        lines.append(f"  {printable(name):<{width}}  {_format_number(value):>9}{suffix}")
    if columns := list(dict.fromkeys(metric for row in table.values() for metric in row)):
        rows = [[prefix, *(_format_number(row.get(name, "")) for name in columns)] for prefix, row in table.items()]
        lines += ["", *aligned_lines([["", *columns], *rows], indent="  ")]
    return "\n".join(lines)


def _format_number(value: Any) -> str:
    if not isinstance(value, float):
        return "nan" if value is None else str(value)
    return f"{value:.4f}" if 0.001 <= abs(value) < 1e4 or not value else f"{value:.4g}"


def format_result(result: Mapping[str, Any], resume: str) -> str:
    head = f"{result['status'].capitalize()} at step {result['step']} of {result['steps']} ({result['reason']})."
    if result["status"] == "paused":
        head += f" Run {same_command(resume)} to continue."
    if result["metrics"]:
        head += f" The best weights, from step {result['best_step']}, score:"
    return "\n".join(filter(None, [head, format_metrics(result["metrics"]), f"Directory: {result['dir']}"]))
