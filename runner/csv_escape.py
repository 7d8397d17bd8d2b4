"""CSV cells that a spreadsheet shows as they are, and does not compute."""

import re

# Both patterns mean the same to Arrow's engine, for code that treats whole columns.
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
