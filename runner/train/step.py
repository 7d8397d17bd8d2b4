"""One training step: for each phase the gradients, clipping and the optimizer, and then the EMA."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runner.data.loader import StepBatch
from runner.errors import UsageError
from runner.state.shards import gathered
from runner.task import Batch
from runner.train.ema import EMA
from runner.train.gradients import GradientAccumulator, PhaseLoss
from runner.train.learning_rates import DeviceLearningRates
from runner.train.meter import WeightedMetric
from runner.train.step_metrics import gradient_norm_metric


class PhaseStep:
    """A phase's part of the step: its loss, and the optimizer that it drives. Most tasks have a single phase."""

    def __init__(
        self, loss: PhaseLoss, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        self.loss, self.optimizer, self.scaler = loss, optimizer, scaler
        self.params: list[nn.Parameter] = [param for group in optimizer.param_groups for param in group["params"]]
        self._group_count = len(optimizer.param_groups)

    def check_groups(self) -> None:
        if len(self.optimizer.param_groups) != self._group_count:
            raise UsageError(
                "callbacks: a parameter group was added or removed during the run, which a resume cannot follow. "
                "Leave the parameters trainable at first, and switch their requires_grad in on_before_step."
            )

    def optimizer_step(self, clip_norm: float | None) -> list[WeightedMetric]:
        """Returns the gradient's norm, if it was computed for clipping."""
        if not self.params:
            return []
        metrics = []
        if clip_norm is not None:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            metrics.append(gradient_norm_metric(self.loss.metric_prefix, _clip_gradients(self.params, clip_norm)))
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        return metrics


def _clip_gradients(params: list[nn.Parameter], max_norm: float) -> Tensor:
    """`clip_grad_norm_`, for sparse gradients too. Returns the norm before clipping."""
    gradients = []
    for param in params:
        if param.grad is not None and param.grad.is_sparse:
            param.grad = param.grad.coalesce()  # A row that was looked up twice has two entries until then.
            gradients.append(param.grad.values())
        elif param.grad is not None:
            gradients.append(param.grad)
    norm = gathered(nn.utils.get_total_norm(gradients))
    nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm.to(params[0].device)


@dataclass(frozen=True)
class TrainStep:
    """One training step. Except with fp16, it reads no value from the device, so a CUDA graph can hold it."""

    phases: Sequence[PhaseStep]
    finish_batch: Callable[[Batch], Batch]
    accumulate_gradients: GradientAccumulator
    clip_norm: float | None = None
    ema: EMA | None = None
    learning_rates: DeviceLearningRates | None = None

    def __call__(self, batch: StepBatch) -> list[WeightedMetric]:
        self.prepare()
        return self.compute(batch)

    def prepare(self) -> None:
        """The host's part of the step, which a graph cannot hold."""
        for phase in self.phases:
            phase.check_groups()
        if self.learning_rates:
            self.learning_rates.send()

    def compute(self, batch: StepBatch) -> list[WeightedMetric]:
        batch = StepBatch([(self.finish_batch(staged), rows) for staged, rows in batch.micro_batches], batch.rows)
        metrics = []
        for phase in self.phases:
            metrics += self.accumulate_gradients(phase.loss, phase.params, batch, phase.scaler)
            with self.learning_rates.applied() if self.learning_rates else contextlib.nullcontext():
                metrics += phase.optimizer_step(self.clip_norm)
        if self.ema:
            self.ema.update()
        return metrics
