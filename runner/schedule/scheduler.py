"""`ParamScheduler` sets one value from a curve during training, and `Scheduler` holds all those of a run."""

import copy
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Protocol

from runner import typed
from runner.errors import UsageError
from runner.schedule.binding import bind_curve, has_state, is_stateless

log = logging.getLogger(__name__)

Unit = Literal["step", "epoch"]
StepEvent = Literal["before_step", "after_step", "after_validation", "after_epoch"]
Setter = Callable[[Any], object]

_DROPPED = "dropped"
"""Marks a state from which `drop_curve_state` has taken the curve's part. It is never stored."""


class ParamScheduler:
    """Calls `setter` with the value of `curve` at n, the number of finished steps or epochs.

    `curve` is a name or a callable, and gets `arguments`. Unless it has state, it must depend on n alone.
    `where` names the schedule in messages.
    """

    def __init__(
        self,
        setter: Setter,
        curve: str | Callable[..., Any],
        *,
        unit: Unit = "step",
        event: StepEvent = "before_step",
        where: str = "schedule",
        **arguments: Any,
    ) -> None:
        if not callable(setter):
            raise UsageError(f"{where}: the setter must be a function of the value, but is {setter!r}.")
        self.setter, self.where = setter, where
        self.unit: Unit = typed.check(Unit, unit, f"{where}.unit")
        self.event: StepEvent = typed.check(StepEvent, event, f"{where}.event")
        self.curve: Any = bind_curve(curve, arguments, where)
        self._stateless = is_stateless(self.curve)
        self._kind = type(self.curve).__name__
        self.arguments = json.loads(json.dumps(arguments, skipkeys=True, default=lambda value: type(value).__name__))
        self._position: tuple[int, int] | None = None  # The step and epoch of the last `apply`.
        self._n: int | None = None
        self._value = math.nan
        if event != "before_step":
            self.apply(0, 0)  # The first update comes before the first such event.

    @property
    def value(self) -> float:
        """The current value, or the one at 0 if none has been set yet."""
        return self.preview([0])[0] if self._position is None else self._value

    @property
    def sets_lr(self) -> bool:
        """Whether the target is a learning rate, the one value that a captured CUDA graph does not freeze."""
        return getattr(self.setter, "sets_lr", False)

    def apply(self, step: int | None = None, epoch: int | None = None) -> float:
        """Set the target to the value that follows this many finished steps and epochs, and return it."""
        n = step if self.unit == "step" else epoch
        if n is None:
            raise TypeError(f"This schedule counts {self.unit}s, so call apply({self.unit}=...).")
        if n != self._n or not self._stateless:
            self._value, self._n = self._evaluate(self.curve, n), n
        self._position = step or 0, epoch or 0
        self.setter(self._value)
        return self._value

    def reapply(self) -> None:
        """Set the target to the current value again, after something else may have overwritten it."""
        if self._position is not None:
            self.setter(self._value)

    def observe(self, metrics: Mapping[str, Any]) -> None:
        """Pass a validation's metrics to the curve, if it has `observe`. The next `apply` acts on them."""
        if hasattr(self.curve, "observe"):
            try:
                self.curve.observe(metrics)
            except UsageError as error:
                raise UsageError(f"{self.where}.metric: {error}") from error

    def preview(self, counts: Iterable[int]) -> list[float]:
        """The values at these n. Neither the target nor the curve's state changes."""
        curve = self.curve if self._stateless else copy.deepcopy(self.curve)
        return [self._evaluate(curve, n) for n in counts]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"position": self._position}
        if has_state(self.curve):
            value = None if self._position is None else self._value
            state.update(kind=self._kind, curve=self.curve.state_dict(), arguments=self.arguments, value=value)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the curve's state, and set the saved value. If the arguments have changed, recompute the value."""
        same_curve = has_state(self.curve) and state.get("kind") == self._kind
        if same_curve:
            self.curve.load_state_dict(state["curve"])
        elif (has_state(self.curve) or "curve" in state) and not state.get(_DROPPED):
            log.info("%s: the saved state is that of another curve, so this one starts without it.", self.where)
        if state["position"] is None:
            return
        step, epoch = state["position"]
        self._position, self._n = (step, epoch), step if self.unit == "step" else epoch
        if same_curve and state["arguments"] == self.arguments:
            self._value = state["value"]  # The curve's state may have moved on since it gave this value.
        else:
            (self._value,) = self.preview([self._n])
        self.reapply()

    def _evaluate(self, curve: Any, n: int) -> float:
        try:
            value = curve(n)
        except OverflowError:
            value = math.inf
        if type(value) is not float and getattr(value, "ndim", None) == 0:
            value = value.item()
        if not isinstance(value, float | int) or not math.isfinite(value):
            raise UsageError(
                f"{self.where}: the curve gives {value!r} at {self.unit} {n}. It must give a finite number."
            )
        return value


def drop_curve_state(state: dict[str, Any]) -> bool:
    """Leave a `ParamScheduler`'s state only its position. Returns whether there was more, which the caller reports."""
    if has_curve := "curve" in state:
        del state["kind"], state["curve"]
        state[_DROPPED] = True
    return has_curve


class Schedule(Protocol):
    """What `Scheduler` needs of a `ParamScheduler`, or of a `TorchSchedule`."""

    unit: Unit
    event: StepEvent

    @property
    def value(self) -> float: ...

    @property
    def sets_lr(self) -> bool: ...

    def apply(self, step: int, epoch: int) -> float: ...

    def reapply(self) -> None: ...

    def observe(self, metrics: Mapping[str, Any]) -> None: ...

    def preview(self, counts: Iterable[int]) -> list[float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Scheduler:
    """Any number of schedules by name. Iterating over it gives (name, schedule) pairs."""

    def __init__(self, schedules: Mapping[str, Schedule]) -> None:
        self._schedules = dict(schedules)
        self._needs_reapply = True

    def __iter__(self) -> Iterator[tuple[str, Schedule]]:
        return iter(self._schedules.items())

    def apply(self, event: StepEvent, step: int, epoch: int) -> None:
        """Apply the schedules that act on `event`. `step` and `epoch` count finished units."""
        if self._needs_reapply:
            # If the optimizer or the model was loaded after the scheduler, it has overwritten the scheduled values.
            self._needs_reapply = False
            for _, schedule in self:
                schedule.reapply()
        for schedule in self._schedules.values():
            if schedule.event == event:
                schedule.apply(step, epoch)

    def observe(self, metrics: Mapping[str, Any]) -> None:
        for _, schedule in self:
            schedule.observe(metrics)

    def values(self) -> dict[str, float]:
        """Each schedule's current value."""
        return {name: schedule.value for name, schedule in self._schedules.items()}

    def preview(self, steps: int, steps_per_epoch: int, points: int = 200) -> dict[str, dict[int, float]]:
        """Each schedule's values by n, in its own unit, from a run's first update to its last. Nothing changes."""
        curves = {}
        for name, schedule in self:
            counts = evenly_spaced(run_length(schedule.unit, steps, steps_per_epoch), points)
            curves[name] = dict(zip(counts, schedule.preview(counts), strict=True))
        return curves

    def state_dict(self) -> dict[str, Any]:
        return {name: schedule.state_dict() for name, schedule in self}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A run may be continued under other schedules, so names that differ get a note and not an error."""
        if differing := sorted(self._schedules.keys() ^ state.keys()):
            log.info("These schedules were added or removed since the state was saved: %s.", ", ".join(differing))
        for name, schedule in self:
            if name in state:
                schedule.load_state_dict(state[name])
        self._needs_reapply = True


def run_length(unit: Unit, steps: int, steps_per_epoch: int) -> int:
    """A run's length in `unit`. A partial epoch counts as one."""
    return max(1, steps if unit == "step" else -(-steps // max(1, steps_per_epoch)))


def evenly_spaced(length: int, points: int) -> list[int]:
    """At most `points` evenly spaced whole numbers from 0 to length - 1."""
    points = min(points, length)
    return [index * (length - 1) // max(1, points - 1) for index in range(points)]
