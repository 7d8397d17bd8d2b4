"""How a long run is cut down to a few seconds, and where it is paused."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

TIMED_STEPS = 3
"""The unbroken run makes its plan after this many steps. No shortened interval ends that early."""
MAX_PAUSES = 4

_MIN_STEPS, _MAX_STEPS = 12, 240
_TRAINING_SECONDS = 3.0
_INTERVALS = 3
"""The epochs and validations to see: one that a pause follows, and later ones in which its effect can show."""


@dataclass
class Plan:
    """The unbroken run fills this in, and all later runs follow it. The budget stays, and so do the schedules."""

    last_step: int | None = None
    shortened_from: int | None = None
    """The step from which the next two hold."""
    steps_per_epoch: int | None = None
    eval_every: int | None = None
    """These two are None where the config's own interval is kept."""
    eval_batches: dict[str, int | None] = field(default_factory=dict)
    """How many batches of each split are scored. None stands for all."""
    scores_all_batches: bool = False

    def fit(self, first_step: int, budget: int, steps_per_epoch: int, eval_every: int, step_seconds: float) -> None:
        affordable = int(_TRAINING_SECONDS / max(step_seconds, 1e-9)) // 6 * 6  # It divides into 2 or 3 intervals.
        steps, remaining = min(max(affordable, _MIN_STEPS), _MAX_STEPS), budget - first_step
        self.last_step, self.shortened_from = first_step + min(steps, remaining), first_step + TIMED_STEPS
        self.eval_every = _shortened(eval_every, steps, remaining)
        if first_step == 0:  # Later on, shorter epochs would make the epoch's number jump.
            self.steps_per_epoch = _shortened(steps_per_epoch, steps, remaining)
        epoch = self.steps_per_epoch or steps_per_epoch
        if steps < remaining and _INTERVALS * epoch <= steps:
            self.last_step -= self.last_step % epoch  # A callback's on_end may report what the last epoch's end gave.
        if self.eval_every and self.eval_every > epoch and eval_every % steps_per_epoch == 0:
            self.eval_every -= self.eval_every % epoch  # A callback may log the monitored metric at each epoch's end.

    def describe_cuts(self, has_val_rows: bool) -> list[str]:
        lines = []
        if self.steps_per_epoch:
            lines.append(f"For callbacks and schedules, an epoch was cut to {self.steps_per_epoch} steps.")
        if self.eval_every and has_val_rows:
            lines.append(f"Validation was brought forward to every {self.eval_every} steps.")
        for split, count in self.eval_batches.items():
            if count:
                lines.append(f"Only the first {count} batches of the {split} split were scored.")
        return lines


def _shortened(interval: int, steps: int, remaining: int) -> int | None:
    """An interval that fits into `steps` a few times, but no more often than `interval` does into the real run."""
    count = min(_INTERVALS, math.ceil(remaining / interval))
    return steps // count if steps < remaining and count > 1 and count * interval > steps else None


def evaluation_seconds(eval_every: int) -> float:
    """The time for one validation, so that all of them together take half as long as the training may."""
    return _TRAINING_SECONDS / 2 / max(_INTERVALS, _MAX_STEPS / eval_every)


def choose_pauses(first_step: int, last_step: int, validations: Sequence[int], epoch_ends: Sequence[int]) -> list[int]:
    """Up to `MAX_PAUSES` steps, which expose different state.

    An early one loses what is gathered until a validation or an epoch's end. One right after a validation loses what
    that has just set. A late one loses whatever has changed by then, and leaves a third of the steps for it to show.
    One before the last step loses what that third has changed, such as a layer that the second epoch has unfrozen.
    """
    steps = range(first_step + 1, last_step)
    if not steps:
        return []
    latest = first_step + max(1, (last_step - first_step) * 2 // 3)
    validated = [step for step in validations if step in steps]
    early = max(steps[0], min(first_step + TIMED_STEPS, validations[0] - 1, latest))
    at_edge = [step for step in validated if step in epoch_ends and step <= latest] or validated
    # A counter that wraps around is at its start again after each period, so no period may divide all the pauses.
    between = (step for step in range(latest, early, -1) if step not in validations and math.gcd(step, early) == 1)
    return sorted({early, *at_edge[:1], next(between, latest), steps[-1]})
