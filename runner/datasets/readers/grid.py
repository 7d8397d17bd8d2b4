"""Find the table among the cells of a CSV file or a sheet: under titles, above totals, with or without a header."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.datasets.readers.cells import NA_VALUES, PADDING, Table, as_strings, is_text
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.text_file import NoRows
from runner.errors import UsageError

MAX_COLUMNS = 100_000
SAMPLE_ROWS = 2000

Row = list[str]
Layouts = Sequence[Sequence[str]]

NA_SET = frozenset(NA_VALUES)
_VALUE = re.compile(  # roughly a number, a date or a boolean
    r"[-+(\u2212$€£¥ ]*[.,]?\d[\d.,:/'\u2019\s+-]*(?:e[-+]?\d+|t[\d:.+-]+z?|z|[ap]m)?[%€$£) ]*|true|false"
    r"|\d\d?[ -][a-z]{3,9}[ -]\d{2,4}|[a-z]{3,9} \d\d?, \d{4}",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r"[(\[].*[)\]]|[%$€£°µ].{0,3}|[mck]?[gmlswv]|k?pa|hz|min|h|pcs|usd|eur|years?|days?|units?|\w+/\w+", re.I
)
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|totale?|totaal|average|mean|合计|合計|итого):?", re.I)


def find_header(
    rows: list[Row], lines: Sequence[int], width: int, table: Table, layouts: Layouts
) -> tuple[Row | None, int]:
    """The header among a file's first rows, which begin at `lines`, and where the data starts. Notes what it skips."""
    check_width(width, table.path)
    top = 0 if table.options.skip_rows is not None else _count_titles(rows, width, layouts)
    while top < len(rows) and not any(rows[top]):
        top += 1
    if top == len(rows):
        raise NoRows(f"{table.path} has no rows. Check the file, and data.read.skip_rows if it is set.")
    if title := next(filter(any, rows[:top]), None):
        table.notes.append(f"Skipped what stands above line {lines[top]} as a title ({describe(title)}).")
    body = [row for row in rows[top + 1 :] if len(row) == width and any(row) and row != rows[top]]
    table.has_header = _is_header(rows[top], body, table.options, layouts)
    if not table.has_header:
        table.notes.append(f"Line {lines[top]} is read as data, not as column names (data.read.header).")
        return None, top
    if body and body[0] is rows[top + 1] and _is_units(body[0], body[1:]):
        table.notes.append(f"Skipped line {lines[top + 1]} as a row of units ({describe(body[0])}).")
        return rows[top], top + 2
    return rows[top], top + 1


def drop_non_data(table: Table, header: Row | None, layouts: Layouts) -> tuple[np.ndarray, list[int]]:
    """Drop rows that are not data and unnamed empty columns, and name the rest. Returns the kept positions."""
    arrow, locate, keep = table.arrow, table.locate, np.ones(len(table.arrow), bool)
    skipped = {"blank": rows_equal(arrow, [""] * arrow.num_columns)}
    if header and arrow.num_columns > 1:
        skipped["repeated header"] = rows_equal(arrow, header)
    for rows in skipped.values():
        keep[rows] = False
    skipped["total or footer"] = footer = _footer_rows(arrow, keep)
    keep[footer] = False
    note_skipped(table, skipped, locate)
    kept = np.flatnonzero(keep)
    if len(kept) < len(keep):
        arrow = arrow[: len(kept)] if keep[: len(kept)].all() else arrow.filter(keep)
        table.locate = lambda row: locate(int(kept[row]))

    def is_empty(index: int) -> bool:
        return len(rows_equal(arrow.select([index]), [""])) == len(arrow)

    used = list(range(arrow.num_columns))
    if header:
        used = [index for index in used if header[index] or not is_empty(index)]
        names = [header[index] for index in used]
        names[0] = names[0].removeprefix("# ")  # as NumPy writes a header
    else:
        by_width = {len(names): list(names) for names in reversed(layouts)}
        while len(used) > 1 and len(used) not in by_width and is_empty(used[-1]):
            used.pop()
        names = by_width.get(len(used), [""] * len(used))
    table.arrow = arrow.select(used).rename_columns(names)
    return kept, used


def note_skipped(table: Table, skipped: Mapping[str, Any], locate: Callable[[int], str]) -> None:
    for what, rows in skipped.items():
        if len(rows):
            which = f"a {what} row," if len(rows) == 1 else f"{len(rows):,} {what} rows, the first"
            table.notes.append(f"Skipped {which} at {locate(int(rows[0]))}.")


def check_width(width: int, path: str) -> None:
    if width > MAX_COLUMNS:
        raise UsageError(f"{path} has {width:,} columns; the limit is {MAX_COLUMNS:,}. Save it as NPZ for data=arrays.")


def rows_equal(arrow: pa.Table, cells: Row) -> np.ndarray:
    """The positions of the rows that equal `cells`."""
    pairs = list(zip(arrow.columns, cells, strict=True))
    if any(not is_text(column.type) and not column.null_count for column, _ in pairs):
        return np.arange(0)
    rows = None
    for column, cell in pairs:
        same = pc.equal(as_strings(column if rows is None else column.take(rows)).fill_null(""), cell).to_numpy()
        rows = np.flatnonzero(same) if rows is None else rows[same]
        if not len(rows):
            break
    return np.asarray(rows)


def trim(row: Sequence[str]) -> Row:
    return [cell.strip(PADDING) for cell in row]


def describe(row: Row) -> str:
    return repr(", ".join(filter(None, row))[:60])


def is_comment(row: Row) -> bool:
    return bool(row) and row[0].startswith(("#", "//", "```")) and row[0] not in NA_SET


def is_value(cell: str) -> bool:
    return len(cell) < 64 and bool(_VALUE.fullmatch(cell))


def is_total(row: Row) -> bool:
    words = [cell for cell in row if cell not in NA_SET and not is_value(cell)]
    return len(words) == 1 and bool(_TOTAL.fullmatch(words[0])) and any(map(is_value, row))


def _count_filled(row: Row) -> int:
    return len(row) - row.count("")


def _above_values(row: Row, body: list[Row]) -> list[str]:
    """The row's cells in the columns that hold numbers or dates further down, without the missing ones."""
    cells = []
    for cell, *below in zip(row, *body[: max(5, min(40, 4000 // len(row or [""])))], strict=False):
        below = [value for value in below if value not in NA_SET]
        if cell not in NA_SET and sum(map(is_value, below)) > len(below) / 2:
            cells.append(cell)
    return cells


def _header_like(row: Row, body: list[Row]) -> bool:
    """Whether the row has words, and only words, above the columns of numbers."""
    cells = _above_values(row, body)
    return bool(cells) and not any(map(is_value, cells))


def _is_units(row: Row, body: list[Row]) -> bool:
    cells = [cell for cell in row if cell not in NA_SET]
    return _header_like(row, body) and sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells) / 2


def _count_titles(rows: list[Row], width: int, layouts: Layouts) -> int:
    """The number of title rows above the table. One that could be data counts only if a clear header follows it."""

    def is_title(row: Row) -> bool:
        if not any(row) or (is_comment(row) and (len(row) != width or row[0].startswith(("# ", "```")))):
            return True
        return len(row) < width and _count_filled(row) <= max(1, width // 3) and not is_value(row[0])

    titles = len(list(itertools.takewhile(is_title, rows)))
    for index, row in enumerate(rows[: titles + 20]):
        if _count_filled(row) <= width / 2 or abs(len(row) - width) > (_count_filled(row) > 1):
            continue
        below = rows[index + 1 : index + 60]
        body = [other for other in below if len(other) == width and any(other)]
        if _is_known(row, layouts):
            return index
        if _header_like(row, body):
            # Prefer the next header-like row if this one names column groups (it has gaps or repeats), is a comment,
            # or is followed by a blank line, as export details are.
            outranked = len({*row, ""}) < len({*body[0], ""}) or is_comment(row) or not any(below[0])
            if not (outranked and body[0] != row and _header_like(body[0], body[1:])) or _is_units(body[0], body[1:]):
                return index
        elif not is_title(row):
            under_titles = all(other[0] and not is_value(other[0]) for other in rows[titles:index] if any(other))
            clear = all(row) and not any(map(is_value, row)) and not _above_values(row, body) and not _recurs(row, body)
            if body and clear and under_titles and all(_count_filled(other) < width for other in rows[titles:index]):
                return index
            if width > 2 or all(map(any, below[:8])):  # Two cells may be metadata, such as "Exported, 2024".
                break
    return titles


def _is_known(row: Row, layouts: Layouts) -> bool:
    """Whether the row has the names that the training file had."""
    names = {name.casefold() for names in layouts for name in names}
    return sum(cell.casefold() in names for cell in row) > min(len(row), len(names)) / 2


def _recurs(row: Row, body: list[Row]) -> bool:
    """Whether one of the row's words is found again in its column, and that column holds categories."""
    for cell, *below in zip(row, *body, strict=False):
        if cell not in NA_SET and cell in below and (len(below) < 20 or len(set(below)) <= len(below) * 0.8):
            return True
    return False


def _is_header(row: Row, body: list[Row], options: ReadOptions, layouts: Layouts) -> bool:
    if options.header is not None:
        return options.header
    if _is_known(row, layouts):
        return True
    na_values = {str(mark) for mark in options.missing or ()}
    cells = [cell for cell in _above_values(row, body) if cell not in na_values]
    words = [cell for cell in cells if not is_value(cell)]
    if len(words) > len(cells) / 2:
        return True
    ints = [int(cell) for cell in cells if cell.isascii() and cell.isdigit()]
    if len(ints) == len(cells) - len(words) >= 3 and ints == list(range(ints[0], ints[0] + len(ints))):
        # Years, or the 0, 1, 2 of a DataFrame without names, unless the rows below look the same.
        years = 1900 <= ints[0] <= 2100
        if years or (ints[0] == 0 and (len(ints) > 5 or any("." in cell for cell in body[0]))):
            return True
    if _recurs(row, body):
        return False
    if cells:
        return bool(words)
    if not body and any(map(is_value, row)):
        return False
    return not any(len(names) == len(row) for names in layouts)


def _footer_rows(arrow: pa.Table, keep: np.ndarray) -> np.ndarray:
    """The last rows, where they are totals or a remark such as "Source: …"."""
    last = np.flatnonzero(keep)[-30:]
    if arrow.num_columns == 1 or len(last) < 3:
        return np.arange(0)
    tail = arrow[int(last[0]) : int(last[-1]) + 1].filter(keep[last[0] : last[-1] + 1])
    if not any(is_text(column.type) for column in tail.columns):
        return np.arange(0)
    cells = [["" if cell is None else str(cell) for cell in column.to_pylist()] for column in tail.columns]
    rows = [trim(row) for row in zip(*cells, strict=True)]
    end = len(rows)
    while end > 2:
        row, above = rows[end - 1], rows[: end - 1]
        set_apart = not keep[last[end - 1] - 1] and last[1] - last[0] == 1
        remark = _count_filled(row) == 1 and " " in row[0] and not is_value(row[0])
        if not (is_total(row) or remark) or _recurs([cell * (not is_value(cell)) for cell in row], above):
            break
        if remark and not (set_apart or _header_like(row, above) or re.match(r"(?i)(source|note)s?:", row[0])):
            break
        end -= 1
    return last[end:]
