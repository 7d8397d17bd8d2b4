"""Calling callbacks at their events, and what the built-in ones may ask of the runner."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, get_args

import torch
from torch import nn

from runner.distributed.context import Distributed
from runner.errors import UsageError, suggest
from runner.progress import Progress
from runner.task import Event

EVENTS: tuple[str, ...] = get_args(Event)


class RunControl(Protocol):
    """The part of the `Runner` that runner's own callbacks use, such as the profiler and a search's pruner."""

    progress: Progress
    distributed: Distributed

    @property
    def validation_interval(self) -> int:
        """The steps from one validation to the next."""

    @property
    def best_score(self) -> float | None:
        """The best value of the monitored metric so far."""

    @property
    def monitor_mode(self) -> str:
        """`min` or `max`, whichever is better for that metric."""

    def pause_all_ranks(self, reason: str) -> None:
        """Pause without taking a further step. Every rank must call this at the same event."""


class Callbacks:
    """Each callback comes with an event, or None. Its `on_<event>` methods are called at theirs in either case."""

    def __init__(self, callbacks: Sequence[tuple[Any, Event | None]], model: nn.Module) -> None:
        self._model, self._shapes = model, _parameter_shapes(model)
        self.objects = [callback for callback, _ in callbacks]
        self._hooks: dict[str, list[Callable[[Any], object]]] = {event: [] for event in EVENTS}
        for callback, event in callbacks:
            self._attach(callback, event)

    def fire(self, event: Event, runner: RunControl) -> None:
        for hook in self._hooks[event]:
            hook(runner)
        if event in ("start", "after_validation", "after_epoch"):  # At every step, this would cost too much.
            self.check_parameters()

    def check_parameters(self) -> None:
        """Refuse a model whose weights would no longer load into the one that the config builds."""
        if self.objects and (shapes := _parameter_shapes(self._model)) != self._shapes:
            changed = [name for name in self._shapes | shapes if self._shapes.get(name) != shapes.get(name)]
            raise UsageError(
                f"callbacks: parameters were added, removed or resized during the run ({', '.join(changed[:4])}), "
                "so neither a resume nor runner.load could take its weights. Prune or parametrize the layer in the "
                "model's constructor, and have the callback change only the values of its mask."
            )

    def _attach(self, callback: Any, event: Event | None) -> None:
        methods = [name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))]
        for name in methods:
            if name[3:] not in EVENTS:
                hint = suggest(name, (f"on_{known}" for known in EVENTS))
                raise UsageError(f"callbacks: {type(callback).__name__}.{name} would never be called. {hint}")
            self._hooks[name[3:]].append(getattr(callback, name))
        if event or not methods:
            if not callable(callback):
                raise UsageError(f"callbacks: {type(callback).__name__} is not callable, and has no on_<event> method.")
            self._hooks[event or "after_step"].append(callback)


def _parameter_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: param.shape for name, param in model.named_parameters(remove_duplicate=False)}
