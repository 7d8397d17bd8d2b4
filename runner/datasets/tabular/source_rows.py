"""A table's training rows as the file has them, before they are encoded. A sampler reads these."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from runner.datasets.readers.cells import Table, is_text
from runner.datasets.tabular.columns import column_as, find_column, parse_column
from runner.errors import UsageError


class TableRows:
    """An example is a dict of a row's cells, with None for an empty one. `unparsed` columns were read as text."""

    def __init__(self, table: Table, rows: np.ndarray, unparsed: Collection[str]) -> None:
        for name in unparsed:
            if is_text(table.arrow[name].type):
                with contextlib.suppress(UsageError):  # It may have been left out for its odd cells, and stays text.
                    parse_column(table, name)
        self._table = replace(table, arrow=table.arrow.take(rows), locate=lambda row: table.locate(int(rows[row])))

    def __len__(self) -> int:
        return len(self._table.arrow)

    def __getitem__(self, row: int) -> dict[str, Any]:
        arrow = self._table.arrow
        return {name: column[row].as_py() for name, column in zip(arrow.column_names, arrow.columns, strict=True)}

    def column(self, name: str | int, numeric: bool) -> list[Any]:
        name = find_column(self._table, name, "sampler.column")
        return (column_as(self._table, name, "number") if numeric else self._table.arrow[name]).to_pylist()

    def place(self, row: int) -> str:
        return f"{self._table.path}, {self._table.locate(row)},"
