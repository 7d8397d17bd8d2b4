"""Calling callbacks at their events, and what the built-in ones may ask of the runner."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, get_args

from runner.distributed.context import Distributed
from runner.errors import UsageError, suggest
from runner.progress import Progress
from runner.task import Event

if TYPE_CHECKING:  # A finished search imports this module, and must not wait for torch.
    from torch import Size, nn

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


class BestScoreCallback(abc.ABC):
    """One of runner's own callbacks that acts on the best score, such as a search's pruner."""

    @abc.abstractmethod
    def after_best_updated(self, runner: RunControl) -> None:
        """`best_score` now includes this step's validation, even if another callback logs the monitored metric."""


class Callbacks:
    """Calls each callback's `on_<event>` methods. A callback that is paired with an event is itself called at that.

    A plain function without an event is called after each step.
    """

    def __init__(
        self,
        callbacks: Sequence[tuple[Any, Event | None]],
        model: nn.Module,
        context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._model, self._shapes, self._context = model, _parameter_shapes(model), context
        self.objects = [callback for callback, _ in callbacks]
        self._hooks: dict[str, list[Callable[[Any], object]]] = {event: [] for event in EVENTS}
        for callback, event in callbacks:
            self._attach(callback, event)

    def fire(self, event: Event, runner: RunControl) -> None:
        # Checking that the callbacks have left the model's structure alone is too slow for every step.
        check = self.objects and event in ("start", "after_validation", "after_epoch")
        hooks = self._hooks[event]
        buffers = dict(self._model.named_buffers()) if check and hooks else None
        for hook in hooks:
            with self._context():
                hook(runner)
        if check:
            self.check_parameters()
        if buffers is not None:
            # A forward pass may add a buffer too, so only those count that have appeared just now.
            added = [name for name, _ in self._model.named_buffers() if name not in buffers]
            if saved := added and [name for name in self._model.state_dict() if name in added]:
                raise _refusal("buffers were added", saved, "Register them in the model's constructor.")

    def fire_best_updated(self, runner: RunControl) -> None:
        for callback in self.objects:
            if isinstance(callback, BestScoreCallback):
                callback.after_best_updated(runner)

    def check_parameters(self) -> None:
        """Refuse a model whose weights would no longer load into the one that the config builds."""
        if self.objects and (shapes := _parameter_shapes(self._model)) != self._shapes:
            changed = [name for name in self._shapes | shapes if self._shapes.get(name) != shapes.get(name)]
            advice = "Prune or parametrize the layer in the model's constructor, and change only its mask's values."
            raise _refusal("parameters were added, removed or resized", changed, advice)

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


def logged_number(name: object, value: Any) -> tuple[str, float]:
    """An entry that a callback has passed to `run.log`. Its name may be a class's number, say."""
    shape = getattr(value, "shape", ())
    if math.prod(shape) == 1:
        with contextlib.suppress(TypeError, ValueError):
            number = float(value.item() if hasattr(value, "item") else value)
            return name if isinstance(name, str) else str(name), number
    kind = f"{type(value).__name__} of shape {list(shape)}" if shape else type(value).__name__
    raise UsageError(
        f"callbacks: run.log takes one number for each name, but {name!r} is a {kind}. "
        "Log a text, a table, an image or a histogram with run.log_figures."
    )


def _parameter_shapes(model: nn.Module) -> dict[str, Size]:
    return {name: param.shape for name, param in model.named_parameters(remove_duplicate=False)}


def _refusal(change: str, names: list[str], advice: str) -> UsageError:
    return UsageError(
        f"callbacks: {change} during the run ({', '.join(names[:4])}), so neither a resume nor runner.load could take "
        f"its weights. {advice}"
    )
