"""Holding a replay to the run that it repeats: the same threads, the same lines of metrics, and the same values."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from runner.data.devices import named_tensors
from runner.errors import UsageError, list_first_few
from runner.loggers.logger import Logger
from runner.replay.plan import ReplayPlan
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.json_files import json_safe
from runner.state.stored_tensor import read_if_stored
from runner.train import torch_settings
from runner.train.runner import Runner

log = logging.getLogger(__name__)

_VALIDATION_TOLERANCE = 1e-6
"""`run.eval_batch_size` may have differed between attempts, which changes the last bits of a validation's scores."""


@dataclass
class _Callback:
    """By this class, `run.graph=auto` knows that the callback is not the user's."""

    on_before_step: Callable[[Runner], None]


class HistoryCheck(Logger):
    """It is a logger of the replay on rank 0, and its `callback` runs on every rank."""

    def __init__(self, plan: ReplayPlan, device: torch.device) -> None:
        assert plan.replay
        self.plan, self.replay, self.device = plan, plan.replay, device
        self.callback = _Callback(self._prepare_step)
        self.last_line = max((at for at in self.replay.lines if at <= plan.step), default=None)
        """The step of the last line up to the wanted step, if there is one."""
        self.is_in_doubt = False
        """Whether the replay agrees with the run's lines before the wanted step, but not with what follows it."""
        self._threads = self.replay.attempt_of(self.replay.start + 1).get("threads")
        """Those that the replay was built with. A callback may have set others since, as it did in the run."""
        self._unseen = set(self.replay.lines)
        self._callback_metrics: Mapping[str, float] = {}

    def is_logged(self, step: int) -> bool:
        """A line's training loss is the mean since the line before, so the replay logs wherever the run did.

        That includes a line that has been lost since.
        """
        log_every = self.replay.attempt_of(step).get("log_every")
        return step in self.replay.lines or (log_every is not None and step % log_every == 0)

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._unseen.discard(step)
        for key, logged in self.replay.lines.get(step, {}).items():
            # What callbacks log may depend on the clock.
            is_own = key.startswith(("train/", "val/", "schedule/")) and key not in self._callback_metrics
            if is_own and key in values and not _agree(key, logged, replayed := json_safe(values[key])):
                self.report(step, f"{key} at step {step} is {replayed}, and metrics.jsonl has {logged}")

    def finish(self, weights: dict[str, Any] | None) -> None:
        """`weights` are those at the replay's last step, if they are to be compared."""
        until = self.replay.until
        if self._unseen:
            self.report(min(self._unseen), f"it did not get to the line of step {min(self._unseen)}")
        for key, value in (self.replay.weights or {}).items():
            replayed = dict(named_tensors({key: read_if_stored((weights or {}).get(key))}))
            for name, saved in named_tensors({key: read_if_stored(value)}):
                if name not in replayed or not torch.equal(replayed[name], saved):
                    self.report(until, f"{name} at step {until} is not as in that step's checkpoint")

    def departure(self, step: int, how: str) -> UsageError:
        then = self.replay.attempt_of(step)
        now = {"hardware": torch_settings.hardware_name(self.device), "torch": str(torch.__version__)}
        causes = [
            f"Its {key} was {then[key]}, and is now {now[key]}." for key in now if then.get(key, now[key]) != now[key]
        ]
        if then.get("deterministic") is False:
            causes.append("It was trained with run.deterministic=false.")
        unknown = "Its code may have state that is not saved, which `verify` finds, or read files unknown to runner."
        if self.plan.base is None and self.replay.job.config.init.source:
            unknown += " Or an earlier release took other parts of its source's state."
        if rewritten := Fingerprints.read_or_empty(self.plan.run).rewritten:
            unknown = f"{list_first_few(rewritten)} changed before the run had finished, which may be why. {unknown}"
        return self.plan.refusal(f"the replay departs from the run's history, as {how}", " ".join(causes) or unknown)

    def report(self, step: int, how: str) -> None:
        """A departure that shows only after the wanted step may also have begun after it, so that is not refused."""
        if step <= self.plan.step or self.last_line is None:
            raise self.departure(step, how)
        if not self.is_in_doubt:
            self.is_in_doubt = True
            log.warning(
                "This may not be step %d as %s had it. The replay agrees with the run at step %d, but %s.",
                *(self.plan.step, self.plan.run, self.last_line, how),
            )

    def _prepare_step(self, runner: Runner) -> None:
        self._callback_metrics = runner.callback_metrics
        attempt = self.replay.attempt_of(runner.step + 1)
        if (threads := attempt.get("threads")) and threads != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)


def _agree(key: str, logged: Any, replayed: Any) -> bool:
    if key.startswith("val/") and isinstance(logged, float) and isinstance(replayed, float):
        return math.isclose(logged, replayed, rel_tol=_VALIDATION_TOLERANCE)
    return bool(logged == replayed)
