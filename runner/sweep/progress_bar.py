"""Progress on stderr while a large sweep is checked: a bar on a terminal, and a line now and then anywhere else."""

import contextlib
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

MIN_ITEMS = 50
"""Fewer are done within a few seconds."""
_SECONDS_BETWEEN_LINES = 5


@contextlib.contextmanager
def counting(items: Sequence[T], activity: str) -> Iterator[Iterable[T]]:
    """The items, to be iterated over inside the block. The bar is gone before any error is printed."""
    if len(items) < MIN_ITEMS:
        yield items
    elif sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from rich import progress
        from rich.console import Console

        columns = progress.BarColumn(30), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        console = Console(file=sys.stderr)
        with progress.Progress(activity, *columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
            console.show_cursor()  # A hidden one would stay hidden after a kill.
            yield _advancing(items, functools.partial(bar.advance, bar.add_task(activity, total=len(items))))
    else:
        yield _logging(items, activity)


def _advancing(items: Sequence[T], advance: Callable[[], None]) -> Iterator[T]:
    for item in items:
        yield item
        advance()


def _logging(items: Sequence[T], activity: str) -> Iterator[T]:
    next_line_at = 0.0
    for done, item in enumerate(items):
        if (now := time.monotonic()) >= next_line_at:
            next_line_at = now + _SECONDS_BETWEEN_LINES
            log.info("%s: %d/%d", activity, done, len(items))
        yield item
    log.info("%s: %d/%d", activity, len(items), len(items))
