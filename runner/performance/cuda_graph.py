"""The whole training step as a CUDA graph, which the device replays without Python in between."""

import contextlib
import logging
import operator
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.loader import StepBatch
from runner.performance.graph_capture import GraphCapturer
from runner.schedule.scheduler import Scheduler
from runner.train.meter import MAX_PENDING_STEPS, WeightedMetric
from runner.train.step import TrainStep
from runner.train.undo import StepUndo

log = logging.getLogger(__name__)

WARM_UP_STEPS = 3
"""The eager steps before a capture. They are real steps, so there is nothing to undo."""

STEPS_BEFORE_RECAPTURE = 50
"""Under `auto`, how long a value that has changed must last. A capture for a few steps costs more than it saves."""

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
        taken_over = train_step.learning_rates and phase.optimizer in train_step.learning_rates.optimizers
        if not taken_over and not all(isinstance(group.get("lr"), Tensor) for group in phase.optimizer.param_groups):
            return f"{type(phase.optimizer).__name__} reads its learning rate on the host, as runner has not fused it"
    return None


@dataclass
class _Graph:
    static_inputs: list[Tensor]
    replay: Callable[[], None]
    metrics: list[tuple[str, Any, Any]]
    """Each metric's name, mean and weight. The last two are constants, or `_Column`s of the metric buffer."""
    gradients: list[tuple[nn.Parameter, Tensor | None]]
    """Where a replay writes them. An eager step or another graph leaves other tensors on the parameters."""


class _Column(int):
    pass


class CudaGraphStep:
    """Replays a graph for each shape of batch that keeps coming, and runs the other batches eagerly.

    A graph freezes every number that reaches a kernel from the host, such as a scheduled dropout. When one of those
    changes, the graphs are dropped. So a step is never captured while such a value changes at every step.
    """

    def __init__(
        self, eager: TrainStep, scheduler: Scheduler, step_undo: StepUndo, is_observed: bool, automatic: bool = False
    ) -> None:
        self.eager, self.scheduler, self.step_undo = eager, scheduler, step_undo
        self.is_observed = is_observed
        """Whether callbacks or histograms look at the gradients and optimizers between steps."""
        self.automatic = automatic
        """Nobody has asked for a graph, so it must not use scarce memory, and doing without one is no news."""
        device = step_undo.device
        self.capturer = GraphCapturer(device)
        self._params = [param for phase in eager.phases for param in phase.params]
        self.graphs: dict[Hashable, _Graph] = {}
        self.failed = False
        self._shape_counts: Counter[Hashable] = Counter()
        self._steps_before_capture = WARM_UP_STEPS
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
        if not self.failed and self.eager.learning_rates and self.eager.learning_rates.set_by_hook:
            self._fall_back("an optimizer's step hook sets a learning rate")
        if self.failed:
            return self.eager(batch)
        self._drop_stale_graphs()
        keys = (key for staged, _ in batch.micro_batches for key in staged)  # Their order may differ by batch.
        shape = tuple((key, column.shape, column.dtype) for key, column in zip(keys, inputs, strict=True))
        if shape not in self.graphs:
            steps_left = self._steps_before_capture - self._shape_counts[shape]
            is_due = steps_left < WARM_UP_STEPS  # Not a shape's first step, which shows how much memory it takes.
            if len(self.graphs) == MAX_GRAPHS or (is_due and self.automatic and not self._suits_a_graph(inputs)):
                return self.eager(batch)
            self._shape_counts[shape] += 1
            if steps_left > 0:
                return self.capturer.warm_up(lambda: self.eager(batch)) if is_due else self.eager(batch)
            undo = self.step_undo.snapshot(batch)  # A capture runs no kernel, but it does run Python.
            try:
                self.graphs[shape] = self._capture(batch)
            except RuntimeError as error:
                self._fall_back(str(error).partition("\n")[0])
            if self.failed:
                undo()
                return self.eager(batch)
        self.eager.prepare()
        return self._replay(self.graphs[shape], inputs)

    def _suits_a_graph(self, inputs: list[Tensor]) -> bool:
        """A tensor subclass, or a mode of torch, has Python for each operation."""
        return not torch.overrides.has_torch_function(inputs) and self.capturer.has_room()

    def _drop_stale_graphs(self) -> None:
        values = self._read_host_values()
        changed, self._host_values = _differ(self._host_values or values, values), values
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if changed:
            self._drop_graphs()
            self._steps_before_capture = STEPS_BEFORE_RECAPTURE if self.automatic else WARM_UP_STEPS
        if self._changes_in_a_row > WARM_UP_STEPS and not self._logged_changes:
            self._logged_changes = True
            self._say(logging.INFO, "steps run eagerly while a scheduled value other than the lr changes at each one.")

    def _read_host_values(self) -> list[Any]:
        values: list[Any] = [schedule.value for _, schedule in self.scheduler if not schedule.sets_lr]
        # A scheduler or a callback may set an optimizer's other options.
        rates = self.eager.learning_rates
        for phase in self.eager.phases:
            sent = "lr" if rates and phase.optimizer in rates.optimizers else None
            for group in phase.optimizer.param_groups:
                values += [option for key, option in group.items() if key != sent]
        if self.is_observed:
            values += [param.requires_grad for param in self._params]
        return values

    def _capture(self, batch: StepBatch) -> _Graph:
        clones = [({key: value.clone() for key, value in staged.items()}, rows) for staged, rows in batch.micro_batches]
        static_batch = StepBatch(clones, batch.rows)
        metrics: list[tuple[str, Any, Any]] = []

        def step() -> None:
            tensors: list[Tensor] = []

            def to_column(value: Tensor | float) -> float:
                if not isinstance(value, Tensor):
                    return float(value)
                if value.dtype == torch.float64:
                    raise RuntimeError("a metric is a float64, and a graph records float32")
                tensors.append(value.float())
                return _Column(len(tensors) - 1)

            computed = self.eager.compute(static_batch)
            metrics[:] = [(name, to_column(mean), to_column(weight)) for name, mean, weight in computed]
            # Rolling a mask avoids indexing by a value on the device, for which deterministic mode sorts.
            rows = self._metric_buffer[:, : len(tensors)]
            values = tensors[0] if len(tensors) == 1 else torch.stack(tensors)  # Stacking takes a kernel.
            torch.where(self._row_mask, values, rows, out=rows)
            self._row_mask.copy_(self._row_mask.roll(1, 0))

        fallback = self.eager.accumulate_gradients.determinism_fallback
        with fallback.without_retry() if fallback else contextlib.nullcontext():
            replay = self.capturer.capture(step)
        gradients = [(param, param.grad) for param in self._params if self.is_observed]  # Nothing else reads them.
        return _Graph(_columns(static_batch), replay, metrics, gradients)

    def _replay(self, graph: _Graph, inputs: list[Tensor]) -> list[WeightedMetric]:
        for static, given in zip(graph.static_inputs, inputs, strict=True):
            static.copy_(given)
        graph.replay()
        for param, gradient in graph.gradients:
            param.grad = gradient
        row, self._row = self._metric_buffer[self._row], (self._row + 1) % MAX_PENDING_STEPS
        return [
            WeightedMetric(name, *(row[int(value)] if isinstance(value, _Column) else value for value in values))
            for name, *values in graph.metrics
        ]

    def _drop_graphs(self) -> None:
        """They must all go together: in torch 2.13, each frees the cuBLAS workspace that the others use."""
        self.graphs.clear()
        self._shape_counts.clear()
        self.capturer.release_pool()

    def _fall_back(self, reason: str) -> None:
        self._say(logging.WARNING, f"training eagerly, because the step cannot be captured: {reason}")
        self.failed = True
        self._drop_graphs()

    def _say(self, level: int, message: str) -> None:
        log.log(logging.DEBUG if self.automatic else level, "run.graph: %s", message)


def _differ(before: list[Any], now: list[Any]) -> bool:
    """A graph sees a tensor that changes in place, so only another tensor counts. At most steps, no object is new."""
    if len(before) == len(now) and all(map(operator.is_, before, now)):
        return False
    old, new = ([id(value) if isinstance(value, (Tensor, list)) else value for value in each] for each in (before, now))
    return old != new


def _columns(batch: StepBatch) -> list[Any]:
    return [column for staged, _ in batch.micro_batches for column in staged.values()]
