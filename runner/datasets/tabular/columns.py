"""Finding a table's column, and converting it to what a field type needs, whichever type the file gave it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.datasets.labels import Labels, to_label
from runner.datasets.options import ColumnName
from runner.datasets.readers.cells import Table, as_strings, is_text, to_text
from runner.datasets.readers.values import to_dates, to_numbers, type_columns
from runner.errors import UsageError, suggest

_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")
BOOLEAN_WORDS = pa.array(_TRUE + _FALSE)
_ITEM = r"(?:[-+]?\d+\.?\d*(?:e[-+]\d+)?|nan|NaN)"
_PRINTED_ARRAY = rf"^\[ *{_ITEM}(?:(?:\s*,\s*|\s+){_ITEM})* *\]$"


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def find_column(table: Table, column: ColumnName, key: str) -> str:
    """The name of a column that the config's `key` gives by name or by position."""
    names = table.arrow.column_names
    if isinstance(column, int) and str(column) not in names and -len(names) <= column < len(names):
        return str(names[column])
    if str(column) in names:
        return str(column)
    hint = f"It has {len(names)} columns." if isinstance(column, int) else suggest(column, names)
    if not table.has_header:
        cause = "is an ARFF file" if table.format == "ARFF" else "was read as having no header (data.read.header)"
        hint += f" It {cause}, so columns go by position: -1 is the last."
    raise UsageError(f"{key}: {table.path} has no column {column!r}. {hint}")


def parse_column(table: Table, name: str) -> None:
    """Give a column that was read as text the type that its cells have, in place."""
    index = table.arrow.column_names.index(name)
    alone = replace(table, arrow=table.arrow.select([name]), numeric={0} if index in table.numeric else set())
    table.arrow = table.arrow.set_column(index, name, type_columns(alone, (), table.conventions).arrow[name])


def column_as(table: Table, name: str, kind: str) -> pa.ChunkedArray:
    """The column as `kind` needs it, or an error that names the first cell that does not fit."""
    values = table.arrow[name]
    if kind == "number":
        numeric = is_number(values.type) or pa.types.is_boolean(values.type)
        return values if numeric else to_numbers(table, name)
    if kind == "date":
        return to_dates(table, name)
    if kind == "vector":
        return _vectors(table, name)
    if kind in ("category", "boolean", "text", "image") and pa.types.is_list(values.type):
        values = as_strings(values)
    if kind == "boolean" and not pa.types.is_boolean(values.type):
        words = pc.utf8_lower(canonical(values))
        valid = pc.or_(pc.is_in(words, BOOLEAN_WORDS), words.is_null())
        problem = "is neither true nor false. Correct it, or make the column a category in data.fields"
        check_cells(table, name, valid, problem)
        return pc.if_else(words.is_null(), None, pc.is_in(words, pa.array(_TRUE)))
    return as_strings(values) if kind in ("text", "image") and not is_text(values.type) else values


def check_cells(table: Table, name: str, valid: Any, problem: str) -> None:
    """Raise a UsageError that names the first row where `valid` is false."""
    if (row := pc.index(valid, False).as_py()) >= 0:
        value = table.arrow[name][row].as_py()
        shown = "an empty cell" if value is None else f"{value!r:.60}"
        raise UsageError(f"{table.place(row, name)}: {shown} {problem}.")


def take(values: pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    """The cells of sorted rows."""
    return values.take(rows).combine_chunks()


def as_floats(values: Any) -> np.ndarray:
    """NaN where a value is missing."""
    return np.asarray(values.cast(pa.float64(), safe=False))


def canonical(values: Any) -> Any:
    """Each value as a canonical string, so that 1, 1.0 and "1" are the same category, as are True and "TRUE"."""
    if pa.types.is_floating(values.type):
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        return pc.if_else(whole, values.cast(pa.int64(), safe=False).cast(pa.string()), values.cast(pa.string()))
    if pa.types.is_timestamp(values.type):
        return pc.replace_substring_regex(values.cast(pa.string()), r"( 00:00:00)?(\.0+)?Z?$", "", max_replacements=1)
    words = pc.replace_substring_regex(
        values if is_text(values.type) else values.cast(pa.string()), r"^(-?\d+)\.0+$", r"\1"
    )
    lower = pc.ascii_lower(words)
    return pc.if_else(pc.is_in(lower, pa.array(["true", "false"], pa.string())), lower, words)


def factorize(values: Any) -> tuple[np.ndarray, pa.Array]:
    """Each row's code, and the canonical string of each code. The last code stands for a missing value."""
    encoded = pc.dictionary_encode(values)
    encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
    names = pa.concat_arrays([names := canonical(encoded.dictionary), pa.nulls(1, names.type)])
    return encoded.indices.fill_null(len(names) - 1).to_numpy(), names


def as_labels(values: Any, renames: list[tuple[Any, Any]]) -> Labels:
    """Labels numbered in sorted order, so that a split does not depend on the file's format. A null becomes ""."""
    codes, names = factorize(values)
    olds = canonical(pa.array([to_label(old) for old, _ in renames], pa.string())).to_pylist()
    mapping = dict(zip(olds, (to_label(new) for _, new in renames), strict=True))
    renamed = np.array([mapping.get(name, name) for name in names.fill_null("").to_pylist()], object)
    ordered, positions = np.unique(renamed, return_inverse=True)
    return Labels(positions.astype(np.int32)[codes], ordered.tolist())


def are_printed_vectors(values: pa.ChunkedArray) -> bool:
    """Whether a column of text holds equally long arrays as NumPy prints them, with padding or with nan."""
    for cells in values[:100], values:  # The first are tried alone, to fail quickly.
        if pc.all(pc.match_substring_regex(cells, _PRINTED_ARRAY)).as_py() is False:
            return False
    return bool(pc.count_distinct(pc.count_substring_regex(values, _ITEM)).as_py() == 1)


def _vectors(table: Table, name: str) -> pa.ChunkedArray:
    values = table.arrow[name]
    try:
        if not pa.types.is_list(values.type):
            items = pc.utf8_trim(to_text(values), "[]() ")
            values = pc.split_pattern_regex(pc.if_else(pc.equal(items, ""), None, items), r"[\s,;]+")
        return values.cast(pa.list_(pa.float64()), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UsageError(f"{table.path}: column {name!r} does not hold lists of numbers: {error}.") from error


def as_matrix(values: pa.Array, width: int) -> np.ndarray:
    """Equally long lists as rows, with NaN for a missing one."""
    rows = np.full((len(values), width), np.nan)
    rows[np.asarray(values.is_valid())] = as_floats(values.flatten()).reshape(-1, width)
    return rows
