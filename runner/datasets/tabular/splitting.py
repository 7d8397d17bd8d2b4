"""Splitting a table's rows: at random, by time or by group."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from runner.datasets.options import TableOptions
from runner.datasets.readers.cells import Table
from runner.datasets.splits import split_rows
from runner.datasets.tabular.columns import as_labels, check_cells, column_as, find_column, is_number, parse_column
from runner.datasets.tabular.target_columns import LabelledTable
from runner.datasets.targets import strata
from runner.errors import UsageError


def split_table(
    source: LabelledTable, options: TableOptions, predefined: Collection[str], notes: list[str], warnings: list[str]
) -> dict[str, np.ndarray]:
    table, rows, split = source.table, source.rows, options.split
    times = groups = None
    if split.time is not None:
        name = find_column(table, split.time, "data.split.time")
        values = _times(table, name)
        dated = np.asarray(values.is_valid()) | ~np.isin(np.arange(len(values)), rows)
        check_cells(table, name, pa.array(dated), "gives no time for data.split.time. Fill it in, or remove the row")
        times = np.asarray(values.take(rows))
        if form := _month_format(times):
            warnings.append(
                f"data.split.time: column {name!r} is sorted as numbers, which is wrong if it holds months. Then write "
                f"them as 1964-01 or, where the file has them as text, set data.read.date_order={form}"
            )
    if split.group is not None:
        name = find_column(table, split.group, "data.split.group")
        groups = np.unique(as_labels(column_as(table, name, "category"), []).codes[rows], return_inverse=True)[1]
        if empty := table.arrow[name].take(rows).null_count:
            notes.append(f"data.split.group: the {empty:,} rows without a {name!r} are one group, and stay together.")
    classes = strata(source.targets[rows])
    parts = split_rows(len(rows), split, notes, predefined, strata=classes, times=times, groups=groups)
    return {part: rows[found] for part, found in parts.items()}


def _times(table: Table, name: str) -> pa.ChunkedArray:
    if is_number(table.arrow[name].type):
        return table.arrow[name]
    try:
        return column_as(table, name, "date")
    except UsageError:
        # A column that is ignored or a category was read as text, and may hold numbers such as years.
        parse_column(parsed := replace(table, notes=[]), name)
        if not is_number(parsed.arrow[name].type):
            raise
        return parsed.arrow[name]


def _month_format(times: np.ndarray) -> str | None:
    """The format of numbers that may be months out of order: 01.1965 is less than 02.1964, and 1964.11 than 1964.2."""
    if times.dtype.kind != "f":
        return None
    whole, rest = np.divmod(np.unique(times), 1)
    rest = np.round(rest * 10_000, 2)
    if np.isin(whole, range(1, 13)).all() and np.isin(rest, range(1500, 2201)).all():
        return "%m.%Y" if (np.diff(rest) < 0).any() else None
    late, early = np.isin(rest, (1100, 1200)), np.isin(rest, range(2000, 10_000, 1000))
    are_months = np.isin(whole, range(1500, 2201)).all() and (late | early | (rest == 1000)).all()
    return "%Y.%m" if are_months and late.any() and early.any() else None
