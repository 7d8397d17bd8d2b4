"""Warnings about a table that trains without an error, but probably not as its user meant."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import pyarrow as pa

from runner.data.schema import Column, Target, abbreviate
from runner.datasets.label_sets import LabelSets
from runner.datasets.labels import Labels, find_label_typos
from runner.datasets.readers.cells import Table
from runner.datasets.splits import sample, shuffled
from runner.datasets.tabular.columns import as_floats, factorize, is_number, take
from runner.datasets.tabular.target_columns import LabelledTable
from runner.datasets.targets import SeveralTargets

_MAX_CHECKED_TARGETS = 100
"""Each target is compared with each column, so only this many are checked for leaks."""


def find_problems(
    source: LabelledTable, train: np.ndarray, target: Target, columns: Sequence[Column], declared: Container[str]
) -> list[str]:
    """Warnings about misspelt labels, a target that looks like an id, and columns that leak the target."""
    arrow, warnings = source.table.arrow, []
    sampled = sample(train, 5000)
    order = shuffled(len(sampled), 0)
    plain = [column.name for column in columns if column.type in ("number", "category", "boolean")]
    samples = {key: take(arrow[key], sampled).take(order) for key in plain if not pa.types.is_list(arrow[key].type)}
    warnings += _find_index(source.table, {name: cells for name, cells in samples.items() if name not in declared})
    targets = source.targets[sampled[order]]
    for part in target.each()[:_MAX_CHECKED_TARGETS]:
        values = targets.parts[part.name] if isinstance(targets, SeveralTargets) else targets
        if part.kind == "category":
            warnings += find_label_typos(part)
            if len(part.labels) > max(len(train) / 2, 20):
                count = f"{len(part.labels):,} labels in {len(train):,} rows"
                warnings.append(f"The target {part.name!r} has {count}. Is it an id?")
        if isinstance(values, LabelSets):
            values = Labels.of(values.flags) if len(values.names) == 1 else values.flags
        warnings += _find_leaks(samples, values, part.name)
    return warnings


def _find_index(table: Table, inputs: Mapping[str, pa.Array]) -> list[str]:
    """A DataFrame's index has gaps once rows were sampled or filtered, and is then not left out as a row counter."""
    is_unnamed = table.has_header and "column_1" not in table.arrow.column_names
    names = [name for name in inputs if name == "__null_dask_index__" or (name == "column_0" and is_unnamed)]
    return [
        f"Column {name!r} looks like the index of a DataFrame, and is an input. If the rows were once sorted by the "
        f"target, it gives that away. Leave it out with 'data.ignore=[{name}]'."
        for name in names
        if pa.types.is_integer(inputs[name].type) and len(inputs[name].unique()) > max(len(inputs[name]) / 10, 10)
    ]


def _find_leaks(columns: Mapping[str, pa.Array], targets: Labels | np.ndarray, target: str) -> list[str]:
    """Warnings about columns that nearly determine the target. The rows must be a shuffled sample."""
    y = targets.codes if isinstance(targets, Labels) else targets
    if len(y) < 50 or y.ndim > 1:
        return []
    advice = "If that is not known when predicting, the scores are too good: add it to data.ignore."
    numbers = {name: as_floats(values) for name, values in columns.items() if is_number(values.type)}
    features = {name: numbers[name] if name in numbers else factorize(values)[0] for name, values in columns.items()}
    if leaks := [name for name, values in features.items() if _predicts_target(values, y, isinstance(targets, Labels))]:
        return [f"Column {name!r} all but gives the target {target!r} away. {advice}" for name in leaks]
    if not isinstance(targets, Labels) and (terms := _linear_terms(numbers, y)):
        return [f"The target {target!r} is a weighted sum of {abbreviate(terms)}, which gives it away. {advice}"]
    return []


def _predicts_target(values: np.ndarray, y: np.ndarray, classes: bool) -> bool:
    """Whether rows that are adjacent when sorted by this column have far more similar targets than random pairs."""
    order = np.argsort(values, kind="stable")
    paired = np.ones(len(order) - 1, bool) if values.dtype.kind == "f" else np.diff(values[order]) == 0
    near, baseline = np.diff(y[order])[paired].astype(float), np.diff(y).astype(float)
    if classes:
        near, baseline = np.sign(near), np.sign(baseline)
    # Even a number that determines the class has one differing pair at each class boundary, so those are discounted.
    borders = len(np.unique(y)) - 1 if classes and values.dtype.kind == "f" else 0
    enough = paired.mean() > 0.5 and borders < len(order) / 10
    return bool(enough and max(np.sum(near**2) - borders, 0) / len(near) < 0.02 * np.mean(baseline**2))


def _linear_terms(numbers: Mapping[str, np.ndarray], y: np.ndarray) -> list[str]:
    """The columns of which the target is an exact linear combination, if any."""
    names = [name for name, values in numbers.items() if np.abs(values).max() < 1e100 and values.std() > 0]
    if not 0 < len(names) <= min(200, len(y) / 5) or not y.std():
        return []
    scores = np.stack([(array - array.mean()) / array.std() for array in (*map(numbers.__getitem__, names), y)], 1)
    weights = np.linalg.lstsq(scores[:, :-1], scores[:, -1], rcond=None)[0]
    exact = np.mean((scores[:, :-1] @ weights - scores[:, -1]) ** 2) < 1e-6
    return [name for name, weight in zip(names, weights, strict=True) if exact and abs(weight) > 1e-3]
