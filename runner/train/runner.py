"""The training loop."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.data.loader import Loader, StepBatch
from runner.data.worker_watch import WorkerFailed, WorkerStalled, giving_up_when
from runner.distributed.context import Distributed
from runner.errors import RunError
from runner.progress import Progress
from runner.schedule.scheduler import Scheduler, StepEvent
from runner.state.manager import StateManager
from runner.state.rng import fork_rng
from runner.task import Figure
from runner.train.callbacks import Callbacks, logged_number
from runner.train.checkpointer import Checkpointer
from runner.train.meter import Meter, WeightedMetric
from runner.train.pending_validation import PendingValidation
from runner.train.policy import SaveAndPausePolicy
from runner.train.reporter import Reporter
from runner.train.step_metrics import gradient_norms, step_loss
from runner.train.stop_vote import StopVote
from runner.train.validation import Validation

log = logging.getLogger(__name__)


@dataclass
class Runner:
    """The training loop, over the parts that experiment/build.py has made. Callbacks are handed this object.

    Users' callbacks may rely on `dir`, `id`, `config`, `device`, `model`, `optimizers`, `step`, `epoch`, `rank`,
    `loss`, `metrics`, `log`, `log_figures`, `stop` and `pause`. The built-in ones keep to `RunControl`.
    """

    dir: Path
    id: str
    config: Mapping[str, Any]
    model: nn.Module
    optimizers: Mapping[str, Optimizer]
    state: StateManager
    scheduler: Scheduler
    loader: Loader
    train_step: Callable[[StepBatch], list[WeightedMetric]]
    validation: Validation
    checkpointer: Checkpointer
    policy: SaveAndPausePolicy
    progress: Progress
    meter: Meter
    reporter: Reporter
    callbacks: Callbacks
    distributed: Distributed
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of everything that was logged."""
    callback_metrics: dict[str, float] = field(default_factory=dict)
    """What callbacks have logged since the last line of metrics."""
    _step_metrics: list[WeightedMetric] | None = field(default=None, init=False)
    _pending_validation: PendingValidation | None = field(default=None, init=False)
    """This step's validation, while it waits for a monitored metric that a callback logs."""
    _logged_at: dict[str, int] = field(default_factory=dict, init=False)
    """The step at which a callback last logged each name."""

    def __post_init__(self) -> None:
        self._stop_vote = StopVote(self.distributed, self.progress)

    def run(self) -> dict[str, Any]:
        """Train from the state that was restored until the run ends or pauses, and return its result."""
        if pause_reason := self.train():
            return self.reporter.finish("paused", pause_reason, {})
        with giving_up_when(self.policy.reason_to_pause):
            scores, figures = self.validation.test_best(self.step)
        self.metrics |= scores
        self.log_figures(figures)
        self.callback_metrics.clear()
        self._run_attempt_event("end")
        self.reporter.write_end_figures()
        return self.reporter.finish("finished", self.progress.ended, scores | self.callback_metrics)

    def train(self) -> str | None:
        """Train, and commit the last step. Return the reason for a pause, or None at the end of training."""
        already_trained = self.progress.ended is not None
        self._stop_vote.start(may_be_needed=bool(self.callbacks.objects or self.loader.workers))
        self._run_start_event()
        self.reporter.write_start_figures()
        pause_reason = None if already_trained else self._run_loop()
        self.checkpointer.wait()
        return pause_reason

    def _run_loop(self) -> str | None:
        if self.policy.pause_agreed:
            return self.policy.pause_requested
        self.policy.start(self.progress.step)
        batches = self.loader.step_batches(self.progress.step, self.progress.steps)
        with self.reporter.training(), contextlib.closing(batches), giving_up_when(self.policy.reason_to_pause):
            return self._take_steps(self._stop_vote.until_failure(batches, bool(self.loader.workers)))

    def _take_steps(self, batches: Iterable[StepBatch]) -> str | None:
        progress, first_step = self.progress, self.progress.step
        for batch in batches:
            self._run_event("before_step")
            self._step_metrics = self.train_step(batch)
            self.meter.add(progress.step + 1, self._step_metrics)
            scheduled = self.scheduler.values()
            progress.advance()
            if self.reporter.histograms is not None:
                self.reporter.add_histograms(self.model, self.validation.due(progress))
            self._run_event("after_step")

            validate = self.validation.due(progress)
            line = self._train_metrics(scheduled) if validate or self.reporter.due() else {}
            if validate:
                line |= self._validate()
            if progress.at_epoch_end:
                self._run_event("after_epoch")
            if progress.ended and not validate:  # A callback has just ended the run, whose last step is validated.
                line = self._train_metrics(scheduled) | self._validate() | line
            if self._pending_validation is not None:
                self._finish_validation(self._pending_validation)
            if line:
                self.reporter.log_metrics(line | self.callback_metrics)
                self.callback_metrics.clear()
            self.reporter.write_figures()
            self._step_metrics = None  # So `loss` is None before every step, as it is after a resume.

            save, pause_reason = self.policy.decide(progress.step)
            if save and self._stop_vote.is_pending():
                continue  # A rank has asked to stop, which a checkpoint would forget. The next step ends and saves.
            if save or progress.ended:
                self.callbacks.check_parameters()
                self.checkpointer.save()
            self.checkpointer.poll()
            if progress.ended or pause_reason:
                return None if progress.ended else pause_reason
        assert self._stop_vote.failure, "the last step ends the run"
        return self._leave_after_loader_failure(self._stop_vote.failure, save=progress.step > first_step)

    def _leave_after_loader_failure(self, failure: WorkerFailed, save: bool) -> str:
        """Save, and then pause if a loader worker has stalled, or raise if one has failed."""
        if save:
            self.callbacks.check_parameters()
            self.checkpointer.save()
            self.checkpointer.wait()
        if isinstance(failure, WorkerStalled):
            log.warning("%s", failure)
            return next(filter(None, self.distributed.all_gather(self.policy.pause_requested)))
        saved = f" The run is saved at step {self.step}, and the same command continues it." if save else ""
        raise self.distributed.raised_on_all_ranks(RunError(f"{failure}{saved}"))

    def _train_metrics(self, scheduled: Mapping[str, Any]) -> dict[str, Any]:
        line = {f"train/{name}": mean for name, mean in self.meter.compute_and_reset().items()}
        for name, norm in gradient_norms(self._step_metrics or []):
            line.setdefault(f"train/{name}", norm)  # A task's own metric may have this name.
        line |= {f"schedule/{name}": value for name, value in scheduled.items()}
        self.metrics |= line
        return line

    def _validate(self) -> dict[str, float]:
        scores, figures = self.validation.validate(self.progress)
        self.log_figures(figures)
        self.metrics |= scores
        if self.validation.awaited_from_callbacks(scores):
            self._pending_validation = PendingValidation(self.validation, scores)
            with self._pending_validation.scoring():
                self._run_event("after_validation")
        else:
            self._apply_scores(scores)
            self._run_event("after_validation")
            self.callbacks.fire_best_updated(self)
        return scores

    def _finish_validation(self, pending: PendingValidation) -> None:
        """The callbacks have had their turn to log the monitored metric, so the best weights can now be updated."""
        self._pending_validation = None
        logged = {name: self.metrics[name] for name, step in self._logged_at.items() if step == self.step}
        if metrics := pending.update_best(self.progress, logged):
            self._apply_scores(metrics)
        self.callbacks.fire_best_updated(self)

    def _apply_scores(self, scores: dict[str, float]) -> None:
        """Let a validation steer the schedules, `keep_best` and early stopping."""
        if scores:
            self.scheduler.observe(self.validation.nan_metrics | scores)
        if self.checkpointer.record_score(self.progress.step, scores):
            self.policy.save_requested = True
        if self.validation.best.out_of_patience:
            self.progress.ended = self.progress.ended or "early_stop"  # All ranks agree, so no vote is needed.

    def _run_event(self, event: StepEvent) -> None:
        """Apply the event's schedules, call the callbacks, and let the ranks agree on any `stop()`."""
        self.scheduler.apply(event, self.progress.step, self.progress.epoch)
        self.callbacks.fire(event, self)
        if event != "before_step" and self._stop_vote.is_open:
            self._stop_vote.vote_if_due(is_validated=self.validation.due(self.progress))

    def _run_start_event(self) -> None:
        """A resume fires this again. A value that is logged already, such as the model's size, gets no second point."""
        written = {name: value for name, value in self.metrics.items() if name not in self.callback_metrics}
        self._run_attempt_event("start")
        for name in [name for name, value in self.callback_metrics.items() if written.get(name) == value]:
            del self.callback_metrics[name]

    def _run_attempt_event(self, event: Literal["start", "end"]) -> None:
        """A resume fires these events again, so random draws in them must not change the generators' state."""
        with fork_rng(self.loader.device):
            self.callbacks.fire(event, self)

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self.progress.step

    @property
    def epoch(self) -> int:
        """The number of epochs done."""
        return self.progress.epoch

    @property
    def rank(self) -> int:
        return self.distributed.rank

    @property
    def device(self) -> torch.device:
        return self.loader.device

    @property
    def loss(self) -> Tensor | None:
        """The loss of the step just taken, over this rank's rows. It is on the device, so only reading it syncs."""
        return None if self._step_metrics is None else step_loss(self._step_metrics, self.device)

    def log(self, values: Mapping[str, Any]) -> None:
        """Add numbers to the next line of metrics.jsonl, and to TensorBoard."""
        numbers = dict(logged_number(name, value) for name, value in values.items())
        self.callback_metrics |= numbers
        self.metrics |= numbers
        self._logged_at |= dict.fromkeys(numbers, self.step)

    def log_figures(self, figures: Mapping[str, Figure]) -> None:
        """Give each name a point at this step, in TensorBoard and trackers. Only rank 0's figures count."""
        self.reporter.add_figures(figures)

    def stop(self, reason: str = "stopped") -> None:
        """Finish the run after this step. If only some ranks call this, all may take one more."""
        self._stop_vote.request(reason or "stopped")

    def pause(self, reason: str = "paused") -> None:
        """Save and leave after this step. The same command continues from there."""
        self.policy.request_pause(reason or "paused")

    def pause_all_ranks(self, reason: str) -> None:
        self.policy.request_pause(reason, agreed=True)

    @property
    def validation_interval(self) -> int:
        return self.validation.every

    @property
    def best_score(self) -> float | None:
        return self.validation.best.metrics.get(self.validation.best.monitor or "")

    @property
    def monitor_mode(self) -> str:
        return self.validation.best.mode
