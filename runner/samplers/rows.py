"""The training rows as a sampler sees them: one example at a time, or one value for each row."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import Subset

from runner.data.schema import FittedData
from runner.datasets.custom import as_dict
from runner.errors import UsageError, suggest


class TrainingRows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> Any: ...

    def column(self, name: str | int, numeric: bool) -> Any:
        """An iterable of each row's value. With `numeric`, a file's text is parsed as numbers."""

    def place(self, row: int) -> str:
        """Where the row is, for a message."""


def training_rows(data: FittedData) -> TrainingRows:
    if data.read_table_rows:
        return data.read_table_rows()
    return ArrayRows(data.train.rows) if isinstance(data.train.rows, Mapping) else DatasetRows(data.train.rows)


def as_dataset(data: FittedData) -> Any:
    """What the user's sampler is given as `dataset`."""
    source = data.train.rows
    if isinstance(source, Mapping):
        return training_rows(data)
    return _SubsetWithLists(source.dataset, source.indices) if type(source) is Subset else source


class _SubsetWithLists(Subset[Any]):
    """It also has the dataset's lists of a value for each row, such as `targets`, cut down to its own rows."""

    def __getattr__(self, name: str) -> Any:
        listed = None if name.startswith("_") else DatasetRows(Subset(self.dataset, self.indices)).attribute(name)
        if listed is None:
            raise AttributeError(
                f"The sampler's dataset is a Subset of the training rows, and has no {name!r}. The whole dataset is "
                "its `dataset`, and its `indices` are their numbers there."
            )
        setattr(self, name, listed)
        return listed


class ArrayRows:
    """Columns that are arrays. An example is a dict with the keys of a batch."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return int(next(iter(self.columns.values())).shape[0])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {key: column[np.array([row])][0] for key, column in self.columns.items()}

    def column(self, name: str | int, numeric: bool) -> Any:
        if name not in self.columns:
            raise UsageError(f"sampler.column: the rows have no {name!r}. {suggest(name, self.columns)}")
        return (self.columns[str(name)][np.array([row])][0] for row in range(len(self)))

    def place(self, row: int) -> str:
        return f"training row {row}"


class DatasetRows:
    """The user's own dataset, or the part of it that the split leaves."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        return self.dataset[row]

    def column(self, name: str | int, numeric: bool) -> Any:
        if (listed := self.attribute(str(name))) is not None:
            return listed
        return (self._value(row, name) for row in range(len(self)))

    def attribute(self, name: str) -> Any:
        """The dataset's own list of a value for each row, such as `targets`. It spares reading every example."""
        dataset: Any = self.dataset
        rows = np.arange(len(self))
        while (listed := getattr(dataset, name, None)) is None and isinstance(dataset, Subset):
            dataset, rows = dataset.dataset, np.asarray(dataset.indices)[rows]
        if not isinstance(listed, Sequence | np.ndarray | torch.Tensor) or len(listed) != len(dataset):
            return None
        return [listed[row] for row in rows.tolist()] if isinstance(listed, Sequence) else listed[rows]

    def place(self, row: int) -> str:
        indices = self.dataset.indices if isinstance(self.dataset, Subset) else range(len(self))
        return f"example {indices[row]} of data.train"

    def _value(self, row: int, name: str | int) -> Any:
        example = self.dataset[row]
        if isinstance(name, int) and isinstance(example, tuple | list) and -len(example) <= name < len(example):
            return example[name]
        if name not in (named := as_dict(example)):
            raise UsageError(
                f"sampler.column: {self.place(row)} has no key {name!r}, and the dataset has no list of that name "
                f"with a value for each row. {suggest(name, named)}"
            )
        return named[str(name)]
