"""The options for reading a file, under the config key `data.read`."""

import dataclasses
from typing import Annotated, Literal

from runner.typed import Natural, Rule


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def _is_char(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in "\r\n\0"


Encoding = Annotated[str, Rule("an encoding such as utf-8, cp1252 or shift_jis", _is_encoding)]
Delimiter = Annotated[
    str,
    Rule("one ASCII character, tab or whitespace", lambda text: _is_char(text) or text in ("tab", r"\t", "whitespace")),
]
Quote = Annotated[str, Rule("one ASCII character, or '' for no quoting", lambda text: _is_char(text) or not text)]
DateOrder = Annotated[
    str, Rule("dmy, mdy, ymd or a format such as %d/%m/%Y", lambda text: text in ("dmy", "mdy", "ymd") or "%" in text)
]


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read a file. What is left as None is detected."""

    format: Literal["csv", "tsv", "jsonl", "json", "parquet", "xlsx"] | None = None
    encoding: Encoding | None = None
    delimiter: Delimiter | None = None
    quote: Quote | None = None
    decimal: Literal[".", ","] | None = None
    thousands: Literal[",", ".", " ", "'", ""] | None = None
    skip_rows: Natural | None = None  # lines above the header
    header: bool | None = None
    missing: list[str | int | float] | None = None  # in text columns these replace the default NA values
    sheet: str | int | None = None  # a name, or a position from 0
    date_order: DateOrder | None = None
