"""The moments at which a user's code is called."""

from collections.abc import Callable
from typing import Any, get_args

from runner.errors import UsageError, suggest
from runner.task import Event

EVENTS: tuple[str, ...] = get_args(Event)


class Callbacks:
    def __init__(self) -> None:
        self.listeners: dict[str, list[Callable[[Any], object]]] = {event: [] for event in EVENTS}

    def on(self, event: str, function: Callable[[Any], object]) -> None:
        if event not in EVENTS:
            raise UsageError(f"There is no event {event!r}. {suggest(event, EVENTS)}")
        self.listeners[event].append(function)

    def attach(self, callback: Any, event: str | None = None) -> None:
        """Attach each `on_<event>` method of an object, or a callable at `event` (by default after each step)."""
        methods = [name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))]
        for name in methods:
            if name[3:] not in EVENTS:
                hint = suggest(name, (f"on_{each}" for each in EVENTS))
                raise UsageError(f"callbacks: {type(callback).__name__}.{name} would never be called. {hint}")
            self.on(name[3:], getattr(callback, name))
        if event or not methods:
            if not callable(callback):
                raise UsageError(f"callbacks: {type(callback).__name__} is not callable, and has no on_<event> method.")
            self.on(event or "after_step", callback)
