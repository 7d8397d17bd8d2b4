"""Noticing numbers that are probably codes for a missing value, such as -999. No value is changed."""

from collections.abc import Mapping, Sequence

import numpy as np

from runner.data.schema import abbreviate

_MIN_CELLS, _MIN_SHARE = 3, 0.001
_MANY_VALUES = 20
"""A column with fewer distinct values may hold levels, such as 1, 10, 100 and 1000, whose gaps mean nothing."""
_MAX_NEIGHBOURS = 3
"""Surveys have several codes side by side, such as 97, 98 and 99."""


def find_codes(column: np.ndarray) -> list[float]:
    """The values that are frequent and far from the rest, at either end of a column. Whole ones are ints."""
    values, counts = np.unique(column[np.isfinite(column)].astype(np.float64), return_counts=True)
    is_frequent = counts >= max(_MIN_CELLS, int(_MIN_SHARE * counts.sum()))
    codes: list[float] = []
    while found := _codes_at_start(values, is_frequent) or _codes_at_start(values[::-1], is_frequent[::-1]):
        codes += found
        is_left = ~np.isin(values, found)
        values, is_frequent = values[is_left], is_frequent[is_left]
    return [int(code) if code.is_integer() and abs(code) < 2**53 else code for code in codes]


def describe_codes(places: Mapping[float, Sequence[str]]) -> str:
    listed = "; ".join(f"{code} in {abbreviate(names, 20)}" for code, names in places.items())
    return f"a value that is frequent and far from the rest may be a code for a missing one: {listed}."


def _codes_at_start(values: np.ndarray, is_frequent: np.ndarray) -> list[float]:
    """`values` are a column's distinct values, rising or falling."""
    if not is_frequent[:_MIN_CELLS].any():  # One or two stray values may lie beyond a code.
        return []
    start = int(is_frequent.argmax())
    code = float(values[start])
    for stop in range(start + 1, start + 1 + (_MAX_NEIGHBOURS if _is_nines(code) else 1)):
        rest = values[stop:]
        if len(rest) < 2 or not is_frequent[stop - 1] or (last := float(values[stop - 1])) == 0:
            break
        gap = abs(float(rest[0]) - last)
        if gap > abs(last - code) and _is_far(code, gap, rest):
            return list(values[start:stop].tolist())
    return []


def _is_far(code: float, gap: float, rest: np.ndarray) -> bool:
    """The more a value looks like a code, the smaller the gap to the `rest` that it needs."""
    is_nines, is_lone_negative = _is_nines(code), code < 0 <= rest.min()
    if is_lone_negative and ((is_nines and gap > 2) or (code <= -99 and len(rest) >= _MANY_VALUES)):
        return True
    if is_nines or (is_lone_negative and code.is_integer()):
        # The nearest values must lie much closer together. At the top of a column that was clipped, they do not.
        steps = max(len(rest) // 10, 8)
        return bool(gap > steps * np.abs(np.diff(rest[: steps + 1])).mean())
    if abs(code) < 9 or round(code, 2) != code:  # Nobody chooses 1.0 or -18.420681 as a code.
        return False
    if len(rest) >= _MANY_VALUES:
        return gap > abs(float(rest[-1]) - float(rest[0]))
    return bool(abs(code) / 20 > np.abs(rest).max())


def _is_nines(value: float) -> bool:
    """As -9, 999 and 99.9 are, even if float32 has rounded them."""
    return set(f"{abs(value):{'.0f' if value.is_integer() else '.7g'}}") <= {"9", "."}
