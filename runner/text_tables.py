"""Users' text in tables, where neither a terminal nor a spreadsheet may act on it."""

import re
from collections.abc import Sequence

# These patterns are also run on whole columns by Arrow's regex engine (RE2), so they must mean the same there.
FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"  # noqa: RUF001 (some spreadsheets take the full-width signs too)
HARMLESS = r"^ *[+-]((\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?%?)? *$"
"""A signed number with either decimal mark, or a lone dash."""
NEEDS_QUOTES = '[",;\t\r\n]'
"""Semicolons and tabs too: a spreadsheet that splits on them would find a new cell behind one."""


def csv_cell(text: str) -> str:
    """Text as one cell of a CSV file. What a spreadsheet would compute gets a leading apostrophe."""
    if re.search(FORMULA, text) and not re.search(HARMLESS, text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search(NEEDS_QUOTES, text) else text


def printable(text: str) -> str:
    """Text with control characters is shown quoted and escaped."""
    return text if text.isprintable() else ascii(text)


def aligned_lines(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """Rows as lines of aligned columns. Control characters are escaped."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
