"""CSV, TSV and the like. Python sniffs the dialect from the first rows, and Arrow parses the file."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from runner.datasets.readers import grid
from runner.datasets.readers.cells import NA_VALUES, AsText, Conventions, Table, stays_text, to_text
from runner.datasets.readers.grid import Layouts, Row
from runner.errors import UsageError

MAX_ROW_BYTES = 16 << 20

_NO_DELIMITER = "\x1f"  # the delimiter of a file with one column
_DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,17})(?:\.\d+)?(?:[eE][-+]?\d+)?")
_CLEAR_DECIMAL = re.compile(r"-?(?:0\.\d+|\d+\.(?:\d\d?|\d{4,}))")


class DelimitedFile:
    """Sniffs the first rows of UTF-8 text. `on_disk` lets Arrow read the file later, so that `data` can be freed."""

    def __init__(self, data: bytes, table: Table, layouts: Layouts, as_text: AsText, on_disk: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        text, self.delimiter, self.quote = _prepare(data, table, layouts)
        head = list(itertools.islice(_records(_head(text), self.delimiter, self.quote, table.path), grid.SAMPLE_ROWS))
        lines, rows = [line for line, _ in head], [row for _, row in head]
        width = _usual_width(rows)[0]
        header, first_row = grid.find_header(rows, lines, width, table, layouts)
        body = rows[first_row:]
        self.has_rows = bool(body)
        if not body:
            table.arrow = pa.schema([(name, pa.string()) for name in header or () if name]).empty_table()
            return
        if header:
            if any(header[width:]) or any(any(row[len(header) :]) for row in body if len(row) == width):
                width = len(header)  # The rows are ragged, so parsing will report the first that differs.
            header = (header + [""] * width)[:width]
        names = header or next((names for names in layouts if len(names) == width), [""] * width)
        self.header, self.width, self.first_line = header, width, lines[first_row]
        self.floats = _float_columns(body, stays_text(names, as_text), table)
        start, end = _line_start(text, self.first_line), len(text)
        while end > start + 1 and text[end - 1] in b"\n\x1a":
            end -= 1
        source = pa.OSFile(os.path.expanduser(table.path)) if on_disk and text is data else pa.BufferReader(text)
        self.open_rows = functools.partial(source.get_stream, start, end - start)

    def read(self, reread: Callable[[], bytes], table: Table, layouts: Layouts) -> None:
        """Fill `table`. `reread` gives the text again, for finding the line number of an error message."""

        def line_of(record: int) -> str:
            if self.quote:  # A record may have several lines.
                text = _prepare(reread(), dataclasses.replace(table, notes=[]))[0]
                reader = _reader(text[_line_start(text, self.first_line) :], self.delimiter, self.quote)
                collections.deque(itertools.islice(reader, record), maxlen=0)
                record = reader.line_num
            return f"line {self.first_line + record}"

        def locate(row: int) -> str:
            for record in sorted(skipped):
                row += record <= row
            return line_of(row)

        table.locate = locate
        table.arrow, skipped = _parse_regular(self, table) or _parse_irregular(self, table, line_of)
        grid.drop_non_data(table, self.header, layouts)


def _prepare(data: bytes, table: Table, layouts: Layouts = ()) -> tuple[bytes, str, str]:
    """The text rewritten so that Arrow can parse it, with line numbers unchanged, and its delimiter and quote."""
    options = table.options
    if skip := options.skip_rows and min(options.skip_rows, data.count(b"\n") + 1):
        data = b"\n" * skip + data[_line_start(data, skip + 1) :]
        data = re.sub(rb"(?m)^ *%.*", b"", data) if table.format == "ARFF" else data  # its comments
    delimiter = {"tab": "\t", r"\t": "\t"}.get(options.delimiter or "", options.delimiter)
    if not delimiter and [data[: _line_start(data, (skip or 0) + 2)].decode().strip()] in map(list, layouts):
        delimiter = _NO_DELIMITER  # each line is one cell
    if hint := re.match(rb'"?sep=([ -~\t])"?[,;\t]*(?=\n)', data):
        delimiter, data = delimiter or hint[1].decode(), data[hint.end() :]
    quote = '"' if options.quote is None else options.quote
    delimiter = delimiter or ("\t" if options.format == "tsv" else _find_delimiter(_head(data), quote, table.path))
    table.options = dataclasses.replace(options, delimiter=delimiter)
    if delimiter == "whitespace":
        delimiter = " "
        data = re.sub(rb'("[^"\n]*")|( )[ \t]*', rb"\1\2", re.sub(rb"(?m)^ +| +$", b"", data.replace(b"\t", b" ")))
    if delimiter not in (",", _NO_DELIMITER):
        table.notes.append(f"Cells are separated by {_DELIMITER_NAMES.get(delimiter, repr(delimiter))}.")
    if not quote or quote.encode() not in data:
        return data, delimiter, ""
    if delimiter == "\t" and options.quote is None and _has_stray_quotes(data):
        table.notes.append("Quotes are read as ordinary characters, as they don't enclose cells (data.read.quote).")
        return data, delimiter, ""
    return _fix_quotes(data, delimiter, quote, table), delimiter, quote


def _head(data: bytes) -> bytes:
    """Whole lines from the start: a quarter of a megabyte, or twenty lines if that is more."""
    start = len(data) - len(data.lstrip(b"\n"))
    return data[: max(data.find(b"\n", start + (1 << 18)) + 1 or len(data), _line_start(data, start + 21))]


def _line_start(data: bytes, line: int) -> int:
    return sum(map(len, itertools.islice(io.BytesIO(data), line - 1)))


def _reader(data: bytes, delimiter: str, quote: str) -> Any:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n")
    return csv.reader(lines, delimiter=delimiter, quotechar=quote or None, quoting=0 if quote else csv.QUOTE_NONE)


def _records(data: bytes, delimiter: str, quote: str, path: str) -> Iterator[tuple[int, Row]]:
    """Each row with the line that it starts at. An empty line is a row of no cells, unless it is above all others."""
    reader = _reader(rows := data.lstrip(b"\n"), delimiter, quote)
    line = first = 1 + len(data) - len(rows)
    try:
        for row in reader:
            yield line, grid.trim(row)
            line = first + reader.line_num
    except csv.Error:
        raise _too_long(f"{path}, line {line}") from None


def _too_long(place: str) -> UsageError:
    return UsageError(f"{place}: a row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB. Shorten or split it.")


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The most common number of cells, and the fraction of the rows that have it."""
    rows = [row for row in rows if any(row)]
    counts = collections.Counter(map(len, [row for row in rows if not grid.is_comment(row)] or rows))
    # In a short file, title lines can outnumber the rows, so a repeated width above 1 counts three times.
    votes = {width: count * (3 if width > 1 and count > 1 else 1) for width, count in counts.items()}
    width = max(votes, key=lambda width: (votes[width], width), default=1)
    return width, counts[width] / max(1, counts.total())


def _find_delimiter(head: bytes, quote: str, path: str) -> str:
    scores: dict[str, float] = {}
    for delimiter in "\t;|,":  # a tie goes to the one that is rarer inside cells
        if delimiter.encode() not in head:
            continue
        spaced = re.sub(re.escape(delimiter).encode() + b' +"', delimiter.encode() + b'"', head)
        for quoting in {quote, ""} if delimiter == "\t" else {quote}:
            records = itertools.islice(_records(spaced, delimiter, quoting, path), 300 + head.count(b"\n#"))
            rows = [row for _, row in records if any(row)]
            width, fraction = _usual_width(rows)
            if width > 1 and (fraction > 0.5 or len(rows[0]) > 1 or len(rows[-1]) == len(rows[-2]) == width):
                scores[delimiter] = max(fraction, scores.get(delimiter, 0))
    lines = [line for line in head.decode().split("\n") if line.strip() and not line.startswith("#")][:300]
    if scores and not re.match(r" *[-\d.]+  +[-\d.]+\s", lines[-1] if lines else ""):  # aligned, with a tab somewhere
        if len(lines) > 1 and "," not in lines[0] and all(re.fullmatch(r"-?[\d.]+(,\d+)?", x) for x in lines[1:]):
            return _NO_DELIMITER  # one column of numbers with decimal commas
        return max(scores, key=lambda delimiter: scores[delimiter])
    rows = [re.findall(r'"[^"]*"|\S+', line) for line in lines]
    width, fraction = _usual_width(rows)
    aligned = width > 1 and fraction > 0.9 and len(rows[0]) == width
    return "whitespace" if aligned and sum(map(grid.is_value, rows[-1])) >= width / 2 else _NO_DELIMITER


def _quote_patterns(delimiter: str, quote: str) -> tuple[bytes, bytes, re.Pattern[bytes]]:
    """Patterns for the characters that end a cell, for a quoted cell, and for text whose quoting is valid."""
    edge, q = re.escape(delimiter) + r"\n", re.escape(quote)
    cell = rf"{q}[^{q}]*+(?:{q}{q}[^{q}]*+)*+{q}"
    inside = rf"(?<=[^{edge}])(?<![{edge}] ){q}"  # as in 5" disk
    well_formed = rf"(?:[^{q}]*+(?:(?<![^{edge}]){cell}(?![^{edge}])|{inside}))*+[^{q}]*+"
    return edge.encode(), cell.encode(), re.compile(well_formed.encode())


def _quotes_pair_up(data: bytes, delimiter: str, quote: str) -> bool:
    """Whether quotes open and close cells in turn: the usual case, checked far quicker than a pattern can."""
    text, is_edge = np.frombuffer(data, np.uint8), np.isin(np.arange(256), list(f"{delimiter}{quote}\n".encode()))
    count = 0
    for start in range(0, len(text), 1 << 18):
        at = start + np.flatnonzero(text[start : start + (1 << 18)] == ord(quote))
        before, after = at[count % 2 :: 2] - 1, at[1 - count % 2 :: 2] + 1
        if not (is_edge[text.take(before, mode="clip")].all() and is_edge[text.take(after, mode="clip")].all()):
            return False
        count += len(at)
    return count % 2 == 0


def _has_stray_quotes(data: bytes) -> bool:
    """Whether tab-separated text was written without quoting, so that a cell may just happen to start with a quote."""
    if not _quote_patterns("\t", '"')[2].fullmatch(data):
        return True
    # Two stray quotes can pair up by chance. Then they enclose whole rows, with their numbers in the same columns.
    for span in re.finditer(rb'(?m)^[^\n"]*+"(?<![^\t\n]")[^"\n]*+\n[^"]*+"(?![^\t\n]).*', data):
        shapes = {tuple(map(grid.is_value, line.split("\t"))) for line in span[0].decode().split("\n")}
        if len(shapes) == 1 and len(shapes.pop()) > 1:
            return True
    return False


def _fix_quotes(data: bytes, delimiter: str, quote: str, table: Table) -> bytes:
    """Fix or refuse bad quoting. Arrow would merge rows after an unclosed quote, and unquote `"Hi" she said`."""
    edge, cell, well_formed = _quote_patterns(delimiter, quote)
    if _quotes_pair_up(data, delimiter, quote) or well_formed.fullmatch(data):
        return data
    q = quote.encode()
    if b"\\" + q in data:
        escaped = re.sub(rb"\\\\|\\" + re.escape(q), lambda m: b"\\" if m[0] == b"\\\\" else q + q, data)
        if well_formed.fullmatch(escaped):
            table.notes.append("A backslash before a quote is read as an escape.")
            return escaped
    if delimiter != " ":
        data = re.sub(rb"(?<![^%s]) *+(%s) *+(?![^%s])" % (edge, cell, edge), rb"\1", data)
    parts, done, rest_of_cell = [], 0, re.compile(rb"[^%s]*" % edge)
    while (at := well_formed.match(data, done).end()) < len(data):  # type: ignore[union-attr]
        text = rest_of_cell.match(data, at)[0]  # type: ignore[index]
        start = at - (data[at - 1 : at] == b" " and delimiter != " ")
        comment = data.startswith(b"#", data.rfind(b"\n", 0, at) + 1)
        if text.count(q) % 2 and not comment:
            line, shown = data.count(b"\n", 0, at) + 1, text[:40].decode(errors="ignore")
            column = re.sub(cell, b"", data[data.rfind(b"\n", 0, at) + 1 : at]).count(delimiter.encode()) + 1
            raise UsageError(
                f"{table.path}, line {line}, column {column}: the quote that opens {shown!r} "
                "is not closed at the end of a cell, so it could swallow the rows below. Close it, double any quote "
                "inside the cell, or set data.read.quote='' if quotes are ordinary characters in this file."
            )
        parts += [data[done:start], q, text.replace(q, q + q), q]
        done = at + len(text)
    return b"".join([*parts, data[done:]])


def _float_columns(rows: list[Row], unparsed: list[bool], table: Table) -> list[int]:
    """The columns that Arrow may parse as floats. Integers are read as text, since a later 007 would lose its zeros."""
    if table.options.decimal == "," or table.options.thousands == "." or "%" in (table.options.date_order or ""):
        return []
    columns = zip(*[row for row in rows[:200] if len(row) == len(unparsed)], strict=True)
    return [
        index
        for index, cells in enumerate(columns)
        if not unparsed[index]
        and any(map(_CLEAR_DECIMAL.fullmatch, cells))
        and all(cell in grid.NA_SET or _DECIMAL.fullmatch(cell) for cell in cells)
    ]


def _parse(file: DelimitedFile, floats: list[int], nulls: list[str], handler: Callable | None = None) -> pa.Table:
    types = {str(index): pa.string() for index in range(file.width)} | {str(index): pa.float64() for index in floats}
    block = MAX_ROW_BYTES if handler else min(MAX_ROW_BYTES, max(1 << 20, file.width << 13))
    dialect = {"delimiter": file.delimiter, "quote_char": file.quote or False, "newlines_in_values": bool(file.quote)}
    arrow = pyarrow.csv.read_csv(
        file.open_rows(),
        # With threads, Arrow does not tell the handler which row it has.
        pyarrow.csv.ReadOptions(column_names=list(types), block_size=block, use_threads=not handler),
        pyarrow.csv.ParseOptions(ignore_empty_lines=False, invalid_row_handler=handler, **dialect),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=nulls, check_utf8=False),
    )
    return pa.table([cells if cells.type == pa.float64() else to_text(cells) for cells in arrow.columns], list(types))


def _parse_regular(file: DelimitedFile, table: Table) -> tuple[pa.Table, list[int]] | None:
    """The fast path, for a file whose rows all look like its first ones. Returns None for any other."""
    nulls = [pad + str(mark) for mark in [*NA_VALUES, *(table.options.missing or ())] for pad in ("", " ")]
    try:
        arrow = _parse(file, file.floats, nulls)
    except pa.ArrowInvalid:
        return None
    if file.floats:
        if len(grid.rows_equal(arrow, [""] * file.width)):
            return None  # a row of NA is data and a blank one is not, and only the text tells them apart
        table.conventions = Conventions(decimal=".")
    return arrow, []


def _parse_irregular(file: DelimitedFile, table: Table, line_of: Callable[[int], str]) -> tuple[pa.Table, list[int]]:
    """The slow path: all cells as strings, and the rows skipped. A ragged row is an error unless clearly not data."""
    skipped: dict[str, list[int]] = {"comment": [], "blank": [], "footer": []}
    odd: dict[int, Row] = {}  # footers and ragged rows

    def handle(row: pyarrow.csv.InvalidRow) -> str:
        cells = next(_records(row.text.encode(), file.delimiter, file.quote, table.path))[1]
        if not any(cells) or grid.is_comment(cells):
            skipped["comment" if any(cells) else "blank"].append(row.number - 1)
            return "skip"
        odd[row.number - 1] = cells
        remark = sum(map(bool, cells)) == 1 and " " in cells[0] and not grid.is_value(cells[0])
        return "skip" if (remark or grid.is_total(cells)) and len(odd) < 20 else "error"

    def ragged() -> UsageError:
        cells = odd[min(odd)]
        fix = "Quote any cell that holds the delimiter" if len(cells) > file.width else "Complete or remove the row"
        return UsageError(
            f"{table.path}, {line_of(min(odd))}, column {min(len(cells), file.width) + 1}: expected {file.width} "
            f"cells, but the row has {len(cells)} ({grid.describe(cells)}). {fix}, or set data.read.delimiter or "
            "data.read.skip_rows."
        )

    try:
        arrow = _parse(file, [], [], handle)
    except pa.ArrowInvalid:
        if odd:
            raise ragged() from None
        lines = file.open_rows().read().split(b"\n")
        raise _too_long(f"{table.path}, line {file.first_line + lines.index(max(lines, key=len))}") from None
    if odd:
        below = arrow[min(odd) - sum(record < min(odd) for records in skipped.values() for record in records) :]
        if len(grid.rows_equal(below, [""] * file.width)) < len(below):
            raise ragged()
    skipped["footer"] = list(odd)
    grid.note_skipped(table, skipped, line_of)
    return arrow, [record for records in skipped.values() for record in records]
