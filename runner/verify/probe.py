"""The callback that cuts a run short, as its plan says, and records what each step does."""

import contextlib
import itertools
import random
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from runner.data.devices import named_tensors
from runner.data.loader import Loader, StepBatch
from runner.state.tensor_file import checksum
from runner.train.runner import Runner
from runner.user_code.snapshot import CodeSnapshot
from runner.verify.live_state import snapshot
from runner.verify.plan import TIMED_STEPS, Plan, evaluation_seconds
from runner.verify.trace import Leaves, Trace

_MIN_EVAL_BATCHES = 2


class Probe:
    """It has no state to save and draws no random numbers, so checkpoints and results are those of a run without it."""

    def __init__(self, trace: Trace, code: CodeSnapshot) -> None:
        self.trace, self.plan, self.code = trace, trace.plan, code
        self._step_ends: list[float] = []

    def on_start(self, run: Runner) -> None:
        self.run, trace, validation = run, self.trace, run.validation
        trace.device, trace.budget = str(run.loader.device), run.progress.steps
        trace.first_step = trace.last_step = run.step
        trace.data_epoch = run.loader.steps_per_epoch
        trace.has_val_rows = bool(validation.val_loaders)
        trace.at_start = self._snapshot()
        if not run.step:
            trace.weights[0] = _weights(run)
        # Neither early stopping nor a callback's own pause may end the run before the steps that are to be compared.
        validation.best.patience = run.policy.pause_requested = None
        run.pause = lambda reason="": None  # type: ignore[method-assign]
        seconds = evaluation_seconds(validation.every)
        loaders: dict[str, Any] = {
            split: _FirstBatches(loader, split, self.plan, seconds)
            for split, loader in {**validation.val_loaders, "test": validation.test_loader}.items()
            if loader
        }
        run.validation = replace(validation, test_loader=loaders.pop("test", None), val_loaders=loaders)
        self._record_batches(run)

    def on_after_step(self, run: Runner) -> None:
        self.trace.last_step = run.step
        self.trace.weights[run.step] = _weights(run)
        self.trace.generators[run.step] = _global_generators()
        self._step_ends.append(time.perf_counter())
        if self.plan.last_step is None and len(self._step_ends) == TIMED_STEPS:
            seconds = min(end - start for start, end in itertools.pairwise(self._step_ends))
            progress = run.progress
            self.plan.fit(
                self.trace.first_step, progress.steps, progress.steps_per_epoch, run.validation.every, seconds
            )
        if run.step == self.plan.shortened_from:
            shorten_intervals(run, self.plan.steps_per_epoch, self.plan.eval_every)
        if run.step == self.plan.last_step:
            run.stop()

    def on_after_validation(self, run: Runner) -> None:
        self.trace.validations.append(run.step)

    def on_after_epoch(self, run: Runner) -> None:
        self.trace.epoch_ends.append(run.step)

    def on_end(self, run: Runner) -> None:
        self.trace.ending = {f"the checksum of the best {name}": value for name, value in _weights(run).items()}

    def record_pause(self) -> None:
        self.trace.at_pause = self._snapshot()

    def _snapshot(self) -> Leaves:
        callbacks = [
            item for item in self.run.callbacks.objects if getattr(item, "func", item) not in (self, shorten_intervals)
        ]
        return snapshot(
            self.run, callbacks, [file.module for file in (self.code.files | self.code.late_files).values()]
        )

    def _record_batches(self, run: Runner) -> None:
        train_step = run.train_step

        def recording_step(batch: StepBatch) -> Any:
            if run.step and run.step == self.trace.first_step:  # Only a resumed attempt's flags are compared.
                flags = (item for item in self._snapshot().items() if item[1].kind == "flag")
                self.trace.flags_in_first_step = dict(flags)
            tensors = named_tensors([staged for staged, _ in batch.micro_batches])
            self.trace.batches[run.step + 1] = sorted(checksum(tensor) for _, tensor in tensors)
            return train_step(batch)

        run.train_step = recording_step


def shorten_intervals(run: Runner, steps_per_epoch: int | None, eval_every: int | None) -> None:
    """The loader keeps its own epochs, so the batches stay those of the real run."""
    run.progress.steps_per_epoch = steps_per_epoch or run.progress.steps_per_epoch
    run.validation = replace(run.validation, every=eval_every or run.validation.every)


@dataclass
class _FirstBatches:
    """Stands in for an evaluation's loader. The very first pass finds how many batches fit into `seconds`."""

    loader: Loader
    name: str
    plan: Plan
    seconds: float

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def one_pass(self) -> Generator[Any, None, None]:
        counts = self.plan.eval_batches
        with contextlib.closing(self.loader.one_pass()) as batches:
            if self.name in counts or self.plan.scores_all_batches:
                yield from itertools.islice(batches, counts.get(self.name))
                return
            counts[self.name], deadline = None, None
            for count, batch in enumerate(batches, start=1):
                yield batch
                deadline = deadline or time.perf_counter() + self.seconds
                is_last = count == self.loader.steps_per_epoch
                if count >= _MIN_EVAL_BATCHES and time.perf_counter() > deadline and not is_last:
                    counts[self.name] = count
                    return


def _weights(run: Runner) -> dict[str, str]:
    state = run.model.state_dict()
    return {f"model.{name}": checksum(value) for name, value in state.items() if isinstance(value, torch.Tensor)}


def _global_generators() -> str:
    numpy: Any = np.random.get_state()
    return f"{checksum(torch.get_rng_state())} {hash(random.getstate()[1])} {numpy[1][0]} {numpy[2]}"
