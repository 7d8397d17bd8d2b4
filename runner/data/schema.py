"""The schema, which is what was fitted to the training rows, and the splits that come with it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from runner.data.layout import Input, Split, Target
from runner.data.workers import as_tensor
from runner.errors import UsageError
from runner.state.rng import fork_rng, seed_host
from runner.tables import aligned_lines
from runner.task import Batch

TARGET = "target"
"""The target's key in the batches of built-in sources."""
LEFT_OUT = "left out"
SPLITS = ("train", "val", "test")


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
            "target": self.target and _tuples_to_lists(asdict(self.target)),
            "columns": _tuples_to_lists(list(map(vars, self.columns))),
            "vocabulary": list(self.vocabulary),
            "reading": _tuples_to_lists(self.reading),
        }

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "Schema":
        return cls(
            tuple(Input(**_lists_to_tuples(fields)) for fields in raw["inputs"]),
            raw["target"] and Target(**_lists_to_tuples(raw["target"])),
            tuple(Column(**fields) for fields in raw["columns"]),
            tuple(raw["vocabulary"]),
            raw["reading"],
        )

    def column(self, name: str) -> Column | None:
        """The column of that name, unless it was left out."""
        return next((column for column in self.columns if column.name == name and column.type != LEFT_OUT), None)

    def describe(self) -> list[list[str]]:
        """A table for people to read, with a header row."""
        rows = [["column", "type", "detail"], *([column.name, column.type, column.detail] for column in self.columns)]
        if target := self.target:
            means = abbreviate([f"{center:.4g}" for center in target.center])
            detail = f"{len(target.labels)} labels: {abbreviate(target.labels)}" if target.labels else ""
            rows.append([target.name, f"target: {target.kind}", f"mean {means}" if means else detail])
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


@dataclass(frozen=True)
class FittedData:
    """A source's splits with their schema. `notes` and `warnings` are sentences for the caller to log."""

    schema: Schema
    train: Split
    val: Split | None = None
    test: Split | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    first_examples: Sequence[Any] = ()
    """A user's dataset's first examples, kept so that `example` need not touch the dataset again."""

    @property
    def counts(self) -> dict[str, int | None]:
        """The rows of each split: 0 for one that is absent, None for a stream of unknown length."""
        return {part: split.count_rows() if (split := getattr(self, part)) else 0 for part in SPLITS}

    def describe(self, max_columns: int | None = None) -> list[str]:
        """Lines for people to read: the size of each split, and a table of the columns."""
        counts = (f"{'a stream for' if rows is None else f'{rows:,}'} {part}" for part, rows in self.counts.items())
        header, *columns = self.schema.describe()
        if max_columns and len(columns) > max_columns:
            hidden = [f"({len(columns) - max_columns} more)", "", "`inspect` shows them all"]
            columns = [*columns[: max_columns - 1], hidden, columns[-1]]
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


def abbreviate(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, each on one short line."""
    shown = [name if name.isprintable() and name == name.strip() else repr(name) for name in names[:limit]]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(name if len(name) <= 60 else name[:57] + "..." for name in shown) + more


def _tuples_to_lists(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _tuples_to_lists(item) for key, item in value.items()}
    return [_tuples_to_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _lists_to_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _lists_to_tuples(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value
