"""A callback that sets the learning rate, or another hyperparameter, which a schedule resets before any step."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from runner.progress import Progress
from runner.schedule.scheduler import ParamScheduler, Scheduler
from runner.schedule.setters import GroupSlot, TargetSetter

log = logging.getLogger(__name__)

Context: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


def watching_scheduled_values(
    scheduler: Scheduler, progress: Progress, callbacks: Sequence[tuple[Any, str | None]], context: Context
) -> Context:
    """The `context` in which each callback runs, but with a warning for the first one that changes such a value.

    A callback for `before_step` comes after the schedules and has the last word. With one of those, nothing is watched.
    """
    watched = [
        (schedule.where, slot)
        for _, schedule in scheduler
        if isinstance(schedule, ParamScheduler) and schedule.event == "before_step"
        for slot in (schedule.setter.slots if isinstance(schedule.setter, TargetSetter) else ())
        if isinstance(slot, GroupSlot)
    ]
    if any(event == "before_step" or hasattr(callback, "on_before_step") for callback, event in callbacks):
        return context

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        before = [slot.get() for _, slot in watched]
        with context():
            yield
        for (where, slot), then in zip(watched, before, strict=True):
            now = slot.get()  # Only numbers are compared, since reading a tensor would wait for the GPU.
            if isinstance(then, int | float) and isinstance(now, int | float) and now != then and not progress.ended:
                log.warning(
                    "callbacks: one has set %s to %g, but %s sets it again before the next step. "
                    "Turn that schedule off with %s=null, or set the value in on_before_step.",
                    *(slot.label, now, where, where),
                )
                watched.clear()
                break

    return watching if watched else context
