"""Progress on stderr: a bar on a terminal, plain lines anywhere else."""

import contextlib
import datetime
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from runner.progress import Progress

log = logging.getLogger(__name__)

_SHOWN = ("train/loss", "val/loss", "val/accuracy", "val/r2")
_LINE_SECONDS = 10


class ConsoleLogger:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._values: dict[str, float] = {}
        self._bar = False

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        self._began, self._first_step, self._line_at = time.monotonic(), self.progress.step, 0.0
        self._bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        with self._live() if self._bar else contextlib.nullcontext():
            yield

    def update(self, values: Mapping[str, Any]) -> None:
        self._values = self._values | {name: values[name] for name in _SHOWN if name in values}
        now = time.monotonic()
        if now >= self._line_at or self.progress.ended:
            self._line_at = now + _LINE_SECONDS
            log.info("%s  %s  %s", self._place(), self._scores(), self._time_left(), extra={"file_only": self._bar})

    def _place(self) -> str:
        step, steps, per_epoch = self.progress.step, self.progress.steps, self.progress.steps_per_epoch
        return f"epoch {max(1, -(-step // per_epoch))}/{-(-steps // per_epoch)}  step {step}/{steps}"

    def _scores(self) -> str:
        return "  ".join(f"{name} {value:.4g}" for name, value in self._values.items())

    def _time_left(self) -> str:
        done, seconds = self.progress.step - self._first_step, time.monotonic() - self._began
        if self.progress.ended:
            return f"{datetime.timedelta(seconds=round(seconds))} taken"
        left = self.progress.steps - self.progress.step
        return f"{datetime.timedelta(seconds=round(seconds * left / done))} left" if done else ""

    @contextlib.contextmanager
    def _live(self) -> Iterator[None]:
        """rich redraws from a thread of its own, so a step pays nothing for the bar."""
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        def draw() -> Group:
            row = Table.grid(padding=(0, 2))
            bar = ProgressBar(self.progress.steps, self.progress.step, width=30)
            row.add_row(Text(self._place()), bar, Text(self._time_left()))
            return Group(row, Text(self._scores()))

        console = Console(file=sys.stderr)
        with Live(console=console, get_renderable=draw, refresh_per_second=5, redirect_stdout=sys.stdout.isatty()):
            console.show_cursor()  # A hidden one would stay hidden after a kill.
            yield
