"""A table's rows as the arrays of a batch, a block of rows at a time so that little memory is added."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import LEFT_OUT, TARGET, Column, Input, Schema, Split
from runner.data.workers import RANDOM_BITS
from runner.datasets.images.image_io import LazyImages
from runner.datasets.parts.files import split_glob
from runner.datasets.readers.cells import Table
from runner.datasets.tabular.columns import check_cells, column_as
from runner.datasets.tabular.fields import encode_field
from runner.datasets.tabular.tokenizer import encode_texts
from runner.datasets.transforms import SMALL_BYTES, DeviceTransform

NUMBERS, CATEGORIES = "numbers", "categories"
_BLOCK_VALUES = 1 << 21


def batch_keys(columns: Sequence[Column]) -> dict[str, str]:
    """The batch key of each column, should it need a separate one: its name, plus underscores if that is reserved."""
    names, keys = {column.name for column in columns}, {}
    for column in columns:
        key = column.name
        while key in (NUMBERS, CATEGORIES, TARGET, RANDOM_BITS) or (key != column.name and key in names):
            key += "_"
        keys[column.name] = key
    return keys


def column_values(table: Table, column: Column) -> pa.ChunkedArray:
    """The cells that a fitted column encodes, checked against what was fitted."""
    name, state = column.name, column.state
    if column.type == "vector" or (column.type == "raw" and "length" in state):
        values, width = column_as(table, name, "vector"), state.get("length") or len(state["center"])
        check_cells(table, name, pc.equal(pc.list_value_length(values), width), f"is not a list of {width} numbers")
    elif (column.type == "category" and "center" in state) or (column.type == "raw" and "whole" in state):
        values = column_as(table, name, "number")
    else:
        values = column_as(table, name, column.type)
    if state.get("whole"):
        check_cells(table, name, values.is_valid(), "cannot be passed on as a whole number")
    return values


def describe_inputs(table: Table, columns: Sequence[Column], vocabulary: Sequence[str]) -> tuple[Input, ...]:
    """The model's inputs for these columns. Their shapes are found by encoding one row."""
    keys, separate = batch_keys(columns), []
    sizes: list[int] = []
    spans: dict[str, dict[str, tuple[int, int]]] = {NUMBERS: {}, CATEGORIES: {}}
    width = 0
    for column in columns:
        key = keys[column.name]
        if column.type == "text":
            separate.append(Input(key, "text", (column.state["length"],), sizes=(len(vocabulary),)))
        elif column.type == "image":
            separate.append(Input(key, "image", tuple(column.state["shape"])))
        elif column.type != LEFT_OUT:
            row = encode_field(column, column_values(table, column)[:1].combine_chunks())
            if row.numbers is not None:
                spans[NUMBERS][column.name] = (width, width := width + row.numbers.shape[1])
            if row.codes is not None:
                spans[CATEGORIES][column.name] = (len(sizes), len(sizes) + 1)
                sizes.append(len(column.state["values"]) + 1)
            if row.separate is not None and row.separate.dtype != object:
                separate.append(Input(key, "tensor", row.separate.shape[1:], dtype=row.separate.dtype.name))
    numbers = Input(NUMBERS, "numbers", (width,), spans[NUMBERS])
    categories = Input(CATEGORIES, "categories", (len(sizes),), spans[CATEGORIES], tuple(sizes))
    return (*(spec for spec in (numbers, categories) if spec.columns), *separate)


def image_paths(table: Table, values: Any) -> list[str | None]:
    """A relative path starts at the table's folder or, if the first one is not there, at the working directory."""
    names = [name and name.replace("\\", "/") for name in values.to_pylist()]
    first, split = next(filter(None, names), ""), split_glob(table.path)
    folders = [split[0], split[0].parent] if split else [Path(table.path).expanduser().parent]
    folder = next((folder for folder in [*folders, Path()] if (folder / first).exists()), folders[0])
    return [str(folder / name) if name else None for name in names]


def encode_rows(table: Table, schema: Schema, parts: Mapping[str, np.ndarray]) -> dict[str, Split]:
    """Encode the inputs, but not the target, of each split. `parts` holds sorted row numbers."""
    keys = batch_keys(schema.columns)
    used = [(column, column_values(table, column)) for column in schema.used_columns]
    arrays: dict[str, dict[str, Any]] = {part: {} for part in parts}
    for start, stop, block in _blocks([pair for pair in used if pair[0].type != "image"], schema, keys):
        for part, rows in parts.items():
            low, high = np.searchsorted(rows, [start, stop])
            for key, values in block.items():
                if key not in arrays[part]:
                    small = values.dtype.kind == "i" and 8 * values[0].size * table.arrow.num_rows <= SMALL_BYTES
                    arrays[part][key] = np.empty((len(rows), *values.shape[1:]), np.int64 if small else values.dtype)
                arrays[part][key][low:high] = values.take(rows[low:high] - start, axis=0)
    images = {keys[column.name]: column.state for column, _ in used if column.type == "image"}
    splits = {}
    for part, rows in parts.items():
        narrow = tuple(key for key, array in arrays[part].items() if array.dtype in (np.int16, np.int32))
        for column, values in used:
            if column.type == "image":
                paths = image_paths(table, values.take(rows))
                arrays[part][keys[column.name]] = LazyImages.fitted(paths, column.state)
        splits[part] = Split(arrays[part], transform=DeviceTransform(narrow, images) if narrow or images else None)
    return splits


def _blocks(
    used: Sequence[tuple[Column, pa.ChunkedArray]], schema: Schema, keys: Mapping[str, str]
) -> Iterator[tuple[int, int, dict[str, np.ndarray]]]:
    vocabulary = pa.array(schema.vocabulary, pa.large_string())
    width = sum(math.prod(spec.shape) for spec in schema.inputs if spec.kind != "image")
    step = min(max(_BLOCK_VALUES // max(width, 1), 1024), 1 << 16)
    for start in range(0, len(used[0][1]) if used else 0, step):
        block, numbers, codes = {}, [], []
        for column, full in used:
            values = full.slice(start, step).combine_chunks()
            if column.type == "text":
                block[keys[column.name]] = encode_texts(values, vocabulary, column.state["length"])
                continue
            encoded = encode_field(column, values)
            if encoded.numbers is not None:
                numbers.append(encoded.numbers.T)
            if encoded.codes is not None:
                codes.append(encoded.codes[None])
            if encoded.separate is not None:
                block[keys[column.name]] = encoded.separate
        # Stacking columns as rows and transposing once is much faster than writing each with a stride.
        for key, chunks, dtype in ((NUMBERS, numbers, np.float32), (CATEGORIES, codes, np.int16)):
            if chunks:
                block[key] = np.ascontiguousarray(np.concatenate(chunks, dtype=dtype).T)
        yield start, start + step, block
