"""A file, or rows in Python, as a clean and typed Arrow table."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.datasets.readers import records
from runner.datasets.readers.cells import AsText, Conventions, Table, normalize_name
from runner.datasets.readers.delimited import DelimitedFile
from runner.datasets.readers.excel import read_excel
from runner.datasets.readers.grid import Layouts, check_width
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.text_file import is_gzip, read_bytes, to_utf8
from runner.datasets.readers.values import type_columns
from runner.errors import UsageError

_ARFF = re.compile(rb"(?i)(?:\s|%.*)*+@relation\s(?s:.*?)^[ \t]*@data\b.*", re.MULTILINE)


def read_table(
    path: str | Path,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (it is frozen)
    *,
    layouts: Layouts = (),
    as_text: AsText = (),
    fallback: Conventions | None = None,
    where: str = "data.path",
) -> Table:
    """Read a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.

    `layouts` holds the lists of column names that a file without a header may have. `fallback` applies where this
    file's numbers or dates are ambiguous. `where` is the config key that named the file.
    """
    parse_file(table := Table(str(path), options), layouts, where, as_text)
    if not len(table.arrow):
        fix = "" if table.format in ("JSON", "Parquet") else " If its one row is data, set data.read.header=false."
        raise UsageError(f"{where}: {path} has no rows of data.{fix}")
    return clean(table, as_text, fallback)


def table_from_rows(rows: Any, options: ReadOptions = ReadOptions(), **keys: Any) -> Table:  # noqa: B008
    """A list of dicts, one dict, a dict of columns, an Arrow table or a DataFrame, cleaned as a file would be."""
    table = Table("the input", options, locate=lambda row: f"row {row}")
    table.arrow = records.from_python(rows, table)
    return clean(table, **keys)


def parse_file(table: Table, layouts: Layouts, where: str, as_text: AsText) -> None:
    """Fill `table` with the cells of its file, before they are cleaned and typed."""
    path, options, label = Path(table.path), table.options, f"{where}: {table.path}"
    raw = read_bytes(path, where)
    # The content decides, since extensions are often wrong.
    is_parquet = raw.startswith(b"PAR1\x15") or (raw.startswith(b"PAR1") and raw.endswith(b"PAR1"))
    is_xlsx = raw.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in raw
    kind = options.format or ("parquet" if is_parquet else "xlsx" if is_xlsx else None)
    if kind == "parquet" and raw:
        return records.read_parquet(raw, table)
    if kind == "xlsx":
        return read_excel(raw, table, layouts)
    data, encoding = to_utf8(raw, options.encoding, label, table.notes)
    file = path.expanduser().absolute()
    on_disk = data == raw and file.is_file() and not is_gzip(file)
    del raw
    if not kind and re.match(rb"(?i)\s*<(!doctype|html|\?xml|table)", data):
        raise UsageError(f"{label} is a web page or XML, not a table. Download the raw file, or save it as CSV.")
    named_json = {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    arff = _ARFF.match(data)
    if not arff and (kind in ("json", "jsonl") or (not kind and (named_json or re.match(rb'\s*(\[\s*)?\{\s*"', data)))):
        return records.read_json(data, table)
    piped = None if file.is_file() else data  # a pipe can be read only once
    with _only_the_rows(arff, table, label) if arff else contextlib.nullcontext():
        sniffed = DelimitedFile(data, table, layouts, as_text, on_disk)
        del data  # Free the text before Arrow builds the table, to lower peak memory.
        if sniffed.has_rows:
            sniffed.read(lambda: piped or to_utf8(read_bytes(file, where), encoding, label)[0], table, layouts)


@contextlib.contextmanager
def _only_the_rows(arff: re.Match[bytes], table: Table, label: str) -> Iterator[None]:
    """An ARFF file's rows are CSV. It is refused unless what stands above them is skipped, on request or as titles."""
    table.format, lines, rows = "ARFF", arff[0].count(b"\n") + 1, arff.string[arff.end() :]
    table.notes.append("This is an ARFF file. Its rows are read as CSV, without the names and types that it declares.")
    sparse, quoted = re.search(rb"(?m)^ *\{", rows), re.search(rb"(?m)^([^%\"\n]*,)? *'", rows)
    quote = """ "data.read.quote=\\"'\\"\"""" if quoted else ""
    fix = f", or read its rows without their names: data.read.skip_rows={lines} data.read.header=false{quote}"
    refusal = UsageError(f"{label} is an ARFF file, Weka's format. Save it as CSV{'.' if sparse else fix}")
    try:
        yield
    except UsageError:
        if sparse or (table.options.skip_rows or 0) < lines:
            raise refusal from None
        raise
    if sparse or table.has_header or int(table.locate(0).split()[1]) <= lines:
        raise refusal


def clean(table: Table, as_text: AsText = (), fallback: Conventions | None = None) -> Table:
    table.arrow = records.standardise(table.arrow)
    check_width(table.arrow.num_columns, table.path)
    name_columns(table)
    return type_columns(table, as_text, fallback)


def name_columns(table: Table) -> None:
    """Give every column a clean name of its own."""
    written = [normalize_name(name) or f"column_{index}" for index, name in enumerate(table.arrow.column_names)]
    names, taken, counts = [], set(written), dict.fromkeys(written, 0)
    for name in written:
        counts[name] += 1
        while counts[name] > 1 and f"{name}_{counts[name]}" in taken:
            counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
        if names[-1] != name:
            table.notes.append(f"Another column is also named {name!r}, and is now {names[-1]!r}.")
    table.arrow = table.arrow.rename_columns(names)
