"""Fitting a leaderboard's table into the terminal's width."""

import shutil
import sys
import textwrap
from collections.abc import Sequence

from runner.sweep.hparam_columns import determines, short_keys
from runner.text_tables import printable

_NARROWEST = 13
"""An ellipsis and a run's id fit in this."""
_GAP = "  "


def terminal_width() -> int | None:
    """None if stdout is not a terminal."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None


def fitted_lines(rows: Sequence[Sequence[str]], width: int, scores: Sequence[str]) -> list[str]:
    """The table in aligned lines of at most `width`. Its first row has the names, and its first column the ranks.

    Until it fits: keys get their short names, texts are cut, and the least needed columns go.
    The columns in `scores` are never cut. A last line names what is left out.
    """
    from rich.cells import cell_len

    names, columns = list(rows[0]), [list(map(printable, column)) for column in zip(*rows, strict=True)]
    widths = [max(map(cell_len, column)) for column in columns]
    shown = list(range(len(names)))

    def excess(sizes: Sequence[int]) -> int:
        return sum(sizes[index] + len(_GAP) for index in shown) - len(_GAP) - width

    if excess(widths) > 0:
        short = short_keys([name for name in names if name not in scores])
        for name, column in zip(names, columns, strict=True):
            column[0] = printable(short.get(name, name))
        widths = [max(map(cell_len, column)) for column in columns]
    least = [size if name in scores else min(size, _NARROWEST) for name, size in zip(names, widths, strict=True)]
    for name in _least_needed_first(rows, scores) if excess(least) > 0 else ():
        if excess(least) > 0:
            shown = [index for index in shown if names[index] != name]
    while excess(widths) > 0 and (wide := [index for index in shown if widths[index] > least[index]]):
        widths[max(wide, key=widths.__getitem__)] -= 1
    lines = []
    for row in zip(*columns, strict=True):
        cells = [(_cut(row[index], widths[index], keep_start=names[index] != "dir"), widths[index]) for index in shown]
        lines.append(_GAP.join(cell + " " * (size - cell_len(cell)) for cell, size in cells).rstrip())
    hidden = [printable(name) for index, name in enumerate(names) if index not in shown]
    return lines + (
        textwrap.wrap(f"No room for {', '.join(hidden)}. A pipe or --csv gets all.", width) if hidden else []
    )


def _least_needed_first(rows: Sequence[Sequence[str]], scores: Sequence[str]) -> list[str]:
    """The columns that may go. The rank and the ranking metric always stay."""
    columns = {name: cells for name, *cells in list(zip(*rows, strict=True))[2:]}
    # Without these, a score would pass for that of a finished run of the version beside it.
    marks = [name for name, usual in (("state", "finished"), ("changes", "-")) if {*columns.get(name, ())} != {usual}]
    last = [*marks, *rows[0][-1:]]
    same = [name for name, cells in columns.items() if len({*cells}) == 1 and name not in (*scores, *last)]
    first = [*same, "step", "notes", *scores[1:], "tags"]
    keys = [name for name in reversed(columns) if name not in (*first, *last)]
    # A key that the others imply, as init.source does init.parts, goes before any that tells two rows apart.
    needed = list(keys)
    for key in keys:
        others = [columns[name] for name in needed if name != key]
        if others and determines(list(zip(*others, strict=True)), columns[key]):
            needed.remove(key)
    return [*first, *(key for key in keys if key not in needed), *needed, *last]


def _cut(text: str, width: int, keep_start: bool) -> str:
    """Cut out the middle, since paths tend to differ at their ends."""
    from rich.cells import cell_len, set_cell_size

    if cell_len(text) <= width:
        return text
    mark = "…" if "utf" in str(getattr(sys.stdout, "encoding", "")).lower() else "~"
    start = (width - 1) // 2 if keep_start else 0
    return set_cell_size(text, start) + mark + set_cell_size(text[::-1], width - 1 - start)[::-1]
