"""Progress on stderr: a bar on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import datetime
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runner.loggers.logger import Logger
from runner.loggers.notebook import BarState, in_notebook, notebook_bar
from runner.progress import Progress

log = logging.getLogger(__name__)

_SHOWN_METRICS = ("train/loss", "val/loss", "val/accuracy", "val/r2")
_SECONDS_BETWEEN_LINES = 10


class ConsoleLogger(Logger):
    def __init__(self, progress: Progress, last_step: int | None = None, monitor: str | None = None) -> None:
        self._shown = [*_SHOWN_METRICS, *filter(None, [monitor])]
        self.progress, self.last_step = progress, last_step or progress.steps
        self._values: dict[str, float] = {}
        self._has_bar = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._began, self._first_step, self._next_line_at = time.monotonic(), self.progress.step, 0.0
        bar: contextlib.AbstractContextManager[None] | None = None
        if in_notebook():
            bar = notebook_bar(self._bar_state)
        elif sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            bar = self._progress_bar()
        self._has_bar = bar is not None
        with bar or contextlib.nullcontext():
            yield

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._values = self._values | {name: values[name] for name in self._shown if name in values}
        now = time.monotonic()
        if now >= self._next_line_at or self.progress.ended:
            self._next_line_at = now + _SECONDS_BETWEEN_LINES
            line = f"{self._position()}  {self._scores()}  {self._time_left()}"
            log.info("%s", line, extra={"file_only": self._has_bar})  # Beside a bar, it goes to run.log alone.

    def log_history(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """The console shows only what is trained now."""

    def _bar_state(self) -> BarState:
        return BarState(self.progress.step / self.last_step, self._position(), self._time_left(), self._scores())

    def _position(self) -> str:
        step, steps, per_epoch = self.progress.step, self.last_step, self.progress.steps_per_epoch
        return f"epoch {max(1, -(-step // per_epoch))}/{-(-steps // per_epoch)}  step {step}/{steps}"

    def _scores(self) -> str:
        return "  ".join(f"{name} {value:.4g}" for name, value in self._values.items())

    def _time_left(self) -> str:
        done, seconds = self.progress.step - self._first_step, time.monotonic() - self._began
        if self.progress.ended:
            return f"{datetime.timedelta(seconds=round(seconds))} taken"
        left = self.last_step - self.progress.step
        return f"{datetime.timedelta(seconds=round(seconds * left / done))} left" if done else ""

    @contextlib.contextmanager
    def _progress_bar(self) -> Iterator[None]:
        """rich redraws from a thread of its own, so a step pays nothing for the bar."""
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        def draw() -> Group:
            row = Table.grid(padding=(0, 2))
            bar = ProgressBar(self.last_step, self.progress.step, width=30)
            row.add_row(Text(self._position()), bar, Text(self._time_left()))
            return Group(row, Text(self._scores()))

        # While the bar is up, the user's prints pass through this console, and must stay as they are.
        console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
        with Live(console=console, get_renderable=draw, refresh_per_second=5, redirect_stdout=sys.stdout.isatty()):
            console.show_cursor()  # A hidden one would stay hidden after a kill.
            yield
