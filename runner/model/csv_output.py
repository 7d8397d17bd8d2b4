"""CSV files that are safe to open in a spreadsheet."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from runner.atomic import replacing
from runner.text_tables import FORMULA, HARMLESS, NEEDS_QUOTES

_ROWS_PER_WRITE, _BYTES_PER_WRITE = 65_536, 1 << 25


def write_csv(path: Path, names: Sequence[str], columns: Sequence[pa.Array | pa.ChunkedArray]) -> None:
    """Write the file atomically. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = pa.table(list(columns), names=list(names))
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(_lines(pa.array([name]) for name in names))
        rows = min(_ROWS_PER_WRITE, 1 + len(table) * _BYTES_PER_WRITE // max(table.nbytes, 1))
        for batch in table.to_batches(rows):
            file.write(_lines(batch.columns))


def _lines(columns: Iterable[pa.Array]) -> pa.Buffer:
    lines = _join(pc.binary_join_element_wise(*map(_cells, columns), _text(",")), "\n")
    return pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), _text(""))[0].as_buffer()


def _cells(column: pa.Array) -> pa.Array:
    cells = column.cast(pa.large_string()).fill_null("")
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return cells
    formula = pc.and_not(pc.match_substring_regex(cells, FORMULA), pc.match_substring_regex(cells, HARMLESS))
    cells = pc.if_else(formula, _join("'", cells), cells)
    quoted = _join('"', pc.replace_substring(cells, '"', '""'), '"')
    return pc.if_else(pc.match_substring_regex(cells, NEEDS_QUOTES), quoted, cells)


def _join(*parts: str | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*(_text(part) if isinstance(part, str) else part for part in parts), _text(""))


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())
