"""What a user's code and the training loop hand each other.

A task is any callable `task(model, batch)` that returns a mean loss, as a tensor or a `Loss`. It may also have:

- `phases(model)`: a list of `Phase`, to train with several optimizers in turn;
- `evaluate(model, batch)`: used in place of the call for validation and the test;
- `score(*outputs)`: metrics by name, from the whole set's `Loss.outputs`;
- `score_batches(batches)`: the built-in task's form of `score`, which need not hold the whole set. It iterates over the
  batches' outputs once or more, and returns the metrics and what `figures` is to get;
- `figures(model, *outputs)`: `Figure`s by name, for TensorBoard and trackers;
- `predict_step(model, batch)`: an entry for each row, which `predict` gives in place of the model's output;
- `state_dict()` and `load_state_dict(state)`, to be checkpointed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

MAIN_PHASE = "main"
"""The name of the one phase of a task that has no `phases`."""

Batch: TypeAlias = dict[str, Any]
"""Columns by name: tensors with the rows on their first axis, or lists."""

Figure: TypeAlias = "str | Sequence[Sequence[str]] | np.ndarray | Image | Histogram | Audio | Plot | EncodedFigure"
"""Plain text, a table whose first row is its header, a uint8 image of height, width and 3 colours, or one of these."""

Event = Literal["start", "before_step", "after_step", "after_validation", "after_epoch", "end"]

Task: TypeAlias = "Callable[[Any, Batch], Tensor | Loss]"


@dataclass(frozen=True)
class Image:
    pixels: Any
    """[height, width], with or without 1, 3 or 4 channels last or first. Floats run from 0 to 1, integers to 255."""


@dataclass(frozen=True)
class Histogram:
    values: Any
    """Numbers of any shape. Those that are not finite are left out."""


@dataclass(frozen=True)
class Audio:
    samples: Any
    """Floats from -1 to 1, or int16. A second axis, first or last, holds 1 or 2 channels."""
    sample_rate: int


class Plot(Protocol):
    """A matplotlib figure."""

    def savefig(self, *file: Any, **options: Any) -> object: ...


class EncodedFigure(NamedTuple):
    """A figure as loggers get it: the content of a file, and its suffix."""

    format: Literal["png", "wav", "html", "json"]
    """Text and tables are `html`. A histogram is `json`, with the lists `edges` and `counts`."""
    data: bytes


class MetricObject(Protocol):
    """A metric that is updated batch by batch, as torchmetrics' are."""

    def reset(self) -> object: ...

    def update(self, *outputs: Any) -> object: ...

    def compute(self) -> Any: ...


def is_metric_object(value: object) -> bool:
    return hasattr(value, "compute") and hasattr(value, "update") and hasattr(value, "reset")


@dataclass(slots=True)
class Loss:
    """A batch's mean loss, with what is needed to add it to those of other batches."""

    value: Tensor
    weight: Tensor | float | None = None
    """What the mean was taken over: tokens, say, or the sum of class weights. None stands for the rows."""
    metrics: Mapping[str, Tensor | MetricObject] = field(default_factory=dict)
    """Further means over the same weight; or objects, which evaluation updates with `outputs` and training ignores."""
    outputs: tuple[Tensor | Sequence[Any], ...] = ()
    """In evaluation: tensors or lists with one entry a row, joined over the whole set for `score` and `figures`."""


@dataclass
class Phase:
    """One optimizer's part of a step, such as a GAN's critic update."""

    name: str
    loss: Task
    parameters: Iterable[nn.Parameter]
    optimizer: Mapping[str, Any] = field(default_factory=dict)
    """Keys that replace those of the config's `optimizer` in this phase."""


def evaluation_losses(task: Any, module: nn.Module) -> dict[str, Task]:
    """What evaluation calls on each batch, by the prefix of its metrics."""
    if hasattr(task, "evaluate"):
        return {"": task.evaluate}
    return {f"{phase.name}/": phase.loss for phase in task.phases(module)} if hasattr(task, "phases") else {"": task}
