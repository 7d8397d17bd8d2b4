"""What a run tells the world: metrics.jsonl, TensorBoard, result.json and the terminal. Only rank 0 writes."""

import contextlib
import random
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from runner.data.loader import Loader
from runner.distributed.context import Distributed
from runner.loggers.console import ConsoleLogger
from runner.loggers.history import History
from runner.progress import Progress
from runner.rundir.directory import RESULT_FORMAT, RunDirectory
from runner.rundir.json_files import json_safe
from runner.task import Figure


class Reporter:
    """`facts` are the entries of result.json that never change."""

    def __init__(
        self,
        directory: RunDirectory,
        distributed: Distributed,
        progress: Progress,
        loader: Loader,
        every: int,
        facts: dict[str, Any],
    ) -> None:
        self.directory, self.distributed, self.progress, self.loader, self.every = (
            directory,
            distributed,
            progress,
            loader,
            every,
        )
        self.history = History(directory)
        self.display = ConsoleLogger(progress)
        self.result: dict[str, Any] = {"format": RESULT_FORMAT, "status": "running", "reason": None} | facts

    def open(self, config: Mapping[str, Any]) -> None:
        """Cut the history back to the state that was restored."""
        self.history.open(self.history.restored, self.progress.step)
        self.history.describe(config)

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        self._mark = time.perf_counter(), self.loader.rows_served, self.loader.waited
        python = random.getstate()
        with self.display.showing() if self.distributed.is_rank_zero else contextlib.nullcontext():
            random.setstate(python)  # Importing rich draws a number, which a resumed run would then draw twice.
            yield

    def due(self) -> bool:
        return self.progress.step % self.every == 0

    def line(self, values: Mapping[str, Any]) -> None:
        if not self.distributed.is_rank_zero:
            return
        before, self._mark = self._mark, (time.perf_counter(), self.loader.rows_served, self.loader.waited)
        seconds, rows, waited = (now - then for now, then in zip(self._mark, before, strict=True))
        step = self.progress.step
        timings = {
            "time/rows_per_second": round(rows / seconds, 1),
            "time/data_wait": round(waited / seconds, 4),
            "time/peak_memory_mb": round(_peak_memory(self.loader.device) / 2**20, 1),
        }
        self.history.log(step, {"epoch": (step - 1) // self.progress.steps_per_epoch, **values, **timings})
        self.display.update(values)

    def figures(self, figures: Mapping[str, Figure]) -> None:
        for name, figure in figures.items():
            self.history.figure(self.progress.step, name, figure)

    def sync(self) -> None:
        self.history.sync()

    def committed(self, step: int, best: Mapping[str, Any]) -> None:
        """result.json tells only of what is committed, so that it is still true after a crash."""
        epoch = step // self.progress.steps_per_epoch
        self.result |= {"step": step, "epoch": epoch, "best_step": best["step"], "metrics": dict(best["metrics"])}
        self.directory.write_result(self.result)

    def conclude(self, status: str, reason: str | None, scores: Mapping[str, float] | None = None) -> dict[str, Any]:
        def write() -> dict[str, Any]:
            if scores:
                self.history.scalars(self.progress.step, scores)
            self.history.sync()
            self.result |= {"status": status, "reason": reason, "metrics": self.result["metrics"] | dict(scores or {})}
            self.directory.write_result(self.result)
            return dict(json_safe(self.result))

        return self.distributed.run_on_rank_zero(write)

    def state_dict(self) -> Any:
        return self.history.state_dict() if self.distributed.is_rank_zero else None

    def load_state_dict(self, state: Any) -> None:
        self.history.load_state_dict(state)


def _peak_memory(device: torch.device) -> int:
    """In bytes: the tensors on a CUDA device, or else all of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
