"""Handing a run's metrics and figures to its loggers, and its ending to result.json."""

import contextlib
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from runner.data.loader import Loader
from runner.distributed.context import Distributed
from runner.loggers.figures import encode_figure
from runner.loggers.histograms import model_histograms
from runner.loggers.logger import LoggerGroup
from runner.progress import Progress
from runner.rundir.result import ResultFile
from runner.state.rng import fork_rng
from runner.task import EncodedFigure, Figure


@dataclass
class Reporter:
    """Every rank has one, but only rank 0's has any loggers."""

    loggers: LoggerGroup
    result: ResultFile
    is_logged: Callable[[int], bool]
    """Whether a step has a line of metrics, even without a validation."""
    progress: Progress
    loader: Loader
    distributed: Distributed
    histograms: Mapping[str, Any] | None = None
    """The options of `logger=histograms`."""
    _figures: dict[str, EncodedFigure] = field(default_factory=dict, init=False)

    def open(self, step: int, history: Sequence[Mapping[str, Any]], cleanup: contextlib.ExitStack) -> None:
        """Truncate the logs to the run's own last step, and add the lines that it takes from another run."""
        self.loggers.open(step, cleanup)
        for logger in self.loggers:
            logger.log_history(history)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._last_counters = self._counters()
        with contextlib.ExitStack() as stack:
            with fork_rng():  # Importing rich draws a random number, which a resumed run would then draw twice.
                for logger in self.loggers:
                    stack.enter_context(logger.training())
            yield

    def due(self) -> bool:
        return self.is_logged(self.progress.step)

    def log_metrics(self, values: Mapping[str, Any]) -> None:
        """Log one line, with the throughput since the line before."""
        before, self._last_counters = self._last_counters, self._counters()
        seconds, rows, waited = (now - then for now, then in zip(self._last_counters, before, strict=True))
        line = {
            "epoch": (self.progress.step - 1) // self.progress.steps_per_epoch,
            **values,
            "time/rows_per_second": round(rows / seconds, 1),
            "time/data_wait": round(waited / seconds, 4),
            "time/peak_memory_mb": round(_peak_memory(self.loader.device) / 2**20, 1),
        }
        for logger in self.loggers:
            logger.log_metrics(self.progress.step, line)

    def add_figures(self, figures: Mapping[str, Figure]) -> None:
        """Keep them for the end of the step, where the last one of each name is written."""
        if self.loggers and figures:
            with fork_rng():  # Drawing a plot may import a library that draws random numbers.
                self._figures |= {name: encode_figure(name, figure) for name, figure in figures.items()}

    def add_histograms(self, model: nn.Module, is_validated: bool) -> None:
        """Every rank calls this after the update, while the gradients are still there."""
        every = (self.histograms or {}).get("every")
        is_due = (self.progress.step % every == 0 or self.progress.ended) if every else is_validated
        if is_due:
            for name, histogram in model_histograms(model):
                if self.loggers:
                    self._figures[name] = encode_figure(name, histogram)

    def write_figures(self) -> None:
        self.loggers.figure_names = list(self._figures)
        for name in self.loggers.figure_names:
            figure = self._figures.pop(name)
            for logger in self.loggers:
                logger.log_figure(self.progress.step, name, figure)

    def write_start_figures(self) -> None:
        """Only those of the run's first start count, so that a resumed run has the points of an unbroken one."""
        if not self.loggers.started:
            self.write_figures()
        self._figures.clear()
        self.loggers.started = True

    def write_end_figures(self) -> None:
        """The last step is committed, so a figure that has a point there already needs another name."""
        taken = set(self.loggers.figure_names)
        self._figures = {f"{name}/end" if name in taken else name: figure for name, figure in self._figures.items()}
        self.write_figures()

    def finish(self, status: str, reason: str | None, scores: Mapping[str, float]) -> dict[str, Any]:
        """Write result.json on rank 0, and return its content on every rank."""

        def write() -> dict[str, Any]:
            for logger in self.loggers if scores else ():
                logger.log_final_scores(self.progress.step, scores)
            self.loggers.sync()
            return self.result.write_ending(status, reason, scores)

        return self.distributed.run_on_rank_zero(write)

    def _counters(self) -> tuple[float, int, float]:
        return time.perf_counter(), self.loader.rows_served, self.loader.waited


def _peak_memory(device: torch.device) -> int:
    """In bytes: the tensors on a CUDA device, or else all of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
