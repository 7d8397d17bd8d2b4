"""The training loop."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runner.data.loader import Loader, StepBatch
from runner.progress import Progress
from runner.schedule.scheduler import Event, Scheduler
from runner.state.manager import StateManager
from runner.state.rng import fork_rng
from runner.train.callbacks import Callbacks
from runner.train.checkpointer import Checkpointer
from runner.train.meter import Meter, WeightedMetric
from runner.train.policy import SaveAndStopPolicy
from runner.train.reporter import Reporter
from runner.train.validation import Validation


@dataclass
class Runner:
    """Composes a state manager, a scheduler and a loader. Callbacks are handed this object.

    They may rely on `model`, `optimizers`, `step`, `epoch`, `rank`, `metrics`, `log`, `stop` and `pause`.
    """

    model: nn.Module
    optimizers: Mapping[str, Optimizer]
    state: StateManager
    scheduler: Scheduler
    loader: Loader
    train_step: Callable[[StepBatch], list[WeightedMetric]]
    validation: Validation
    checkpointer: Checkpointer
    policy: SaveAndStopPolicy
    progress: Progress
    meter: Meter
    reporter: Reporter
    events: Callbacks
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of everything that was logged."""
    notes: dict[str, float] = field(default_factory=dict)
    """What callbacks have logged since the last line."""

    def run(self) -> dict[str, Any]:
        """Train from the state that was restored until the run ends or pauses, and return its result."""
        trained = self.progress.ended is not None
        self._fire_aside("start")
        pause = None if trained else self._train()
        self.checkpointer.wait()
        if pause:
            return self.reporter.conclude("paused", pause)
        scores, figures = self.validation.test_best()
        self.metrics |= scores
        self.reporter.figures(figures)
        self.notes.clear()
        self._fire_aside("end")
        return self.reporter.conclude("finished", self.progress.ended, scores | self.notes)

    def _train(self) -> str | None:
        """Return the reason for a pause, or None at the end of training."""
        progress = self.progress
        self.policy.begin(progress.step)
        with self.reporter.showing(), contextlib.closing(self.loader.updates(progress.step, progress.steps)) as updates:
            for update in updates:
                self._fire("before_step")
                self.meter.add(progress.step + 1, self.train_step(update))
                scheduled = self.scheduler.values()
                progress.step += 1
                if progress.step == progress.steps:
                    progress.ended = "completed"
                self._fire("after_step")

                validated = self.validation.due(progress)
                logged = validated or self.reporter.due()
                line = self._measure(scheduled, validated) if logged else {}
                if progress.at_epoch_end:
                    self._fire("after_epoch")
                if progress.ended and not validated:  # A callback has just ended the run.
                    line = self._measure(scheduled, validate=True) | line
                if line:
                    self.reporter.line(line | self.notes)
                    self.notes.clear()

                save, pause = self.policy.decide(progress.step)
                if save or progress.ended:
                    self.checkpointer.save()
                self.checkpointer.poll()
                if progress.ended or pause:
                    return None if progress.ended else pause
        raise AssertionError("the last step ends the run")

    def _measure(self, scheduled: Mapping[str, Any], validate: bool) -> dict[str, Any]:
        line: dict[str, Any] = {f"train/{name}": mean for name, mean in self.meter.take().items()}
        line |= {f"schedule/{name}": value for name, value in scheduled.items()}
        self.metrics |= line
        if validate:
            scores, figures = self.validation.validate(self.progress)
            self.reporter.figures(figures)
            line |= scores
            self.metrics |= scores
            if scores:
                self.scheduler.observe(self.validation.undefined | scores)
            if self.validation.best.exhausted:
                self.stop("early_stop")
            self._fire("after_validation")
        return line

    def _fire(self, event: Event) -> None:
        self.scheduler.apply(event, self.progress.step, self.progress.epoch)
        for listener in self.events.listeners[event]:
            listener(self)

    def _fire_aside(self, event: str) -> None:
        """For the events that come again in each attempt, and so must not move the training RNGs."""
        with fork_rng(self.loader.device):
            for listener in self.events.listeners[event]:
                listener(self)

    @property
    def step(self) -> int:
        """Updates done."""
        return self.progress.step

    @property
    def epoch(self) -> int:
        """Epochs done."""
        return self.progress.epoch

    @property
    def rank(self) -> int:
        return self.policy.distributed.rank

    def log(self, values: Mapping[str, Any]) -> None:
        """Add numbers to the next line of metrics.jsonl, and to TensorBoard."""
        numbers = {name: float(value) for name, value in values.items()}
        self.notes |= numbers
        self.metrics |= numbers

    def stop(self, reason: str = "stopped") -> None:
        """Finish the run after this step. Under torchrun, every rank must call this at the same step."""
        self.progress.ended = self.progress.ended or reason

    def pause(self, reason: str = "paused") -> None:
        """Save and leave after this step. The same command continues from there."""
        self.policy.pause_requested = self.policy.pause_requested or reason
