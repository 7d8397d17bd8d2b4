"""`Table`, which every reader fills, and the handling of its cells as text."""

import dataclasses
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.datasets.readers.options import ReadOptions

# Text columns have fewer NA values than others, since "None" and "-" are often real categories.
TEXT_NA_VALUES = ["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "?", "<NA>", r"\N", "#N/A"]
_NA_WORDS = r"na n/a n.a. #n/a <na> nan -nan nat null (null) none nil missing \n ? . - -- --- " + "\u2013 \u2014 "
_NA_WORDS += "#div/0! #value! #ref! #name? #num! #null!"
NA_VALUES = sorted(
    {"", "NaN", "NaT", *(case(mark) for mark in _NA_WORDS.split() for case in (str, str.upper, str.title))}
)
PADDING = " \t\n\r\0\x1a\xa0\u2009\u200b\u202f\u3000\ufeff"
MAX_SMALL_TEXT = 1 << 29  # Arrow's ordinary strings hold 2 GiB an array, and cleaning can make text longer.

AsText = Collection[str] | bool  # the columns that stay strings; True means all, with NA values as written


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The formats detected in the training file. The schema stores them, for later files that are ambiguous."""

    decimal: str | None = None
    date_order: str | None = None
    na_is_code: Collection[str] = ()  # the columns in which NA is a value, such as Namibia
    keeps_numbers: bool = True
    """Whether a cell that its file holds as a number is exempt from a decimal comma. Older schemas lack this."""


@dataclasses.dataclass
class Table:
    """The cells of a file in `arrow`, with what was learnt in reading them. `notes` are sentences for the user."""

    path: str
    options: ReadOptions
    arrow: pa.Table = dataclasses.field(default_factory=lambda: pa.table({}))
    locate: Callable[[int], str] = lambda row: f"row {row + 1}"  # a row's position in its file, such as "line 12"
    format: str = "CSV"
    has_header: bool = True
    is_part: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    conventions: Conventions = dataclasses.field(default_factory=Conventions)
    numeric: set[int] = dataclasses.field(default_factory=set)
    """The positions of the columns whose strings were made from the file's numbers, and so have a decimal point."""

    def place(self, row: int, column: str) -> str:
        """Where a cell is, for a message. It may read the file again."""
        return f"{self.path}{' (an ARFF file)' * (self.format == 'ARFF')}, {self.locate(row)}, column {column!r}"


def as_strings(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column of any type as trimmed strings."""
    if pa.types.is_timestamp(cells.type):
        return pc.replace_substring_regex(cells.cast(pa.string()), r"( 00:00:00)?\.0+$| 00:00:00$", "")
    if pa.types.is_nested(cells.type):
        encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
        texts = [cell if cell is None else encode(cell) for cell in cells.to_pylist()]
        cells = pa.chunked_array([texts], pa.large_string())
    cells = to_text(cells)
    # Looking at the bytes is several times quicker than trimming a column that needs none.
    return pc.utf8_trim(cells, PADDING) if lowest_byte(cells) <= ord(" ") else cells


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def to_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strings of a type that can hold the whole column in one array, as `take` needs."""
    return cells.cast(pa.large_string() if cells.get_total_buffer_size() > MAX_SMALL_TEXT else pa.string())


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"[\n\xa0]+", " ", name.strip(PADDING)))


def stays_text(names: Sequence[str], as_text: AsText) -> list[bool]:
    if isinstance(as_text, bool):
        return [as_text] * len(names)
    kept = {normalize_name(name).casefold() for name in as_text}
    return [normalize_name(name).casefold() in kept or f"column_{index}" in kept for index, name in enumerate(names)]


def lowest_byte(strings: pa.ChunkedArray) -> int:
    """Bytes beyond ASCII count as negative."""
    buffers = (chunk.buffers()[2] or b"" for chunk in strings.chunks)
    return min((np.frombuffer(buffer, np.int8).min(initial=127) for buffer in buffers), default=127)
