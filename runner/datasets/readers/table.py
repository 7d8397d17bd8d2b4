"""A file, or rows in Python, as a clean and typed Arrow table."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa

from runner.datasets.readers import records
from runner.datasets.readers.delimited import read_delimited, sniff
from runner.datasets.readers.excel import read_excel
from runner.datasets.readers.grid import Layouts, check_width
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.text_file import is_gzip, read_bytes, to_utf8
from runner.datasets.readers.values import Conventions, Table, normalize_name, type_columns
from runner.errors import UsageError


def read_table(
    path: str | os.PathLike[str],
    options: ReadOptions = ReadOptions(),  # noqa: B008 (it is frozen)
    *,
    layouts: Layouts = (),
    as_text: Collection[str] | bool = (),
    fallback: Conventions | None = None,
    where: str = "data.path",
) -> Table:
    """Read a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.

    `layouts` holds the lists of column names that a file without a header may have. The columns in `as_text` stay
    strings; True means all of them, with NA values as written. `fallback` applies where this file's numbers or dates
    are ambiguous. `where` is the config key that named the file.
    """
    table = Table(pa.table({}), str(path), lambda row: f"row {row + 1}", options=options)
    _read_into(table, where, layouts, as_text)
    if not len(table.arrow):
        raise UsageError(f"{where}: {path} has no rows of data. If its one row is data, set data.read.header=false.")
    return _clean(table, as_text, fallback)


def table_from_rows(
    rows: Any,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    as_text: Collection[str] | bool = (),
    fallback: Conventions | None = None,
) -> Table:
    """A list of dicts, one dict, a dict of columns, an Arrow table or a DataFrame, cleaned as a file would be."""
    table = Table(pa.table({}), "the input", lambda row: f"row {row}", options=options)
    table.arrow = records.from_python(rows, table)
    return _clean(table, as_text, fallback)


def _read_into(table: Table, where: str, layouts: Layouts, as_text: Collection[str] | bool) -> None:
    path, options, label = Path(table.path), table.options, f"{where}: {table.path}"
    data = read_bytes(path, where)
    kind = options.format or _binary_format(data)
    if kind == "parquet":
        return records.read_parquet(data, table)
    if kind == "xlsx":
        return read_excel(data, table, layouts)
    raw = data
    data, encoding = to_utf8(raw, options.encoding, label)
    unchanged = data == raw
    del raw
    if encoding != "utf-8" and not options.encoding:
        table.notes.append(f"The text is read as {encoding} (data.read.encoding).")
    if not kind and re.match(rb"(?i)\s*<(!doctype|html|\?xml|table)", data):
        raise UsageError(f"{label} is a web page or XML, not a table. Download the raw file, or save it as CSV.")
    named_json = {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    if kind in ("json", "jsonl") or (not kind and (named_json or re.match(rb'\s*(\[\s*)?\{\s*"', data))):
        return records.read_json(data, table)
    file = path.expanduser().absolute()
    on_disk = unchanged and file.is_file() and not is_gzip(file)
    plan = sniff(data, table, layouts, as_text, on_disk)
    piped = None if file.is_file() else data  # a pipe can be read only once
    del data  # Free the text before Arrow builds the table, to lower peak memory.
    if plan:
        read_delimited(plan, lambda: piped or to_utf8(read_bytes(file, where), encoding, label)[0], table, layouts)


def _binary_format(data: bytes) -> str | None:
    """Parquet or xlsx, recognised by content, since extensions are often wrong."""
    if data.startswith(b"PAR1\x15") or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return "parquet"
    return "xlsx" if data.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in data else None


def _clean(table: Table, as_text: Collection[str] | bool, fallback: Conventions | None) -> Table:
    table.arrow = records.standardise(table.arrow)
    check_width(table.arrow.num_columns, table.path)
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
    return type_columns(table, as_text, fallback)
