"""Each training row's class, weight or length, from a column, from the user's function, or by default."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from runner.data.schema import FittedData
from runner.datasets.custom import collate_column
from runner.datasets.splits import sample
from runner.errors import UsageError
from runner.imports import bind
from runner.samplers.options import ValueOptions
from runner.samplers.rows import DatasetRows, TrainingRows, training_rows

log = logging.getLogger(__name__)

_CHECKED_ROWS = 64


def balancing_weights(options: ValueOptions, data: FittedData) -> np.ndarray:
    """One over the size of each row's class."""
    is_default = options.column is None and options.function is None
    if (known := _target_codes(data) if is_default else _part_codes(data, options.column)) is not None:
        _, codes, counts = np.unique(known, return_inverse=True, return_counts=True)
        return 1 / counts[codes]
    rows, classes = training_rows(data), []
    for row, value in enumerate(map(_scalar, _values(options, rows))):
        if not isinstance(value, tuple) and _length(value) is not None and not isinstance(value, str):
            raise UsageError(f"{options.key}: {rows.place(row)} gives {value!r:.60}, but a class is a single value.")
        classes.append(value if value == value else None)  # NaN is a missing value, and all of those are one class.
    sizes = Counter(classes)
    if len(sizes) > 0.9 * len(classes):
        log.warning("%s: nearly every row has a value of its own, so there is little to balance.", options.key)
    return 1 / np.array([sizes[value] for value in classes])


def row_weights(options: ValueOptions, data: FittedData) -> np.ndarray:
    rows = training_rows(data)
    weights = np.fromiter(_checked(map(_scalar, _values(options, rows, numeric=True)), "weight", options, rows), float)
    if not weights.any():
        raise UsageError(f"{options.key}: every training row has the weight 0, so none can be drawn.")
    return weights


def row_lengths(options: ValueOptions, data: FittedData, max_tokens: int | None) -> np.ndarray:
    """A value is a length if it is a number, and has one if it is a sequence."""
    rows = training_rows(data)
    if options.column is None and options.function is None:
        values: Iterable[Any] = (_longest(rows[row]) for row in range(len(rows)))
    else:
        values = (_scalar(value) if _length(value) is None else _steps(value) for value in _values(options, rows))
    lengths = np.fromiter(map(math.ceil, _checked(values, "length", options, rows)), np.int64)
    if max_tokens and lengths.max() > max_tokens:
        raise UsageError(
            f"sampler.max_tokens: {rows.place(int(lengths.argmax()))} has the length {lengths.max():,}, which is over "
            f"{max_tokens:,}. Raise this key, or shorten the examples."
        )
    return lengths


def _values(options: ValueOptions, rows: TrainingRows, numeric: bool = False) -> Iterable[Any]:
    if options.node is None:
        assert options.column is not None
        return rows.column(options.column, numeric)
    function = bind(options.node, "sampler.function", 1)
    return (function(rows[row]) for row in range(len(rows)))


def _checked(values: Iterable[Any], noun: str, options: ValueOptions, rows: TrainingRows) -> Iterator[float]:
    for row, value in enumerate(values):
        if not isinstance(value, int | float) or not 0 <= value < (2**62 if noun == "length" else math.inf):
            found = "no value" if value is None else f"{value!r:.60}"
            raise UsageError(f"{options.key}: {rows.place(row)} gives {found}, but a {noun} is a number from 0 up.")
        yield value


def _target_codes(data: FittedData) -> np.ndarray:
    target, split = data.schema.target, data.train
    if target is None or target.kind != "category":
        raise UsageError(
            "sampler.column: sampler=balanced evens out classes, but the target is not a class. Name the column to "
            "balance by, or set sampler.function."
        )
    if isinstance(split.rows, Mapping):
        return np.asarray(split.rows[target.key][:])
    assert split.collate is not None
    read = functools.partial(collate_column, split.rows, split.collate, target.key)

    # torchvision's `targets` come before its target_transform, so they stand for the labels only if a sample agrees.
    every_row, listed = np.arange(len(split.rows)), DatasetRows(split.rows).attribute("targets")
    if listed is not None:
        labels, checked = [_scalar(label) for label in listed], sample(every_row, _CHECKED_ROWS)
        if all(isinstance(label, int) for label in labels) and np.array_equal(np.array(labels)[checked], read(checked)):
            return np.array(labels)
    if len(codes := read(every_row)) != len(every_row):
        raise UsageError("sampler.function: the examples have several labels each. Give a function that picks one.")
    return codes


def _part_codes(data: FittedData, name: Any) -> np.ndarray | None:
    """The classes of the one among several targets that has this name, if it is a category or a flag."""
    target, split = data.schema.target, data.train
    if target is None or not any(part.name == name and (part.counts or part.is_flag) for part in target.parts):
        return None
    column = sum(part.width for part in target.parts[: target.sources.index(name)])
    if isinstance(split.rows, Mapping):
        return split.rows[target.key][:, column]
    assert split.collate is not None
    return collate_column(split.rows, split.collate, target.key, np.arange(len(split.rows)))[:, column]


def _scalar(value: Any) -> Any:
    """A tensor or an array of one value as that value."""
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor)
    return value.item() if is_array and math.prod(value.shape) == 1 else value


def _length(value: Any) -> int | None:
    return len(value) if hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0 else None


def _steps(sequence: Any) -> int:
    """An array's leading axes of size 1 are skipped. A tokenizer gives one for the batch, and mono audio has one."""
    return next((size for size in getattr(sequence, "shape", [len(sequence)]) if size != 1), 1)


def _longest(example: Any) -> int:
    """The length of an example's longest sequence. Strings count only where there is no other, as they may be names."""
    is_pair = isinstance(example, list) and len(example) == 2 and any(map(_length, example))
    parts = list(_parts(tuple(example) if is_pair else example))
    sequences = [part for part in parts if _length(part) is not None and not isinstance(part, str)]
    return max(map(_steps, sequences or [part for part in parts if isinstance(part, str)]), default=1)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping) or (isinstance(value, tuple) and any(_length(item) is not None for item in value)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    else:
        yield value
