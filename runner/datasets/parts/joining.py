"""From the parts' cells to those that the readers would have found in one file."""

import contextlib
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.datasets.readers import delimited, grid, records
from runner.datasets.readers.values import Conventions, Table, as_strings, stays_text


def join(arrows: Collection[pa.Table], names: list[str]) -> pa.Table:
    """The rows of all, with null where one lacks a column."""
    parts = [(len(arrow), dict(zip(arrow.column_names, arrow.columns, strict=True))) for arrow in arrows]
    return pa.table([_join([(rows, columns.get(name)) for rows, columns in parts]) for name in names], names)


def _join(parts: Sequence[tuple[int, pa.ChunkedArray | None]]) -> pa.ChunkedArray:
    """One column, in a type that holds all its cells. A part in which it is all null has no say."""
    pieces = [pa.nulls(rows) if cells is None or cells.null_count == rows else cells for rows, cells in parts]
    if len({cells.type for cells in pieces} - {pa.null()}) > 1:
        pieces = [cells if cells.type == pa.null() else records.standard_column(cells) for cells in pieces]
    with contextlib.suppress(pa.ArrowException):
        return pa.concat_tables([pa.table([cells], [""]) for cells in pieces], promote_options="permissive")[0]
    return records.to_column([cell for cells in pieces for cell in cells.to_pylist()])


def drop_footers(table: Table, rows: list[int]) -> None:
    """Drop the rows that end parts as totals do, unless their word, such as "average", is a value elsewhere too."""
    is_data = np.zeros(len(table.arrow), bool)
    for cells in map(as_strings, table.arrow.columns) if rows else ():
        for word in set(filter(grid.TOTAL.fullmatch, cells.take(rows).drop_null().to_pylist())):
            same = np.asarray(pc.equal(cells, word).fill_null(False))
            is_data |= same & (same.sum() > same[rows].sum())
    grid.drop_rows(table, {grid.FOOTER: np.array([row for row in rows if not is_data[row]], int)})


def parse_floats(table: Table, as_text: Collection[str] | bool) -> None:
    """What Arrow does as it reads one CSV file: it parses all the columns that begin with plain floats, or none."""
    columns, names, na_values = table.arrow.columns, table.arrow.column_names, pa.array(delimited.na_values(table))
    floats = delimited.float_columns(grid.to_rows(table.arrow[:200]), stays_text(names, as_text), table)
    with contextlib.suppress(pa.ArrowInvalid):
        for index in floats:
            cells = as_strings(columns[index])
            columns[index] = pc.if_else(pc.is_in(cells, na_values), None, cells).cast(pa.float64())
        table.arrow, table.conventions = pa.table(columns, names), Conventions("." if floats else None)
