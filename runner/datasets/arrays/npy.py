"""`data=arrays`: finding inputs and targets in NumPy files, and in the arrays that a caller wants predicted."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runner.data.schema import SPLITS, FittedData, Schema, Split, abbreviate
from runner.datasets.arrays.examples import Examples, encode_examples, is_image, load_examples, sample_array
from runner.datasets.arrays.memory_map import open_arrays
from runner.datasets.arrays.target_arrays import choose_kinds, is_boolean_matrix, raw_target, read_targets
from runner.datasets.options import ArraysOptions, DataOptions, config_key, target_keys
from runner.datasets.sentinels import describe_codes, find_codes
from runner.datasets.split_names import SPLIT_NAMES
from runner.errors import UsageError, suggest

_NAMES = {
    "input": ("x", "input", "inputs", "image", "images", "features", "data", "arr_0"),
    "target": ("y", "target", "targets", "label", "labels", "class", "digit", "arr_1"),
}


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
            if target_path:
                notes.append(f"{target_key} is not read, since no {config_key(part, 'path')} gives its inputs.")
            continue
        where, strict = path or f"{options.path} ({part})", not path
        targets = open_arrays(target_path, target_key) if target_path else arrays
        if "" in targets and not target_path:
            raise UsageError(f"{target_key}: {path} holds only inputs. Name the .npy file of targets.")
        input_name = _require(arrays, "input", options.input, split, where, strict)
        names = _require_targets(targets, options, split, target_path or where, strict and not target_path)
        pairs[part] = where, arrays[input_name], {name: targets[found] for name, found in names.items()}
        if len(main) > 1 + len(names) and arrays is targets is main:
            read_names = f"{input_name!r} and {', '.join(map(repr, names.values()))}"
            notes.append(f"Of {options.path}'s arrays, {read_names} are read as the {part} rows.")
    _, inputs, targets = pairs["train"]
    fitted = schema.target if schema else None
    kinds: list[str] = [part.kind for part in fitted.each()] if fitted else choose_kinds(targets, options, notes)
    found = {part: _examples(*pair, kinds) for part, pair in pairs.items()}
    shape = inputs.shape[1:]
    input_type = options.input_type or ("image" if is_image(shape) else "vector" if len(shape) < 2 else "raw")
    is_tensor = kinds[0] in ("raw", "tensor")
    if schema is None:
        for where, input_array, target_arrays in pairs.values():
            if input_type == "vector":
                notes += _note_codes(where, {"the inputs": input_array}, "To read it as missing, save it as NaN.")
            if not is_tensor:
                labelled = {f"the target {name!r}".removesuffix(" 'target'"): y for name, y in target_arrays.items()}
                notes += _note_codes(where, labelled, "To leave those rows out, save the arrays without them.")
    return load_examples(
        found,
        options,
        schema,
        inherited,
        notes,
        input_type=input_type,
        target_name=next(iter(targets)),
        target=fitted or raw_target(targets, kinds, options, notes),
        # Release 1 did not stratify by a matrix of booleans, and its runs keep their splits.
        stratify=not is_tensor and not is_boolean_matrix(targets, kinds),
    )


def read(source: Any, schema: Schema, options: DataOptions, labelled: bool, warnings: list[str]) -> tuple[Split, Any]:
    examples, source_table = read_examples(source, schema, options, labelled)
    return encode_examples(examples, schema, warnings), source_table


def read_examples(source: Any, schema: Schema, options: DataOptions, labelled: bool) -> tuple[Examples, Any]:
    """Rows from a NumPy file, a table with a column for each number, or Python."""
    assert schema.target is not None
    given = options.input if isinstance(options, ArraysOptions) else None
    shape, where, source_table = schema.inputs[0].shape, str(source), None
    targets: dict[str, Any] = {}
    if not isinstance(source, str | os.PathLike):
        where, inputs = "The rows", as_array(source, shape)
    elif where.lower().endswith((".npy", ".npz")):
        arrays = open_arrays(where, "FILE")
        inputs = arrays[_require(arrays, "input", given, "test", where)]
        if labelled and "" in arrays:
            raise UsageError(f"{where} holds no targets. To evaluate, give an .npz file with inputs and targets.")
        if labelled:
            targets = {name: arrays[found] for name, found in _require_targets(arrays, options, "test", where).items()}
    else:
        inputs, targets, source_table = _from_table(where, math.prod(shape), schema.target.sources, labelled)
    return _examples(where, inputs, targets, [part.kind for part in schema.target.each()]), source_table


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
    wanted, part_name = "|".join([re.escape(given)] if given else _NAMES[role]), "|".join(SPLIT_NAMES[part])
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


def _require_targets(
    arrays: Mapping[str, Any], options: DataOptions, part: str, where: str, strict: bool = False
) -> dict[str, str]:
    """By each target's name, the array that holds it in this split."""
    given = target_keys(options.target).values() if isinstance(options, ArraysOptions) else [None]
    if len(given) > 1 and "" in arrays:
        raise UsageError(f"data.target: {where} is one array, so it has no names. Leave this out to predict all of it.")
    return {name or "target": _require(arrays, "target", name, part, where, strict) for name in given}


def _examples(where: str, inputs: Any, targets: Mapping[str, Any], kinds: list[str]) -> Examples:
    if not inputs.shape or not all(inputs.shape) or inputs.dtype.kind not in "biuf":
        raise UsageError(f"{where}: expected rows of numbers, but got {inputs.dtype} of shape {list(inputs.shape)}.")
    return Examples(where, inputs, read_targets(where, targets, kinds, inputs.shape[0]) if targets else None)


def _note_codes(where: str, arrays: Mapping[str, Any], advice: str) -> list[str]:
    """One note on the likely codes for a missing value in the columns of these arrays, or none."""
    found: dict[float, list[str]] = {}
    for name, array in arrays.items():
        if array.dtype.kind in "iuf" and (width := math.prod(array.shape[1:])):
            sampled = sample_array(array, np.arange(array.shape[0]))
            for index, column in enumerate(sampled.reshape(len(sampled), width).T):
                for code in find_codes(column):
                    found.setdefault(code, []).append(f"column {index} of {name}" if width > 1 else name)
    return [f"{where}: {describe_codes(found)} It is left as it is. {advice}"] if found else []


def _from_table(
    path: str, width: int, targets: Sequence[str], labelled: bool
) -> tuple[np.ndarray, dict[str, Any], Any]:
    from runner.datasets.readers.table import read_table
    from runner.datasets.readers.values import to_numbers

    def values(name: str) -> np.ndarray:
        try:
            return np.asarray(to_numbers(table, name))
        except UsageError:
            return table.arrow[name].to_numpy().astype(str)

    table = read_table(path, as_text=True, where="FILE")
    names: Sequence[str] = table.arrow.column_names
    usual = _NAMES["target"] if len(targets) == 1 else ()
    labels = [next((name for name in names if name.lower() in (target.lower(), *usual)), "") for target in targets]
    inputs = [name for name in names if len(names) == width or (name not in labels and name.lower() != "id")]
    if not any(labels) and len(inputs) == width + len(targets) and not table.has_header:
        inputs, labels = inputs[:width], inputs[width:]
    if len(inputs) != width or (labelled and not all(label and label not in inputs for label in labels)):
        raise UsageError(
            f"{path} has {len(names)} columns. Expected {width} columns of numbers, "
            f"{'and' if labelled else 'perhaps with'} one named {' and one named '.join(map(repr, targets))}."
        )
    numbers = np.stack([np.asarray(to_numbers(table, name)) for name in inputs], axis=1)
    return numbers, dict(zip(targets, map(values, labels), strict=True)) if labelled else {}, table.arrow
