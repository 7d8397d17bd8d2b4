"""Arrays of targets: choosing the kind of each, and reading its values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.data.schema import TARGET, Target
from runner.datasets.label_sets import LabelSets, are_flags, multilabel_note, raw_flags_target
from runner.datasets.labels import Labels, look_like_classes
from runner.datasets.options import ArraysOptions
from runner.datasets.targets import OneTarget, TargetValues, one_or_several
from runner.errors import UsageError


def choose_kinds(arrays: Mapping[str, Any], options: ArraysOptions, notes: list[str]) -> list[str]:
    if options.target_type:
        return [options.target_type] * len(arrays)
    if len(arrays) > 1:
        return [_kind_among_several(array, options) for array in arrays.values()]
    ((name, array),) = arrays.items()
    kind = _infer_kind(array)
    if len(array.shape) != 2 or array.shape[1] == 1 or not are_flags(array[:]):
        return [kind]
    # One-hot rows of two columns are the two classes that a binary loss has always told apart.
    if options.loss_kind == "binary" and (kind != "category" or array.shape[1] > 2):
        return ["multilabel"]
    if options.loss_kind == "default" and kind == "raw":
        if _is_one_hot(array[:]):
            notes.append(
                f"{name!r} holds booleans, so it is read as a set of labels, although each row has one. To train a "
                "classifier of one class a row, save it as integers."
            )
        return ["multilabel"]
    if kind == "number":
        notes.append(multilabel_note(name, "numbers"))
    return [kind]


def raw_target(arrays: Mapping[str, Any], kinds: list[str], options: ArraysOptions, notes: list[str]) -> Target | None:
    """The target if it reaches the loss as it is, so that there is nothing to fit."""
    name, array = next(iter(arrays.items()))
    if kinds == ["raw"]:
        return Target(TARGET, name, "tensor")
    if is_boolean_matrix(arrays, kinds) and options.keeps_flags_raw and not options.target_type:
        return raw_flags_target(name, list(map(str, range(array.shape[1]))), notes)
    return None


def is_boolean_matrix(arrays: Mapping[str, Any], kinds: list[str]) -> bool:
    """Whether the one target is multi-label, and has a row of booleans for each example."""
    array = next(iter(arrays.values()))
    return kinds == ["multilabel"] and array.dtype.kind == "b" and len(array.shape) > 1


def _kind_among_several(array: Any, options: ArraysOptions) -> str:
    if options.loss_kind == "number" and array.dtype.kind in "biuf":
        return "number"
    kind = _infer_kind(array)
    is_one_hot = kind == "category" and math.prod(array.shape[1:]) > 1 and options.loss_kind != "binary"
    return "multilabel" if are_flags(array[:]) and not is_one_hot else "number" if kind == "raw" else kind


def _infer_kind(targets: Any) -> str:
    if targets.dtype.kind not in "iuf":
        return "category" if math.prod(targets.shape[1:]) == 1 else "raw"
    if math.prod(targets.shape[1:]) > 1:
        return "raw" if len(targets.shape) > 2 else "category" if _is_one_hot(targets[:]) else "number"
    values = targets[:].reshape(-1)
    # Consecutive integers from 0 or 1 are class indices, however many there are, if the classes are about balanced.
    if targets.dtype.kind != "f" and len(values):
        distinct, counts = np.unique(values, return_counts=True)
        consecutive = distinct[0] in (0, 1) and distinct[-1] - distinct[0] < len(distinct)
        if consecutive and counts.min() >= counts.mean() / 2 > 1:
            return "category"
    return "category" if look_like_classes(values) else "number"


def _is_one_hot(values: np.ndarray) -> bool:
    return values.ndim == 2 and are_flags(values) and bool((values.sum(1) == 1).all())


def read_targets(where: str, arrays: Mapping[str, Any], kinds: list[str], rows: int) -> TargetValues:
    """A raw target stays the array that it is, which may be memory-mapped."""
    values = {}
    for (name, array), kind in zip(arrays.items(), kinds, strict=True):
        place = f"{where}, {name!r}" if len(arrays) > 1 else where
        if array.shape[:1] != (rows,):
            raise UsageError(f"{place}: has {rows:,} rows of inputs, but targets of shape {[*array.shape]}.")
        if kind != "category" and array.dtype.kind not in "biuf":
            raise UsageError(f"data.target_type: the targets of {place} are {array.dtype}, which must be a category.")
        if kind in ("raw", "tensor"):
            values[name] = array
        elif is_boolean_matrix(arrays, kinds):
            values[name] = LabelSets.of(array[:])
        else:
            values[name] = _values(place, name, array[:], kind)
    return one_or_several(values)


def _values(where: str, name: str, values: np.ndarray, kind: str) -> OneTarget:
    values = values.reshape(len(values), -1)
    if values.dtype.kind == "f" and len(bad := np.flatnonzero(~np.isfinite(values).all(1))):
        problem = f"{len(bad):,} targets are NaN or infinite, first in row {bad[0]}"
        raise UsageError(f"{where}: {problem}. Remove those rows.")
    if kind == "number":
        return values
    if kind == "multilabel":
        if len(bad := np.flatnonzero(((values != 0) & (values != 1)).any(1))):
            found = f"row {bad[0]} of {where} is {values[bad[0]].tolist()!r:.60}"
            raise UsageError(f"data.target_type: a multi-label target has a 0 or a 1 for each label, but {found}.")
        return LabelSets.of(values, [name] if values.shape[1] == 1 else ())
    if values.shape[1] > 1 and not _is_one_hot(values):
        advice = " For rows with any number of labels, set it to multilabel." * are_flags(values)
        raise UsageError(f"data.target_type: a category is one value a row, or one-hot, but not so in {where}.{advice}")
    return Labels.of(values.argmax(1) if values.shape[1] > 1 else values)
