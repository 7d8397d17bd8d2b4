"""The whole step as a CUDA graph, which the device replays without Python in between."""

import contextlib
import gc
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from runner.data.loader import StepBatch
from runner.train.meter import CAPACITY, WeightedMetric
from runner.train.step import TrainStep

log = logging.getLogger(__name__)
T = TypeVar("T")

WARM_UP = 3
"""Eager steps before a capture. They are real steps, so there is nothing to undo."""

MAX_GRAPHS = 4
_MAX_READINGS = 256


class Recorder(Protocol):
    def warm(self, work: Callable[[], T]) -> T:
        """Do the work now, in the setting in which it will be recorded."""

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record the work without doing it, and return what does it."""

    def forget(self) -> None:
        """Let go of all recordings."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool: Any = None

    def warm(self, work: Callable[[], T]) -> T:
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            outcome = work()
        current.wait_stream(self.stream)
        return outcome

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        generator = torch.cuda.default_generators[self.stream.device_index]
        before = generator.clone_state()
        # "thread_local" lets the threads that pin batches and write checkpoints go on meanwhile.
        capturing = torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local")
        try:
            with capturing, _undisturbed():
                work()
        except RuntimeError:
            # A capture that CUDA broke off leaves its stream current, and the generator unfit for eager steps.
            torch.cuda.set_stream(current)
            generator.graphsafe_set_state(before)
            raise
        generator.set_state(before.get_state())
        self.pool = graph.pool()  # Nothing in the pool outlives a step, so all graphs can share it.
        return graph.replay

    def forget(self) -> None:
        self.pool = None


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Head off what makes CUDA break off a capture: a wait for the device, and freeing an old graph."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")  # torch then raises before CUDA is asked.
        yield


def unsupported_reason(train_step: TrainStep, device: torch.device) -> str | None:
    """Why this stepper cannot be captured, if it cannot."""
    if train_step.ranks > 1:
        return "there are several ranks"
    if any(phase.scaler for phase in train_step.phases):
        return "fp16 needs a loss scaler (bf16 does not)"
    if device.type != "cuda":
        return "the device is not a CUDA one"
    for phase in train_step.phases:
        if not all(isinstance(group.get("lr"), Tensor) for group in phase.optimizer.param_groups):
            return f"{type(phase.optimizer).__name__} reads its rate on the host, as runner has not fused it"
    return None


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    readings: list[tuple[str, Any, Any]]
    """Each reading's name, mean and weight: a number, or a `_Column` of the ledger."""


class _Column(int):
    pass


class CudaGraphStep:
    """Replays a graph for each shape of update that keeps coming, and runs the other updates eagerly.

    A graph freezes every number that reaches a kernel from the host. `frozen()` returns those that may change, such
    as a scheduled dropout. When they do, the graphs are dropped; values that change at every step are never captured.
    """

    def __init__(self, eager: TrainStep, recorder: Recorder, frozen: Callable[[], Any], device: torch.device) -> None:
        self.eager, self.recorder, self.frozen = eager, recorder, frozen
        self.graphs: dict[Hashable, _Graph] = {}
        self.failed = False
        self._seen: Counter[Hashable] = Counter()
        self._values: Any = None
        self._changes_in_a_row = 0
        self._told = False
        # Each replay writes its readings to the ledger's next row, where they stay until the meter fetches them.
        self._ledger = torch.zeros(CAPACITY, _MAX_READINGS, device=device)
        self._cursor = (torch.arange(CAPACITY, device=device) == 0)[:, None]
        self._row = 0

    def __call__(self, update: StepBatch) -> list[WeightedMetric]:
        inputs = [column for staged, _ in update.micro_batches for column in staged.values()]
        if not self.failed and not all(isinstance(column, Tensor) for column in inputs):
            self._give_up("a batch holds something other than tensors")
        if self.failed:
            return self.eager(update)
        self._follow(self.frozen())
        shape = tuple((column.shape, column.dtype) for column in inputs)
        if shape not in self.graphs:
            self._seen[shape] += 1
            if len(self.graphs) == MAX_GRAPHS:
                return self.eager(update)
            if self._seen[shape] <= WARM_UP:
                return self.recorder.warm(lambda: self.eager(update))
            try:
                self.graphs[shape] = self._capture(update)
            except RuntimeError as error:
                self._give_up(str(error).partition("\n")[0])
                return self.eager(update)
        return self._replay(self.graphs[shape], inputs)

    def _follow(self, values: Any) -> None:
        changed, self._values = values != self._values, values
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if changed:
            self._drop_graphs()
        if self._changes_in_a_row > WARM_UP and not self._told:
            self._told = True
            log.info("run.graph: steps run eagerly while a scheduled value other than the rate changes at each one.")

    def _capture(self, update: StepBatch) -> _Graph:
        micro_batches = [
            ({key: column.clone() for key, column in staged.items()}, rows) for staged, rows in update.micro_batches
        ]
        readings: list[tuple[str, Any, Any]] = []

        def work() -> None:
            tensors: list[Tensor] = []

            def column(value: Tensor | float) -> float:
                if not isinstance(value, Tensor):
                    return float(value)
                tensors.append(value.float())
                return _Column(len(tensors) - 1)

            readings[:] = [(name, column(mean), column(weight)) for name, mean, weight in self.eager(static)]
            # Shifting a mask avoids indexing by a device value, for which deterministic mode sorts.
            rows = self._ledger[:, : len(tensors)]
            torch.where(self._cursor, torch.stack(tensors), rows, out=rows)
            self._cursor.copy_(self._cursor.roll(1, 0))

        static = StepBatch(micro_batches, update.rows)
        return _Graph(
            [column for staged, _ in micro_batches for column in staged.values()], self.recorder.record(work), readings
        )

    def _replay(self, graph: _Graph, inputs: list[Tensor]) -> list[WeightedMetric]:
        for static, given in zip(graph.inputs, inputs, strict=True):
            static.copy_(given)
        graph.replay()
        row, self._row = self._ledger[self._row], (self._row + 1) % CAPACITY
        return [
            WeightedMetric(name, *(row[int(each)] if isinstance(each, _Column) else each for each in pair))
            for name, *pair in graph.readings
        ]

    def _drop_graphs(self) -> None:
        self.graphs.clear()
        self._seen.clear()
        self.recorder.forget()

    def _give_up(self, reason: str) -> None:
        log.warning("run.graph: training eagerly, because the step cannot be captured: %s", reason)
        self.failed = True
        self._drop_graphs()
