"""Splits from one array of inputs and one of targets. The digits, NumPy files and image folders share this code."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.data.schema import SPLITS, TARGET, Column, FittedData, Input, Schema, Split, Target, held_out
from runner.datasets.arrays.memory_map import RowView
from runner.datasets.images import conversion
from runner.datasets.images.image_io import LazyImages
from runner.datasets.options import ArraysOptions, AugmentOptions, DigitsOptions, ImagesOptions
from runner.datasets.scaling import SAMPLE_SIZE, fit_scale, scale
from runner.datasets.splits import sample, split_rows
from runner.datasets.targets import TargetValues, encode_target, fit_target, strata
from runner.datasets.transforms import SMALL_BYTES, DeviceTransform, fit_pixels
from runner.errors import UsageError

_SAMPLE_VALUES = 1 << 22


@dataclass(frozen=True)
class Examples:
    """The inputs and targets of one file or folder. `inputs` has `shape` and `dtype`, and is indexed by row numbers."""

    where: str
    inputs: Any
    targets: TargetValues | None = None


def load_examples(
    examples: Mapping[str, Examples],
    options: ArraysOptions | DigitsOptions | ImagesOptions,
    schema: Schema | None,
    inherited: Schema | None,
    notes: list[str],
    *,
    input_type: str = "image",
    target_name: str = "label",
    target: Target | None = None,
    stratify: bool = True,
) -> FittedData:
    """Split, fit and encode. `examples` has the training examples, and those of any split with its own file.

    Unless `target` is given, one called `target_name` is fitted.
    """
    main, augment = examples["train"], options.augment
    assert main.targets is not None
    warnings: list[str] = []
    classes = strata(main.targets) if stratify else None
    rows = split_rows(main.inputs.shape[0], options.split, notes, examples, strata=classes)
    if schema is None:
        column = _fit(main, rows["train"], input_type, inherited)
        if (ranges := conversion.stored_ranges(column.state)) and not isinstance(main.inputs, LazyImages):
            notes.append(
                f"{main.where} mostly holds {conversion.describe_ranges(ranges)}. They are scaled by that range, and "
                "values beyond it by a logarithm, since standardizing alone would hide their content."
            )
        if inherited and column in inherited.columns:
            warnings += _check_units(main, column)
        target = target or fit_target(target_name, main.targets[rows["train"]], inherited, notes)
        schema = Schema((_input(column, main),), target, (column,))
    if augment != AugmentOptions() and schema.columns[0].type != "image":
        raise UsageError(f"data.augment: crops and flips images, but {main.where} is read as {schema.columns[0].type}.")
    augments = {"train": augment}
    splits = {
        part: encode_examples(examples.get(part, main), schema, warnings, rows.get(part), augments.get(part))
        for part in ("train", "val", *sorted(examples.keys() - set(SPLITS)), "test")
        if part in rows or part in examples
    }
    return FittedData(schema, splits["train"], *held_out(splits), notes, warnings)


def encode_examples(
    examples: Examples,
    schema: Schema,
    warnings: list[str],
    rows: np.ndarray | None = None,
    augment: AugmentOptions | None = None,
) -> Split:
    column, key = schema.columns[0], schema.inputs[0].key
    is_whole_file = rows is None
    rows = np.arange(examples.inputs.shape[0]) if rows is None else rows
    inputs: Any
    if isinstance(examples.inputs, LazyImages):
        inputs = RowView(LazyImages.fitted(examples.inputs.sources, column.state), rows, np.asarray)
    else:
        inputs = RowView(examples.inputs, rows, functools.partial(_convert, column, examples.where))
        if is_whole_file:
            warnings += _check_units(examples, column)
    transform = None
    if column.type == "image":
        transform = DeviceTransform(images={key: column.state}, augment=augment or AugmentOptions())
    if 4 * math.prod(inputs.shape) <= SMALL_BYTES:
        inputs = inputs[:]
        if transform and transform.augment == AugmentOptions():
            inputs, transform = transform({key: torch.from_numpy(inputs)}, torch.zeros(0))[key].numpy(), None
    columns = {key: inputs}
    if schema.target and examples.targets is not None:
        if schema.target.kind != "tensor":
            columns[TARGET] = encode_target(schema.target, examples.targets[rows], examples.where, warnings)
        else:
            columns[TARGET] = RowView(examples.targets, rows, _to_model_dtype)
    return Split(columns, transform=transform)


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether a row of this shape is a greyscale image, or one with up to four channels first or last."""
    return (len(shape) == 2 and min(shape) > 1) or (len(shape) == 3 and min(shape[0], shape[2]) <= 4)


def sample_array(array: Any, rows: np.ndarray) -> np.ndarray:
    """Enough of these rows for statistics. The wider a row is, the fewer are read."""
    return array[sample(rows, min(SAMPLE_SIZE, max(_SAMPLE_VALUES // math.prod(array.shape[1:]), 16)))]


def _fit(examples: Examples, rows: np.ndarray, kind: str, inherited: Schema | None) -> Column:
    shape = examples.inputs.shape[1:]
    sampled = sample_array(examples.inputs, rows)
    if kind == "image":
        if len(shape) not in (2, 3):
            raise UsageError(f"data.input_type: rows of shape {list(shape)} in {examples.where} are not images.")
        return _fit_image(examples, _channels_first(sampled), inherited.column("image") if inherited else None)
    if kind == "vector":
        state = fit_scale(sampled.reshape(len(sampled), -1)) | {"shape": [math.prod(shape)]}
        column = Column("input", kind, f"{math.prod(shape)} numbers", state)
    else:
        column = Column("input", kind, f"{_to_model_dtype(sampled).dtype} {list(shape)}", {"shape": list(shape)})
    old = inherited.column(column.name) if inherited else None
    return old if old and old.type == kind and old.state["shape"] == column.state["shape"] else column


def _fit_image(examples: Examples, images: np.ndarray, old: Column | None) -> Column:
    old_ranges = conversion.stored_ranges(old.state) if old else None
    if isinstance(examples.inputs, LazyImages):
        ranges = examples.inputs.ranges
    else:
        is_needed = conversion.array_needs_ranges(_check_finite(images, examples.where))
        sampled = images[sample(np.arange(len(images)), conversion.SAMPLE_IMAGES)]
        ranges = conversion.choose_ranges(map(conversion.Levels.of, sampled), is_needed, old)
        images = conversion.scale_pixels(images, ranges) if ranges else images
    column = fit_pixels("image", images, ranges)
    fits = old and old.type == "image" and old.state["shape"] == column.state["shape"] and old_ranges == ranges
    return old if old and fits else column


def _check_units(examples: Examples, column: Column) -> list[str]:
    """A warning if an array's images are unlike those that the column was fitted to. `LazyImages` checks its own."""
    if column.type != "image" or isinstance(examples.inputs, LazyImages):
        return []
    images = examples.inputs[sample(np.arange(examples.inputs.shape[0]), 16)]
    problem = conversion.find_array_problem(images, column.state)
    return [f"{examples.where}: an image {problem}"] if problem else []


def _input(column: Column, examples: Examples) -> Input:
    shape = tuple(column.state["shape"])
    if column.type == "vector":
        return Input("numbers", "numbers", shape, {column.name: (0, shape[0])})
    if column.type == "image":
        return Input("image", "image", shape)
    return Input("input", "tensor", shape, dtype=_to_model_dtype(np.empty(0, examples.inputs.dtype)).dtype.name)


def _convert(column: Column, where: str, rows: np.ndarray) -> np.ndarray:
    """Rows as they are stored on the device."""
    given, shape = rows.shape[1:], tuple(column.state["shape"])
    if column.type == "image" and rows.ndim > 2 and given != shape:
        rows = _channels_first(rows)
    elif column.type != "raw" and math.prod(given) == math.prod(shape) and 1 in (len(shape), len(given)):
        rows = rows.reshape(len(rows), *shape)
    if rows.shape[1:] != shape:
        raise UsageError(f"{where}: each row has shape {list(given)}, but the model takes {list(shape)}.")
    if column.type == "vector":
        return scale(rows, column.state)
    if ranges := conversion.stored_ranges(column.state):
        rows = conversion.scale_pixels(rows, ranges)
    elif column.type == "image" and rows.dtype != np.uint8:
        rows = _check_finite(rows.astype(np.float32), where)
    return np.ascontiguousarray(rows) if column.type == "image" else _to_model_dtype(rows)


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    return np.moveaxis(images, -1, 1) if images.shape[-1] < images.shape[1] else images


def _check_finite(images: np.ndarray, where: str) -> np.ndarray:
    if not np.isfinite(images).all():
        raise UsageError(f"{where}: some pixels are NaN or infinite. Fill them in, or set data.input_type=vector.")
    return images


def _to_model_dtype(values: np.ndarray) -> np.ndarray:
    """As float32, bool or int64, which layers and losses take on every device."""
    return np.ascontiguousarray(values, {"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))
