"""Noticing numbers that probably stand for a missing value, such as -999. No cell is changed."""

from collections.abc import Sequence

import numpy as np

from runner.data.schema import abbreviate
from runner.datasets.readers.values import Table
from runner.datasets.scaling import SAMPLE_SIZE
from runner.datasets.splits import sample
from runner.datasets.tabular.columns import floats, is_number, take
from runner.rundir.overrides import format_value

_MIN_CELLS, _MIN_SHARE = 3, 0.001
_MANY_VALUES = 20
"""A column with fewer distinct values may hold levels, such as 1, 10, 100 and 1000, whose gaps mean nothing."""


def find_missing_codes(table: Table, rows: np.ndarray, names: Sequence[str]) -> list[str]:
    """One note on the likely codes in these columns' sorted `rows`, or none. Columns of other types are skipped."""
    rows = sample(rows, SAMPLE_SIZE)
    names = [name for name in dict.fromkeys(names) if is_number(table.arrow[name].type)]
    found: dict[float, list[str]] = {}
    for name in names:
        values = floats(take(table.arrow[name], rows))
        values = np.sort(values[np.isfinite(values)])
        while code := _outermost_code(values, 1) or _outermost_code(-values[::-1], -1):
            found.setdefault(code, []).append(name)
            values = values[values != code]
    if not found:
        return []
    codes = [int(code) if code.is_integer() and abs(code) < 2**53 else code for code in found]
    places = "; ".join(f"{code} in {abbreviate(list(map(repr, found[code])), 20)}" for code in codes)
    marks = format_value([*(table.options.missing or ()), *codes])
    note = (
        f"{table.path}: a value that is frequent and far from the rest may be a code for a missing one: {places}. "
        f"It is read as a number. To read it as missing, add data.read.missing={marks} to the command."
    )
    others = [
        repr(name)
        for name in names
        if np.isin(floats(take(table.arrow[name], rows)), [code for code in found if name not in found[code]]).any()
    ]
    return [f"{note} That also applies where it occurs in {abbreviate(others, 20)}." if others else note]


def _outermost_code(values: np.ndarray, sign: int) -> float | None:
    """The code at the low end of `values`, which are the cells times `sign`, sorted. Zero is never a code."""
    frequent = max(_MIN_CELLS, int(_MIN_SHARE * len(values)))
    if len(values) < frequent:
        return None
    value = float(values[frequent - 1])  # A few stray cells may lie beyond the code.
    if np.count_nonzero(values == value) < frequent or len(rest := np.unique(values[values > value])) < 2:
        return None
    code, gap = sign * value, float(rest[0]) - value
    if code.is_integer() and (set(f"{abs(code):.0f}") == {"9"} or (sign > 0 and code < 0 <= rest[0])):
        # Nines and a lone negative number are usual codes, so it is enough that the nearest values lie much closer
        # together. At the top of a column that was clipped, they do not.
        steps = max(len(rest) // 10, 8)
        nearest = rest[: steps + 1]
        is_far = gap > steps * (nearest[-1] - nearest[0]) / (len(nearest) - 1)
    elif len(rest) >= _MANY_VALUES:
        is_far = gap > rest[-1] - rest[0]
    else:
        is_far = abs(code) / 20 > np.abs(rest).max()
    return code if is_far else None
