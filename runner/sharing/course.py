"""A run's course, which is its budget and its scheduled values, and how far two courses agree. It imports no torch."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.rundir.identity import canonical
from runner.schedule.binding import bind_curve
from runner.schedule.curves import CURVES

OPT_IN = "shares_steps"
"""The attribute by which a callback or a curve of the user's says that sharing cannot change what it does."""
_FIRST_VALUES = 16


@dataclass(frozen=True)
class Track:
    """One schedule, with every default filled in."""

    sets: str
    """Its target and its event. Runs in which these differ share nothing."""
    type: str
    unit: str
    arguments: dict[str, Any]
    is_pure: bool
    """Whether its values follow from n alone. Any other schedule agrees only with its exact copy."""
    is_applied_early: bool
    """Whether the value for a step is set in the step before, so that the state after that one already has it."""

    def values(self, count: int) -> np.ndarray:
        """The first values. They are computed only as far as they are asked for, and only once."""
        known = self._known[0]
        if len(known) < count:
            more = np.fromiter(map(self._curve, range(len(known), count)), float, count - len(known))
            known = self._known[0] = np.concatenate([known, more])
        return known[:count]

    @functools.cached_property
    def _curve(self) -> Callable[[int], Any]:
        return bind_curve(self.type, self.arguments, "scheduler")

    @functools.cached_property
    def _known(self) -> list[np.ndarray]:
        return [np.empty(0)]

    @functools.cached_property
    def _signature(self) -> str:
        return canonical([self.type, self.unit, self.arguments])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}


@dataclass(frozen=True)
class Course:
    """What may differ between runs that have their first steps in common."""

    steps: int
    steps_per_epoch: int
    eval_every: int
    tracks: dict[str, Track]
    has_callbacks: bool
    refusal: str | None = None
    """Why the run neither gives nor takes steps, as a clause that follows "because"."""

    @property
    def min_saving(self) -> int:
        """Fewer steps are not worth a checkpoint and the wait for it."""
        return max(2, round(self.steps / 100))

    def common_steps(self, donor: "Course", limit: int) -> int:
        """Up to `limit`, the last step at which the donor's state is also this run's."""
        if self._targets != donor._targets or self.steps_per_epoch != donor.steps_per_epoch:
            return 0
        # A last step is always validated and drawn, and hides a callback's wish to stop. So a run takes its own, and
        # takes another's only if that makes no difference.
        last_differs = self.has_callbacks or donor.steps % self.eval_every != 0
        common = min(limit, self.steps - 1, donor.steps - last_differs)
        for name, track in self.tracks.items():
            common = self._agreement(track, donor.tracks[name], common)
        return common

    def unshared_reason(self, other: "Course") -> str | None:
        """Why two courses that have no steps in common might have had some, as a clause that follows "because"."""
        if self.steps_per_epoch != other.steps_per_epoch:
            return "a stream without a length has its budget for an epoch, unless you set train.eval_every"
        if self._targets != other._targets:
            return "their schedules differ in name, target or event"
        for name, own in self.tracks.items():
            if own._signature != other.tracks[name]._signature and not (own.is_pure and other.tracks[name].is_pure):
                unless = f", unless the curve has no state and sets {OPT_IN} = True" if "." in own.type else ""
                return f"scheduler.{name} differs between them, and its values cannot be foreseen{unless}"
        return None

    @property
    def _targets(self) -> dict[str, str]:
        return {name: track.sets for name, track in self.tracks.items()}

    def _agreement(self, own: Track, other: Track, limit: int) -> int:
        if own._signature == other._signature:
            return limit
        if not own.is_pure or not other.is_pure or (other.type not in CURVES and other.type != own.type):
            return 0  # A donor's record must not make this run import code that its own config does not name.
        needed = limit + own.is_applied_early
        for power in itertools.count():  # Most curves that differ do so at once.
            count = min(needed, _FIRST_VALUES * 4**power)
            if len(differing := np.flatnonzero(self._by_step(own, count) != self._by_step(other, count))):
                return max(0, int(differing[0]) - own.is_applied_early)
            if count == needed:
                break
        return limit

    def _by_step(self, track: Track, count: int) -> np.ndarray:
        period = 1 if track.unit == "step" else self.steps_per_epoch
        return track.values(-(-count // period)).repeat(period)[:count]
