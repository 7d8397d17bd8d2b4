"""The note on a table's likely codes for a missing value, with the override that makes them missing."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from runner.data.schema import abbreviate
from runner.datasets.readers.cells import Table, is_text
from runner.datasets.scaling import SAMPLE_SIZE
from runner.datasets.sentinels import describe_codes, find_codes
from runner.datasets.splits import sample
from runner.datasets.tabular.columns import as_floats, is_number, take
from runner.overrides import format_value


def find_missing_codes(table: Table, rows: np.ndarray, names: Sequence[str]) -> list[str]:
    """One note on the likely codes in these columns' sorted `rows`, or none."""
    rows, names = sample(rows, SAMPLE_SIZE), list(dict.fromkeys(names))
    found: dict[float, list[str]] = {}
    for name in names:
        for code in find_codes(_numbers(table.arrow[name], rows)):
            found.setdefault(code, []).append(repr(name))
    if not found:
        return []
    marks = format_value([*(table.options.missing or ()), *found])
    advice = f"It is read as a number. To read it as missing, add data.read.missing={marks} to the command."
    note = f"{table.path}: {describe_codes(found)} {advice}"
    others = [
        repr(name)
        for name in names
        if np.isin(_numbers(table.arrow[name], rows), [code for code in found if repr(name) not in found[code]]).any()
    ]
    if others:
        note += f" That also applies where it occurs in {abbreviate(others, 20)}."
    gaps = [repr(name) for name in names if is_text(table.arrow[name].type) and table.arrow[name].null_count]
    if gaps and table.options.missing is None:  # In a text column, the list replaces the usual words.
        note += f" If {abbreviate(gaps)} has a word for a missing value, such as NA, add that to the list too."
    return [note]


def _numbers(cells: pa.ChunkedArray, rows: np.ndarray) -> np.ndarray:
    """Empty unless all are numbers. A column that is declared a category has its numbers as text."""
    if is_number(cells.type) or is_text(cells.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return as_floats(take(cells, rows))
    return np.empty(0)
