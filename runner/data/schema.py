"""The schema, which says what a batch holds and what was fitted to the training rows, and the splits of the data."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from runner.errors import UsageError, list_first_few
from runner.state.rng import fork_rng, seed_host
from runner.task import Batch
from runner.text_tables import aligned_lines

PAD = 0
"""The token id that fills a text up to its column's length."""
UNSEEN = -100
"""The code of a label that no training row has. It counts as a wrong answer, and is left out of the loss."""
TARGET = "target"
"""The target's key in the batches of built-in sources."""
LEFT_OUT = "left out"
SPLITS = ("train", "val", "test")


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
    | multilabel | float32 | (n,) | 1 for each of `labels` that the row has, and 0 for the others |
    | mixed | float32 | (n,) | its `parts` side by side; a category takes one column |
    | sequence | int64 | (context,) | each position's next token, as a position in `labels` |
    | tensor | any | any | what the user's own dataset gave, for the user's own loss |
    """

    key: str
    name: str
    kind: Literal["category", "number", "multilabel", "mixed", "sequence", "tensor"]
    labels: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    """How often the training rows hold each label."""
    center: tuple[float, ...] = ()
    """The training rows' mean. For a multi-label target, that is the share of them that have each label."""
    scale: tuple[float, ...] = ()
    parts: tuple["Target", ...] = ()
    """The targets that this one joins, if the user named several."""
    raw_output: bool = False
    """Marks multi-label flags that release 1 read as a tensor, and that stay raw. See model/raw_flags.py."""

    def each(self) -> tuple["Target", ...]:
        """Its parts, or else the target itself."""
        return self.parts or (self,)

    @property
    def is_raw(self) -> bool:
        """Whether its values and the model's output go as they are to the loss, the user's metrics and `predict`."""
        return self.kind == "tensor" or self.raw_output

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the user's columns, arrays or keys."""
        return tuple(part.name for part in self.each())

    @property
    def is_flag(self) -> bool:
        """Whether it is a single label, which a column of 0 and 1 gives."""
        return self.kind == "multilabel" and self.labels == (self.name,)

    @property
    def width(self) -> int:
        """The columns that it takes in a batch's target, beside other targets. A category takes one."""
        return sum(1 if part.kind == "category" else len(part.labels or part.center) for part in self.each())

    @property
    def majority_label(self) -> int:
        """The position of the label that most training rows have, which a classifier's baseline predicts."""
        return int(np.argmax(self.counts or [0]))

    def output_names(self) -> list[str]:
        """A name for each of a part's outputs, which tells it from those of the other parts."""
        own = self.labels or tuple(map(str, range(len(self.center))))
        is_single = self.is_flag or (self.kind == "number" and len(own) == 1)
        return [self.name] if is_single else [f"{self.name}_{name}" for name in own]

    def to_dict(self) -> dict[str, Any]:
        """Fields that release 1 lacks are left out unless they are used, so that it can read what it could write."""
        fields = _tuples_to_lists(vars(self) | {"parts": [part.to_dict() for part in self.parts]})
        return {key: value for key, value in fields.items() if value or key not in ("parts", "raw_output")}

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "Target":
        return cls(**_lists_to_tuples(raw) | {"parts": tuple(map(cls.from_dict, raw.get("parts", ())))})


@dataclass(frozen=True)
class Column:
    """One of the user's columns or arrays, and what was fitted to it."""

    name: str
    type: str
    """A built-in type, the dotted name of a user's field, or `LEFT_OUT`."""
    detail: str = ""
    state: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Schema:
    """All that is needed to encode further rows as the training rows were."""

    inputs: tuple[Input, ...]
    target: Target | None
    columns: tuple[Column, ...] = ()
    vocabulary: tuple[str, ...] = ()
    """The tokens of all text columns, or the characters of running text, by id."""
    reading: dict[str, Any] = field(default_factory=dict)
    """How the training file was read, so that a later file is read alike."""

    def to_dict(self) -> dict[str, Any]:
        # A vocabulary can be long, and asdict would copy it word by word.
        return {
            "inputs": _tuples_to_lists(list(map(asdict, self.inputs))),
            "target": self.target and self.target.to_dict(),
            "columns": _tuples_to_lists(list(map(vars, self.columns))),
            "vocabulary": list(self.vocabulary),
            "reading": _tuples_to_lists(self.reading),
        }

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "Schema":
        return cls(
            tuple(Input(**_lists_to_tuples(fields)) for fields in raw["inputs"]),
            raw["target"] and Target.from_dict(raw["target"]),
            tuple(Column(**fields) for fields in raw["columns"]),
            tuple(raw["vocabulary"]),
            raw["reading"],
        )

    @property
    def format(self) -> int:
        """The format of a run or an export with this schema. It is 4 for what earlier releases would misread."""
        has_new_target = self.target and (self.target.parts or self.target.kind == "multilabel")
        converts_images = any(column.type == "image" and "conversion" in column.state for column in self.columns)
        return 4 if has_new_target or converts_images else 1

    @property
    def used_columns(self) -> list[Column]:
        return [column for column in self.columns if column.type != LEFT_OUT]

    def column(self, name: str) -> Column | None:
        return next((column for column in self.used_columns if column.name == name), None)

    def describe(self) -> list[list[str]]:
        """A table for people to read, with a header row."""
        rows = [["column", "type", "detail"], *([column.name, column.type, column.detail] for column in self.columns)]
        for target in self.target.each() if self.target else ():
            if target.is_flag:
                detail = f"present in {target.center[0]:.1%} of the training rows"
            elif target.labels:
                detail = f"{len(target.labels)} labels: {abbreviate(target.labels)}"
            else:
                detail = f"mean {abbreviate([f'{center:.4g}' for center in target.center])}" if target.center else ""
            rows.append([target.name, f"target: {target.kind}", detail])
        return rows

    def named_code(self) -> list[str]:
        """The user's fields: encoding rows imports them."""
        return [column.type for column in self.columns if "." in column.type]

    def encode_text(self, text: str) -> list[int]:
        """Running text as ids. A character that training did not see is 0."""
        if not any(model_input.kind == "sequence" for model_input in self.inputs):
            raise UsageError("Only a model that was trained with data=text reads running text.")
        ids = {character: number for number, character in enumerate(self.vocabulary)}
        return [ids.get(character, 0) for character in text]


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
    transform: Callable[[Batch, torch.Tensor], Batch] | None = None
    """Runs on the device, without waiting for it: widens compact dtypes, and augments.

    Its second argument holds 62 random bits for each row (int64), a function of the seed, the epoch and the row.
    It draws no other random numbers.
    """

    def count_rows(self) -> int | None:
        """None for an iterable dataset that has no length."""
        if not isinstance(self.rows, Mapping):
            return len(self.rows) if isinstance(self.rows, Sized) else None
        for key, column in self.rows.items():
            if not getattr(column, "shape", ()):
                kind = "a single value" if hasattr(column, "shape") else f"a {type(column).__name__}"
                raise UsageError(
                    f"The column {key!r} is {kind}. Give a tensor or a NumPy array, with an entry for each row."
                )
        lengths = {key: int(column.shape[0]) for key, column in self.rows.items()}
        if len(set(lengths.values())) != 1:
            raise UsageError(f"The columns must be equally long, but their lengths are {lengths}.")
        return next(iter(lengths.values()))


@dataclass(frozen=True)
class FittedData:
    """A source's splits with their schema. `notes` and `warnings` are sentences for the caller to log."""

    schema: Schema
    train: Split
    val: Split | Mapping[str, Split] | None = None
    """One set, or several by the prefix of their metrics, `val/NAME`."""
    test: Split | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    first_examples: Sequence[Any] = ()
    """A user's dataset's first examples, kept so that `example` need not touch the dataset again."""
    files: Sequence[str] = ()
    """The files that the rows name, such as a table's images."""
    read_table_rows: Callable[[], Any] | None = None
    """For a table: reads its training rows again, as the file has them. Only a sampler needs that."""
    missing_files: Sequence[str] = ()
    """Some of the files for lack of which a column was left out."""

    @property
    def counts(self) -> dict[str, int | None]:
        """The rows of each split: 0 for one that is absent, None for a stream of unknown length."""
        val = [split.count_rows() for split in self.val_sets.values()]
        test = self.test.count_rows() if self.test else 0
        return {"train": self.train.count_rows(), "val": None if None in val else sum(filter(None, val)), "test": test}

    @property
    def val_sets(self) -> Mapping[str, Split]:
        return {"val": self.val} if isinstance(self.val, Split) else self.val or {}

    def describe(self, max_columns: int | None = None) -> list[str]:
        """Lines for people to read: the size of each split, and a table of the columns."""
        val: Mapping[str, Split | None] = self.val_sets or {"val": None}
        splits = {"train": self.train, **val, "test": self.test}
        sizes = {part: split.count_rows() if split else 0 for part, split in splits.items()}
        counts = (f"{'a stream for' if rows is None else f'{rows:,}'} {part}" for part, rows in sizes.items())
        header, *columns = self.schema.describe()
        if max_columns and len(columns) > max_columns:
            hidden = [f"({len(columns) - max_columns} more)", "", "`inspect` shows them all"]
            targets = min(len(self.schema.target.each()) if self.schema.target else 1, max(max_columns // 2, 1))
            columns = [*columns[: max_columns - targets], hidden, *columns[-targets:]]
        return [f"Rows: {', '.join(counts)}", *(aligned_lines([header, *columns], indent="  ") if columns else [])]

    def example(self, rows: int = 2) -> Batch:
        """A batch as the model gets it, on the CPU. It leaves no trace in any RNG or stream."""
        if self.train.collate:
            with fork_rng():
                seed_host(0)
                batch = self.train.collate([self.first_examples[row % len(self.first_examples)] for row in range(rows)])
        else:
            index = np.arange(rows) % (self.train.count_rows() or 1)
            batch = {key: as_tensor(column[index]) for key, column in self.train.rows.items()}
        return self.train.transform(batch, torch.zeros(rows, dtype=torch.int64)) if self.train.transform else batch


def held_out(splits: Mapping[str, Split]) -> tuple[Split | dict[str, Split] | None, Split | None]:
    """`FittedData`'s val and test, from splits by their parts: `train`, `test`, and `val` or each `val/NAME`."""
    named = {part: split for part, split in splits.items() if part.startswith("val/")}
    return named or splits.get("val"), splits.get("test")


def as_tensor(array: Any) -> Any:
    """An array as a tensor that shares its memory where it can; one of strings or objects as a list."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.kind in "OUS":
        return array.tolist()
    return torch.from_numpy(np.require(array, requirements=["C", "W", "E"]))


def abbreviate(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, each on one short line."""

    def show(name: str) -> str:
        text = name if name.isprintable() and name == name.strip() else repr(name)
        return text if len(text) <= 60 else text[:57] + "..."

    return list_first_few(names, limit, show)


def _tuples_to_lists(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _tuples_to_lists(item) for key, item in value.items()}
    return [_tuples_to_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _lists_to_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _lists_to_tuples(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value
