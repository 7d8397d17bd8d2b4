"""What a batch holds and where a split's rows come from: all that models and loaders need to know about data."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from runner.errors import UsageError
from runner.task import Batch

PAD = 0
"""The token id that fills a text up to its column's length."""


@dataclass(frozen=True)
class Input:
    """One tensor of a batch that a model can read. Its shape leaves out the axis of rows.

    | kind | dtype | shape | holds |
    |---|---|---|---|
    | numbers | float32 | (n,) | every number, boolean, date and vector column, scaled |
    | categories | int64 | (n,) | every category column; code 0 is a value that training did not see |
    | text | int64 | (length,) | one text column as token ids, padded on the right; all share one vocabulary |
    | sequence | int64 | (context,) | a window of running text, without padding |
    | image | float32 | (channels, height, width) | scaled pixels |
    | tensor | any | any | what the user's own arrays or dataset gave |
    """

    key: str
    kind: Literal["numbers", "categories", "text", "sequence", "image", "tensor"]
    shape: tuple[int, ...]
    columns: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For numbers and categories: the start and end of each of the user's columns."""
    sizes: tuple[int, ...] = ()
    """The number of codes of each category column, or the one size of a text's or a sequence's vocabulary."""
    dtype: str = "float32"
    """torch's name for the type of an input that has no `sizes`."""


@dataclass(frozen=True)
class Target:
    """What is predicted. A batch holds it under `key`.

    | kind | dtype | shape | holds |
    |---|---|---|---|
    | category | int64 | () | a position in `labels`, or `UNSEEN` |
    | number | float32 | (n,) | (value - center) / scale |
    | sequence | int64 | (context,) | each position's next token, as a position in `labels` |
    | tensor | any | any | what the user's own dataset gave, for the user's own loss |
    """

    key: str
    name: str
    kind: Literal["category", "number", "sequence", "tensor"]
    labels: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    """How often the training rows hold each label."""
    center: tuple[float, ...] = ()
    """The training rows' mean."""
    scale: tuple[float, ...] = ()


UNSEEN = -100
"""The code of a label that no training row has. It counts as a wrong answer, and is left out of the loss."""


@dataclass
class Split:
    """The training, validation or test rows."""

    rows: Any
    """One of:

    - columns: a mapping of names to equally long arrays (NumPy, memory-mapped, tensors, or anything with `shape`,
      `nbytes` and indexing by an array of row numbers);
    - a map-style dataset, whose examples `collate` turns into a batch;
    - an iterable dataset with `state_dict` and `load_state_dict`, likewise.
    """
    collate: Callable[[list[Any]], Batch] | None = None
    transform: Callable[[Batch, Tensor], Batch] | None = None
    """Runs on the device, without waiting for it: widens compact dtypes, and augments.

    Its second argument holds 62 random bits for each row (int64), a function of the seed, the epoch and the row.
    It draws no other random numbers.
    """

    def count_rows(self) -> int | None:
        """None for an iterable dataset that has no length."""
        if not isinstance(self.rows, Mapping):
            return len(self.rows) if isinstance(self.rows, Sized) else None
        lengths = {key: int(column.shape[0]) for key, column in self.rows.items()}
        if len(set(lengths.values())) != 1:
            raise UsageError(f"The columns must be equally long, but their lengths are {lengths}.")
        return next(iter(lengths.values()))
