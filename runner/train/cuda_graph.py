"""The whole training step as a CUDA graph, which the device replays without Python in between."""

import contextlib
import gc
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from runner.data.loader import StepBatch
from runner.schedule.scheduler import Scheduler
from runner.train.meter import MAX_PENDING_STEPS, WeightedMetric
from runner.train.step import TrainStep

log = logging.getLogger(__name__)
T = TypeVar("T")

WARM_UP_STEPS = 3
"""The eager steps before a capture. They are real steps, so there is nothing to undo."""

MAX_GRAPHS = 4
_MAX_METRIC_TENSORS = 256


def unsupported_reason(train_step: TrainStep, device: torch.device) -> str | None:
    """Why this step cannot be captured, or None if it can."""
    if train_step.accumulate_gradients.world_size > 1:
        return "there are several ranks"
    if any(phase.scaler for phase in train_step.phases):
        return "fp16 needs a loss scaler (bf16 does not)"
    if device.type != "cuda":
        return "the device is not a CUDA one"
    for phase in train_step.phases:
        if not all(isinstance(group.get("lr"), Tensor) for group in phase.optimizer.param_groups):
            return f"{type(phase.optimizer).__name__} reads its learning rate on the host, as runner has not fused it"
    return None


class GraphCapturer:
    """The calls into CUDA. Warm-up and capture share one side stream, and all graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool: Any = None

    def warm_up(self, function: Callable[[], T]) -> T:
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            output = function()
        current.wait_stream(self.stream)
        return output

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the function's kernels without running them, and return what replays them."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        generator = torch.cuda.default_generators[self.stream.device_index]
        rng_state = generator.clone_state()
        # "thread_local" lets the threads that pin batches and write checkpoints go on meanwhile.
        capturing = torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local")
        try:
            with capturing, _guarding_capture():
                function()
        except RuntimeError:
            # A capture that CUDA broke off leaves its stream current, and the generator unfit for eager steps.
            torch.cuda.set_stream(current)
            generator.graphsafe_set_state(rng_state)
            raise
        generator.set_state(rng_state.get_state())
        self.pool = graph.pool()  # Nothing in the pool outlives a step, so the next graph can use it too.
        return graph.replay

    def release_pool(self) -> None:
        self.pool = None


@contextlib.contextmanager
def _guarding_capture() -> Iterator[None]:
    """Prevent what makes CUDA break off a capture: a sync with the host, and the collector freeing an old graph."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")  # torch then raises before the sync reaches CUDA.
        yield


@dataclass
class _Graph:
    static_inputs: list[Tensor]
    replay: Callable[[], None]
    metrics: list[tuple[str, Any, Any]]
    """Each metric's name, mean and weight. The last two are constants, or `_Column`s of the metric buffer."""


class _Column(int):
    pass


class CudaGraphStep:
    """Replays a graph for each shape of batch that keeps coming, and runs the other batches eagerly.

    A graph freezes every number that reaches a kernel from the host, such as a scheduled dropout. When one of those
    changes, the graphs are dropped. So a step is never captured while such a value changes at every step.
    """

    def __init__(self, eager: TrainStep, scheduler: Scheduler, device: torch.device, has_callbacks: bool) -> None:
        self.eager, self.scheduler, self.has_callbacks = eager, scheduler, has_callbacks
        self.capturer = GraphCapturer(device)
        self.graphs: dict[Hashable, _Graph] = {}
        self.failed = False
        self._shape_counts: Counter[Hashable] = Counter()
        self._host_values: list[Any] | None = None
        self._changes_in_a_row = 0
        self._logged_changes = False
        # A replay overwrites its outputs. So it copies its metrics to the next row of a ring buffer, for the meter.
        self._metric_buffer = torch.zeros(MAX_PENDING_STEPS, _MAX_METRIC_TENSORS, device=device)
        self._row_mask = (torch.arange(MAX_PENDING_STEPS, device=device) == 0)[:, None]
        self._row = 0

    def __call__(self, batch: StepBatch) -> list[WeightedMetric]:
        inputs = _columns(batch)
        if not self.failed and not all(isinstance(column, Tensor) for column in inputs):
            self._fall_back("a batch holds something other than tensors")
        if self.failed:
            return self.eager(batch)
        self._drop_stale_graphs()
        shape = tuple((column.shape, column.dtype) for column in inputs)
        if shape not in self.graphs:
            self._shape_counts[shape] += 1
            if len(self.graphs) == MAX_GRAPHS:
                return self.eager(batch)
            if self._shape_counts[shape] <= WARM_UP_STEPS:
                return self.capturer.warm_up(lambda: self.eager(batch))
            try:
                self.graphs[shape] = self._capture(batch)
            except RuntimeError as error:
                self._fall_back(str(error).partition("\n")[0])
                return self.eager(batch)
        return self._replay(self.graphs[shape], inputs)

    def _drop_stale_graphs(self) -> None:
        values: list[Any] = [schedule.value for _, schedule in self.scheduler if not schedule.sets_lr]
        if self.has_callbacks:  # They may set an optimizer's options. A graph sees a tensor that changes in place.
            groups = (group for phase in self.eager.phases for group in phase.optimizer.param_groups)
            options = (option for group in groups for option in group.values())
            values += [id(option) if isinstance(option, Tensor | list) else option for option in options]
        changed, self._host_values = values != self._host_values, values
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if changed:
            self._drop_graphs()
        if self._changes_in_a_row > WARM_UP_STEPS and not self._logged_changes:
            self._logged_changes = True
            log.info("run.graph: steps run eagerly while a scheduled value other than the lr changes at each one.")

    def _capture(self, batch: StepBatch) -> _Graph:
        clones = [({key: value.clone() for key, value in staged.items()}, rows) for staged, rows in batch.micro_batches]
        static_batch = StepBatch(clones, batch.rows)
        metrics: list[tuple[str, Any, Any]] = []

        def step() -> None:
            tensors: list[Tensor] = []

            def to_column(value: Tensor | float) -> float:
                if not isinstance(value, Tensor):
                    return float(value)
                tensors.append(value.float())
                return _Column(len(tensors) - 1)

            metrics[:] = [(name, to_column(mean), to_column(weight)) for name, mean, weight in self.eager(static_batch)]
            # Rolling a mask avoids indexing by a value on the device, for which deterministic mode sorts.
            rows = self._metric_buffer[:, : len(tensors)]
            torch.where(self._row_mask, torch.stack(tensors), rows, out=rows)
            self._row_mask.copy_(self._row_mask.roll(1, 0))

        return _Graph(_columns(static_batch), self.capturer.capture(step), metrics)

    def _replay(self, graph: _Graph, inputs: list[Tensor]) -> list[WeightedMetric]:
        for static, given in zip(graph.static_inputs, inputs, strict=True):
            static.copy_(given)
        graph.replay()
        row, self._row = self._metric_buffer[self._row], (self._row + 1) % MAX_PENDING_STEPS
        return [
            WeightedMetric(name, *(row[int(value)] if isinstance(value, _Column) else value for value in values))
            for name, *values in graph.metrics
        ]

    def _drop_graphs(self) -> None:
        self.graphs.clear()
        self._shape_counts.clear()
        self.capturer.release_pool()

    def _fall_back(self, reason: str) -> None:
        log.warning("run.graph: training eagerly, because the step cannot be captured: %s", reason)
        self.failed = True
        self._drop_graphs()


def _columns(batch: StepBatch) -> list[Any]:
    return [column for staged, _ in batch.micro_batches for column in staged.values()]
