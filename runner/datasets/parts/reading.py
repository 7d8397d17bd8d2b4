"""Each part is parsed alone but left untyped, so that the columns are typed once, over all rows."""

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from runner.datasets.parts.files import Parts, find_parts
from runner.datasets.readers import records
from runner.datasets.readers import table as one_file
from runner.datasets.readers.cells import Table
from runner.datasets.readers.grid import Layouts
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.text_file import NoRows
from runner.errors import UsageError, list_first_few


def read_file_or_parts(
    path: Any, options: ReadOptions, layouts: Layouts = (), where: str = "data.path", **keys: Any
) -> Table:
    """As `read_table`, where `path` may also be a folder or a glob."""
    if (parts := find_parts(path)) is None:
        return one_file.read_table(path, options, layouts=layouts, where=where, **keys)
    label = f"{where}: {path}"
    if not parts.names:
        inside = _few(sorted(name for name in os.listdir(parts.root) if name[0] != "."), 12) or "nothing"
        raise UsageError(f"{label} leads to no file of a table. The folder {parts.root} holds {inside}.")
    if Path(os.path.expanduser(path), "_delta_log").is_dir():
        raise UsageError(
            f"{label} is a Delta Lake table, whose files also hold the rows that were since changed or deleted. "
            f"Export it as Parquet, or read all those rows with the glob '{parts.root}/**/*.parquet'"
        )
    return one_file.clean(_read_parts(parts, Table(str(path), options), layouts, where), **keys)


def _read_parts(parts: Parts, table: Table, layouts: Layouts, where: str) -> Table:
    """The first part that has rows sets the delimiter and the header, since another may be too short to show them."""
    first: Table | None = None

    def read(name: str) -> Table:
        part, in_folders = Table(str(parts.root / name), table.options, is_part=True), _partitions(parts.root, name)
        known = [*([key for key in keys if key not in in_folders] for keys in layouts), *layouts]
        if first and first.path != part.path:
            skip_rows = table.options.skip_rows if first.has_header else table.options.skip_rows or 0  # no titles
            part.options = replace(first.options, header=first.has_header, skip_rows=skip_rows)
            known = [first.arrow.column_names]
        with contextlib.suppress(NoRows):
            one_file.parse_file(part, known, where, as_text=True)
        one_file.name_columns(part)
        return part

    def locate(row: int) -> str:
        """The part is read again, since thousands of files cannot all be kept open."""
        name, start = next((name, start) for name, start in reversed(starts.items()) if start <= row)
        return f"{name}, {read(name).locate(row - start)}"

    if (first := next((part for part in map(read, parts.names) if len(part.arrow)), None)) is None:
        fix = "Check the job that wrote it, and data.read.skip_rows if it is set."
        raise UsageError(f"{where}: {table.path} has no rows in any part ({_few(parts.names)}). {fix}")
    arrows, notes, starts, rows = {}, {}, dict[str, int](), 0
    for name in parts.names:
        part = first if str(parts.root / name) == first.path else read(name)
        part.locate = locate  # Its own would keep the file open.
        starts[name], rows = rows, rows + len(part.arrow)
        notes[name] = part.notes if len(part.arrow) else ["There are no rows."]
        if len(part.arrow) and part.format != first.format:
            raise UsageError(
                f"{where}: {table.path} mixes formats: {first.path} is {first.format}, and {part.path} is "
                f"{part.format}. Choose one with a glob, such as '{parts.root}/**/*{Path(first.path).suffix}'"
            )
        # A lone header with other names may be a row of data, so it counts as a part whose columns differ.
        if len(part.arrow) or (part.format == "CSV" and set(part.arrow.column_names) - set(first.arrow.column_names)):
            arrows[name] = _with_partitions(part.arrow, _partitions(parts.root, name))
    first.arrow = first.arrow.schema.empty_table()  # `locate` keeps `first`, and needs only its names.
    table.locate, table.format, table.has_header = locate, first.format, first.has_header
    if where != "FILE":  # There a note is shown as a warning.
        table.notes.append(f"The parts are {_few(parts.names)}.")
    if parts.others:
        table.notes.append(f"Left out {_few(parts.others)}, for not being named like the parts.")
    table.notes += _merge_notes(notes)
    names = _column_names(arrows, table, where)
    table.arrow = pa.table([_join(arrows.values(), name, table.notes) for name in names], names)
    return table


def _partitions(root: Path, name: str) -> dict[str, str]:
    """The keys and values of a part's folders, such as Hive's year=2020. The root may itself be such a folder."""
    above = list(itertools.takewhile(lambda folder: "=" in folder, reversed(root.parts)))
    pairs = (folder.split("=", 1) for folder in [*reversed(above), *Path(name).parts[:-1]] if "=" in folder)
    return {unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def _with_partitions(arrow: pa.Table, partitions: Mapping[str, str]) -> pa.Table:
    for name, cell in partitions.items():
        if name not in arrow.column_names:
            arrow = arrow.append_column(name, pa.repeat(pa.scalar(cell, pa.string()), len(arrow)))
    return arrow


def _column_names(arrows: Mapping[str, pa.Table], table: Table, where: str) -> list[str]:
    """Every part must have every column. But JSON leaves nulls out, so there one part with all of them is enough."""
    names = list(dict.fromkeys(name for arrow in arrows.values() for name in arrow.column_names))
    groups: dict[frozenset[str], list[str]] = {}
    for part, arrow in arrows.items():
        groups.setdefault(frozenset(arrow.column_names), []).append(part)
    usual, *others = sorted(groups, key=lambda columns: -len(groups[columns]))
    differences = []
    for columns in others[:5]:
        sides = {"without": usual - columns, "with": columns - usual}
        how = [f"{word} {_few(list(map(repr, sorted(side))), 10)}" for word, side in sides.items() if side]
        differences.append(f"Unlike {_few(groups[usual], 1)}, {_few(groups[columns])} came {' and '.join(how)}.")
    if others and not (table.format == "JSON" and frozenset(names) in groups):
        fix = "Give them all the same columns, or choose those that belong together with a glob."
        if table.format == "CSV" and table.has_header:
            fix += " Each needs the same header and delimiter. If none has a header, set data.read.header=false."
        raise UsageError(f"{where}: the parts of {table.path} differ in their columns. {' '.join(differences)} {fix}")
    table.notes += [f"{difference} A key that a row lacks is a missing value." for difference in differences]
    return names


def _join(arrows: Collection[pa.Table], name: str, notes: list[str]) -> pa.ChunkedArray:
    """One column of all parts, in a type that holds all its cells. A part in which it is all null has no say."""
    pieces = [arrow[name] if arrow.schema.get_field_index(name) >= 0 else pa.nulls(len(arrow)) for arrow in arrows]
    pieces = [pa.nulls(len(cells)) if cells.null_count == len(cells) else cells for cells in pieces]
    if len(kinds := {str(cells.type) for cells in pieces} - {"null"}) > 1:
        pieces = [cells if cells.type == pa.null() else records.standard_column(cells) for cells in pieces]
    with contextlib.suppress(pa.ArrowException):
        return pa.concat_tables([pa.table([cells], [""]) for cells in pieces], promote_options="permissive")[0]
    notes.append(f"Column {name!r} is {_few(sorted(kinds))} in different parts, so it is typed from its cells.")
    return records.to_column([cell for cells in pieces for cell in cells.to_pylist()])


def _merge_notes(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Each kind of note once, with the parts that have it."""
    alike: dict[str, list[tuple[str, str]]] = {}
    for name, note in ((name, note) for name, own in notes.items() for note in own):
        alike.setdefault(re.sub(r"\d|'.*", "", note), []).append((name, note))
    return [f"{_few([name for name, _ in group], 1)}: {group[0][1]}" for group in alike.values()]


def _few(names: Sequence[str], limit: int = 3) -> str:
    return list_first_few(names, limit)
