"""Dates and times as people write them. Each function takes a whole column of trimmed strings."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TIMESTAMP = pa.timestamp("us")

_MONTHS = "january february march april may june july august september october november december"
_NUMBER_OF = {name[:end]: n for n, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_MONTH = "|".join(_NUMBER_OF)
_PARTS = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>\d{{4}}|\d\d?|{_MONTH})(?:st|nd|rd|th)?(?P<mark>[-/ 年]|\. ?)(?P<b>\d\d?|{_MONTH})(?:st|nd|rd|th)?"
    r"(?:[-/ 月]|[.,] ?)(?P<c>\d{4}|\d\d?)日?"
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<side>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_ANY_MONTH = rf"(0?[1-9]|1[0-2]|{_MONTH})"


def first_days(strings: pa.ChunkedArray) -> pa.ChunkedArray:
    """Months such as 1964-01 and Jan 1964, and quarters such as 1964Q1, as their first days. Other cells stay."""
    forms = {
        rf"(\d{{4}})(?:[-/ m年]|-m){_ANY_MONTH}月?": r"\1-\2-1",
        rf"{_ANY_MONTH}(?:[-/ ]|[.,] )(\d{{4}})": r"\2-\1-1",
    }
    for quarter in range(1, 5):
        forms[rf"(\d{{4}})[- ]?q{quarter}|q{quarter}[-/ ](\d{{4}})"] = rf"\1\2-{3 * quarter - 2}-1"
    for pattern, day in forms.items():
        strings = pc.replace_substring_regex(strings, f"(?i)^(?:{pattern})$", day)
    return strings


def fit(strings: pa.ChunkedArray, form: str | None) -> float:
    """The fraction of the cells that have the strptime format `form`, and with it a likely year."""
    years = np.asarray(pc.year(pc.strptime(strings, form, "us", error_is_null=True).cast(TIMESTAMP)).fill_null(0))
    return float(np.mean((years >= 1500) & (years <= 2200)))


def split(strings: pa.Array) -> pa.StructArray:
    """Each cell's three date fields, time and zone; null where the cell does not match."""
    return pc.extract_regex(pc.utf8_lower(strings), _PARTS)


def may_begin_with_year(parts: pa.StructArray) -> bool:
    """Whether all cells can be read as 21-01-31, and then fall in far fewer years than with the last field as year."""
    sample = parts.take(np.arange(0, len(parts), len(parts) // 500 + 1))
    first, last = assemble(sample, "ymd"), assemble(sample, "dmy")
    years_if_first, years_if_last = (pc.count_distinct(pc.year(days)).as_py() for days in (first, last))
    return bool(first.null_count == sample.null_count and years_if_last > max(years_if_first, 10))


def assemble(parts: pa.StructArray, order: str) -> pa.Array:
    """Timestamps, in UTC where a zone is given; null where the cell is no date.

    `order` (dmy, mdy or ymd) matters only for cells without a month's name or a leading four-digit year.
    """
    text = {field.name: pc.struct_field(parts, field.name).fill_null("") for field in parts.type}
    size = {name: pc.binary_length(column).to_numpy() for name, column in text.items()}

    def equals(name: str, value: str) -> np.ndarray:
        return pc.equal(text[name], value).to_numpy(zero_copy_only=False)

    def number(name: str) -> np.ndarray:
        return pc.if_else(pc.ascii_is_decimal(text[name]), text[name], "0").cast(pa.int64()).to_numpy()

    def month_named(name: str) -> np.ndarray:
        index = pc.index_in(text[name], pa.array(list(_NUMBER_OF))).fill_null(-1).to_numpy()
        return np.array([*_NUMBER_OF.values(), 0])[index]

    a_named, b_named = month_named("a"), month_named("b")
    a, b, c = number("a") + a_named, number("b") + b_named, number("c")
    year_first = (a_named == 0) & ((size["a"] == 4) | ((order == "ymd") & (size["c"] < 4)))
    month_first = ~year_first & ((a_named > 0) | ((order == "mdy") & (b_named == 0)))
    year, year_size = np.where(year_first, a, c), np.where(year_first, size["a"], size["c"])
    year = np.where(year_size == 2, year + np.where(year < 69, 2000, 1900), year)  # as strptime does
    month, day = np.where(month_first, a, b), np.where(year_first, c, np.where(month_first, b, a))
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")

    hour, minute, second = number("hour"), number("minute"), number("second")
    valid = (year_size > 1) & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    valid &= (hour <= np.where(size["half"] > 0, 12, 24)) & (minute < 60) & (second <= 60)
    valid &= (a_named == 0) | (b_named == 0)
    # Neither "1 2 10" nor the version 1.2.10 is a date.
    valid &= ~equals("mark", " ") | (a_named + b_named > 0)
    valid &= ~equals("mark", ".") | (year_size == 4) | ((size["a"] > 1) & (size["b"] > 1))

    hour = np.where(size["half"] > 0, hour % 12 + 12 * equals("half", "pm"), hour)
    zone = (number("zone_hour") * 60 + number("zone_minute")) * np.where(equals("side", "-"), -1, 1)
    text["fraction"] = pc.utf8_slice_codeunits(pc.ascii_rpad(text["fraction"], 6, "0"), 0, 6)
    micros = ((hour * 60 + minute - zone) * 60 + second) * 10**6 + number("fraction")
    return pa.array(days.astype("datetime64[us]") + micros.astype("timedelta64[us]"), TIMESTAMP, mask=~valid)
