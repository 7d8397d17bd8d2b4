"""Rows that come with names and types: JSON, JSON Lines, Parquet and Python objects."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.datasets.readers.cells import Table, to_text
from runner.datasets.readers.dates import TIMESTAMP
from runner.datasets.readers.grid import check_width
from runner.errors import UsageError

MAX_NESTING = 64

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_GAP = re.compile(r"[\s\ufeff]*(?:(?:,|(?:#|//|```).*)[\s\ufeff]*)*")


def read_json(data: bytes, table: Table) -> None:
    """Fill `table` from objects one to a line, or from an array of them."""
    table.format = "JSON"
    if _depth(data) > MAX_NESTING and _depth(re.sub(rb'"(?:[^"\\\n]++|\\.)*+"?', b"", data)) > MAX_NESTING:
        raise UsageError(f"{table.path} nests deeper than the limit of {MAX_NESTING} levels. Flatten its values.")
    if (arrow := _read_regular_lines(data)) is not None:
        table.arrow, table.locate = arrow, lambda row: f"line {row + 1}"
        return
    text, decoder, rows, lines = data.decode(), json.JSONDecoder(strict=False), [], []
    offset, line, counted = 0, 1, 0
    while (gap := _GAP.match(text, offset)) and (offset := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, offset), offset
        if gap[0].strip(", \t\n\ufeff"):
            table.notes.append(f"Skipped a comment above line {line}.")
        try:
            row, offset = decoder.raw_decode(text, offset)
        except ValueError as error:
            where = f"line {getattr(error, 'lineno', line)}, column {getattr(error, 'colno', 1)}"
            cause = getattr(error, "msg", "a number is too long")
            raise UsageError(f"{table.path}, {where}: not valid JSON ({cause}). Correct or remove the row.") from None
        rows.append(row)
        lines.append(line)
    table.locate = lambda row: f"line {lines[row]}"
    if len(rows) == 1 and not (table.is_part and re.fullmatch(r"\{.*+\s*", text)):  # A part may have just one line.
        table.locate = lambda row: f"row {row + 1}"
        rows = _unwrap(rows[0], table)
    table.arrow = from_python(rows, table)


def read_parquet(data: bytes, table: Table) -> None:
    import pyarrow.parquet

    table.format = "Parquet"
    try:
        table.arrow = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{table.path} is a damaged Parquet file ({error}). Copy or write it again.") from None
    if index := [name for name in table.arrow.column_names if name.startswith("__index_level_")]:
        table.arrow = table.arrow.drop_columns(index)
        table.notes.append("Left out the index that pandas stored.")


def from_python(rows: Any, table: Table) -> pa.Table:
    """A list of dicts, one dict, a dict of columns, an Arrow table or a DataFrame."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return pa.table(rows)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        rows = {name: cells.astype(object).where(cells.notna(), None).tolist() for name, cells in rows.items()}
    if isinstance(rows, Mapping) and not (rows and all(map(_is_sequence, rows.values()))):
        rows = [rows]
    if isinstance(rows, Mapping):
        if len({len(cells) for cells in rows.values()}) > 1:
            sizes = ", ".join(f"{name!r} has {len(cells)}" for name, cells in itertools.islice(rows.items(), 12))
            raise UsageError(f"{table.path}: the columns differ in length ({sizes}). Put a single row in a list.")
        columns = rows
    elif _is_sequence(rows):
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UsageError(
                    f"{table.path}, {table.locate(index)}: expected names with values, as in "
                    f'{{"age": 31}}, but got {repr(row)[:60]}.'
                )
        names = dict.fromkeys(name for row in rows for name in row)
        check_width(len(names), table.path)
        columns = {name: [row.get(name) for row in rows] for name in names}
    else:
        raise UsageError(f"{table.path}: expected a list of dicts, a dict or a table, but got {type(rows).__name__}.")
    return pa.table([to_column(cells) for cells in columns.values()], [str(name) for name in columns])


def standardise(arrow: pa.Table) -> pa.Table:
    """Nested objects become columns such as `user.age`, and each family of types becomes one type."""
    while any(pa.types.is_struct(kind) for kind in arrow.schema.types):
        arrow = arrow.flatten()
    return pa.table([standard_column(cells) for cells in arrow.columns], arrow.column_names)


def standard_column(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    kind, types = cells.type, pa.types
    if types.is_dictionary(kind):
        values = pa.large_string() if kind.value_type == pa.string() else kind.value_type  # Repeats may add up.
        return standard_column(cells.cast(pa.dictionary(kind.index_type, values)).cast(values))
    if types.is_integer(kind):
        too_big = kind == pa.uint64() and (pc.max(cells).as_py() or 0) >= 2**63
        return cells.cast(pa.string() if too_big else pa.int64())
    if types.is_floating(kind):
        return cells.cast(pa.float64())
    if types.is_timestamp(kind) or types.is_date(kind):
        return cells.cast(TIMESTAMP, safe=False)
    if types.is_duration(kind):
        return pc.divide(cells.cast(pa.duration("us"), safe=False).cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
    if types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return cells.cast(pa.list_(kind.value_type))
    if types.is_boolean(kind) or types.is_nested(kind):
        return cells
    try:
        return to_text(cells)
    except pa.ArrowException:  # bytes that are no text, and extension types
        return pa.chunked_array([[cell if cell is None else str(cell) for cell in cells.to_pylist()]], pa.string())


def _read_regular_lines(data: bytes) -> pa.Table | None:
    """The fast path, for a file with one object per line and one type per key. Returns None for any other."""
    import pyarrow.json

    lines = data.count(b"\n") + (not data.endswith(b"\n"))
    if lines < 2 or not data.startswith(b"{") or re.search(rb"\n[^{]", data):
        return None
    try:
        arrow = pyarrow.json.read_json(pa.BufferReader(data))
        # Arrow takes some strings for timestamps, and the text would be lost.
        if dated := [(field.name, pa.string()) for field in arrow.schema if pa.types.is_timestamp(field.type)]:
            options = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dated))
            arrow = pyarrow.json.read_json(pa.BufferReader(data), parse_options=options).select(arrow.column_names)
    except pa.ArrowException:
        return None
    floats = [cells for cells in standardise(arrow).columns if cells.type == pa.float64()]
    rounded = any((pc.max(pc.abs(cells)).as_py() or 0) >= 2**63 for cells in floats)  # Integers beyond int64.
    return None if rounded or len(arrow) != lines else arrow


def _depth(data: bytes) -> int:
    brackets = np.frombuffer(data.translate(None, _NOT_BRACKETS), np.uint8)
    return int(np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1).cumsum().max(initial=0))


def _unwrap(document: Any, table: Table) -> Any:
    """The rows of a JSON document, which an export often puts under a key such as "data"."""
    if not isinstance(document, dict):
        return document
    keys = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(keys) == 1:
        table.notes.append(f"The rows are those under the key {keys[0]!r}.")
        return document[keys[0]]
    return document


def _is_sequence(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or (
        isinstance(value, Sequence | pa.Array | pa.ChunkedArray) and not isinstance(value, str | bytes)
    )


def to_column(cells: Any) -> pa.Array:
    """Cells of one type keep it. A mixture becomes strings, to be typed as a file's are."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
    cells = [None if isinstance(cell, float) and cell != cell else cell for cell in cells]
    kinds = {type(cell) for cell in cells if cell is not None}
    if len(kinds) <= 1 or kinds <= {int, float} or kinds <= {list, tuple}:
        try:
            return pa.array(cells)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    texts = [json.dumps(cell, default=str) if isinstance(cell, list | dict) else cell for cell in cells]
    # JSON can hold a lone surrogate, which UTF-8 cannot encode.
    return pa.array([text if text is None else str(text).encode(errors="replace") for text in texts], pa.string())
