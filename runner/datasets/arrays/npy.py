"""`data=arrays`: finding inputs and targets in NumPy files, and in the arrays that a caller wants predicted."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runner.data.schema import SPLITS, FittedData, Schema, Split, abbreviate
from runner.datasets.arrays.examples import Examples, encode_examples, is_image, load_examples
from runner.datasets.arrays.memory_map import open_arrays
from runner.datasets.labels import Labels, TargetValues, look_like_classes
from runner.datasets.options import ArraysOptions, DataOptions, config_key
from runner.errors import UsageError, suggest

_NAMES = {
    "input": ("x", "input", "inputs", "image", "images", "features", "data", "arr_0"),
    "target": ("y", "target", "targets", "label", "labels", "class", "digit", "arr_1"),
}
_PART_NAMES = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}


def load(options: ArraysOptions, schema: Schema | None, inherited: Schema | None) -> FittedData:
    notes: list[str] = []
    main = open_arrays(options.path, "data.path")
    pairs = {}
    paths = {"train": options.path, **options.held_out_paths()}
    target_paths = {"train": options.target_path, **options.held_out_paths("target_path")}
    named = [part for part in paths if part not in SPLITS]
    parts = ("train", *(named or ["val"]), "test")
    if stray := [part for part in target_paths if part not in parts]:
        raise UsageError(f"{config_key(stray[0], 'target_path')}: data.val_path has no set of that name.")
    for part in parts:
        path, target_path, split = paths.get(part), target_paths.get(part), part.partition("/")[0]
        target_key = "data.target_path" if part == "train" else config_key(part, "target_path")
        arrays = open_arrays(path, config_key(part, "path")) if path and part != "train" else main
        if not path and _find_name(main, "input", options.input, split, strict=True) is None:
            continue
        where, strict = path or f"{options.path} ({part})", not path
        targets = open_arrays(target_path, target_key) if target_path else arrays
        if "" in targets and not target_path:
            raise UsageError(f"{target_key}: {path} holds only inputs. Name the .npy file of targets.")
        names = (
            _require(arrays, "input", options.input, split, where, strict),
            _require(targets, "target", options.target, split, target_path or where, strict and not target_path),
        )
        pairs[part] = where, arrays[names[0]], targets[names[1]]
        if len(main) > 2 and arrays is targets is main:
            notes.append(f"Of {options.path}'s arrays, {names[0]!r} and {names[1]!r} are read as the {part} rows.")
    _, inputs, targets = pairs["train"]
    kind = schema.target.kind if schema and schema.target else options.target_type or _target_type(targets)
    found = {part: _examples(*pair, kind) for part, pair in pairs.items()}
    shape = inputs.shape[1:]
    return load_examples(
        found,
        options,
        schema,
        inherited,
        notes,
        input_type=options.input_type or ("image" if is_image(shape) else "vector" if len(shape) < 2 else "raw"),
        target_name=options.target or "target",
        raw_target=kind in ("raw", "tensor"),
    )


def read(source: Any, schema: Schema, options: DataOptions, labelled: bool, warnings: list[str]) -> tuple[Split, Any]:
    """Rows from a NumPy file, a table with a column for each number, or Python."""
    assert schema.target is not None
    given = (options.input, options.target) if isinstance(options, ArraysOptions) else (None, None)
    shape, where, source_table, targets = schema.inputs[0].shape, str(source), None, None
    if not isinstance(source, str | os.PathLike):
        where, inputs = "The rows", as_array(source, shape)
    elif where.lower().endswith((".npy", ".npz")):
        arrays = open_arrays(where, "FILE")
        inputs = arrays[_require(arrays, "input", given[0], "test", where)]
        if labelled and "" in arrays:
            raise UsageError(f"{where} holds no targets. To evaluate, give an .npz file with inputs and targets.")
        targets = arrays[_require(arrays, "target", given[1], "test", where)] if labelled else None
    else:
        inputs, targets, source_table = _from_table(where, math.prod(shape), schema.target.name, labelled)
    return encode_examples(_examples(where, inputs, targets, schema.target.kind), schema, warnings), source_table


def as_array(rows: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Python rows as one array. A single example of `shape` becomes a batch of one."""

    def unwrap(value: Any) -> Any:
        if isinstance(value, Mapping):
            name = _find_name(value, "input", None, "test")
            return unwrap(list(value.values()) if name is None else value[name])
        if isinstance(value, torch.Tensor):
            return (value.float() if value.is_floating_point() else value).numpy(force=True)
        return [unwrap(item) for item in value] if isinstance(value, list | tuple) else value

    try:
        array = np.asarray(unwrap(rows))
    except ValueError as error:
        raise UsageError(f"The rows differ in shape. Each must be {list(shape)}.") from error
    return array[None] if array.size == math.prod(shape) and array.shape[:1] != (1,) else array


def _find_name(arrays: Mapping[str, Any], role: str, given: str | None, part: str, strict: bool = False) -> str | None:
    """The name of a split's input or target array, such as x_test or else x. `strict` accepts only the former."""
    wanted, part_name = "|".join([re.escape(given)] if given else _NAMES[role]), _PART_NAMES[part]
    if given and part != "train" and "train" in given:
        wanted += "|" + re.escape(given).replace("train", f"(?:{part_name})")
        if found := [name for name in arrays if name != given and re.fullmatch(wanted, name)]:
            return found[0]
    patterns = [f"(?:{wanted})_?(?:{part_name})|(?:{part_name})_?(?:{wanted})"] + ([] if strict else [f"{wanted}|"])
    return next((name for regex in patterns for name in arrays if re.fullmatch(regex, str(name), re.IGNORECASE)), None)


def _require(arrays: Mapping[str, Any], role: str, key: str | None, part: str, where: str, strict: bool = False) -> str:
    name = _find_name(arrays, role, key, part, strict)
    if name is not None:
        return name
    if key:
        raise UsageError(f"data.{role}: {where} has no array {key!r}. {suggest(key, arrays)}")
    raise UsageError(
        f"data.{role}: cannot tell which array of {where} is the {role}. Name one: {abbreviate([*arrays])}."
    )


def _target_type(targets: Any) -> str:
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
    return values.ndim == 2 and bool(((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all())


def _examples(where: str, inputs: Any, targets: Any, kind: str) -> Examples:
    if not inputs.shape or not all(inputs.shape) or inputs.dtype.kind not in "biuf":
        raise UsageError(f"{where}: expected rows of numbers, but got {inputs.dtype} of shape {list(inputs.shape)}.")
    if targets is None:
        return Examples(where, inputs)
    if targets.shape[:1] != inputs.shape[:1]:
        raise UsageError(f"{where}: has {inputs.shape[0]:,} rows of inputs, but targets of shape {[*targets.shape]}.")
    if kind != "category" and targets.dtype.kind not in "biuf":
        raise UsageError(f"data.target_type: the targets of {where} are {targets.dtype}, which must be a category.")
    return Examples(where, inputs, targets if kind in ("raw", "tensor") else _target_values(where, targets[:], kind))


def _target_values(where: str, values: np.ndarray, kind: str) -> TargetValues:
    values = values.reshape(len(values), -1)
    if values.dtype.kind == "f" and len(bad := np.flatnonzero(~np.isfinite(values).all(1))):
        problem = f"{len(bad):,} targets are NaN or infinite, first in row {bad[0]}"
        raise UsageError(f"{where}: {problem}. Remove those rows.")
    if kind == "number":
        return values
    if values.shape[1] > 1 and not _is_one_hot(values):
        raise UsageError(f"data.target_type: a category is one value a row, or one-hot, but not so in {where}.")
    return Labels.of(values.argmax(1) if values.shape[1] > 1 else values)


def _from_table(path: str, width: int, target: str, labelled: bool) -> tuple[np.ndarray, np.ndarray | None, Any]:
    from runner.datasets.readers.table import read_table
    from runner.datasets.readers.values import to_numbers

    table = read_table(path, as_text=True, where="FILE")
    names: Sequence[str] = table.arrow.column_names
    label = next((name for name in names if name.lower() in (target.lower(), *_NAMES["target"])), None)
    inputs = [name for name in names if len(names) == width or (name != label and name.lower() != "id")]
    if label is None and len(inputs) == width + 1 and not table.has_header:
        label = inputs.pop()
    if len(inputs) != width or (labelled and (label is None or label in inputs)):
        raise UsageError(
            f"{path} has {len(names)} columns. Expected {width} columns of numbers, "
            f"{'and' if labelled else 'perhaps with'} one named {target!r}."
        )
    numbers = np.stack([np.asarray(to_numbers(table, name)) for name in inputs], axis=1)
    if not labelled or label is None:
        return numbers, None, table.arrow
    try:
        return numbers, np.asarray(to_numbers(table, label)), table.arrow
    except UsageError:
        return numbers, table.arrow[label].to_numpy().astype(str), table.arrow
