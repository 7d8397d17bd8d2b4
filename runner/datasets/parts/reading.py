"""Each part is parsed alone but left untyped, so that the columns are typed once, over all rows."""

import bisect
import contextlib
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from runner.datasets.parts import joining
from runner.datasets.parts.files import Parts, find_parts
from runner.datasets.readers import grid
from runner.datasets.readers import table as one_file
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.text_file import NoRows
from runner.datasets.readers.values import Conventions, Table
from runner.errors import UsageError


def read_table(
    path: str | os.PathLike[str],
    options: ReadOptions,
    *,
    layouts: grid.Layouts = (),
    as_text: Collection[str] | bool = (),
    fallback: Conventions | None = None,
    where: str = "data.path",
) -> Table:
    """As the readers' `read_table`, where `path` may also be a folder or a glob."""
    if (parts := find_parts(path)) is None:
        return one_file.read_table(path, options, layouts=layouts, as_text=as_text, fallback=fallback, where=where)
    _check(parts, path, where)
    table = _PartReader(parts, options, layouts, where).read_all(str(path))
    if table.format == "CSV":
        joining.parse_floats(table, as_text)
    return one_file.clean(table, as_text, fallback)


class _PartReader:
    def __init__(self, parts: Parts, options: ReadOptions, layouts: grid.Layouts, where: str) -> None:
        self.parts, self.options, self.layouts, self.where = parts, options, layouts, where
        self.first: Table | None = None
        """The first part that has rows, without them. A later part may be too short to show its own layout."""
        self.starts = [0]

    def read_all(self, path: str) -> Table:
        arrows, lone_headers, footers, notes = {}, {}, list[int](), {}
        for name in self.parts.names:
            part = self._read(name, self.first)
            part.locate = self._locate  # Its own would keep the file open.
            self.starts.append(end := self.starts[-1] + len(part.arrow))
            footers += range(end - part.footer_rows, end)
            notes[name] = part.notes if len(part.arrow) else ["There are no rows."]
            if len(part.arrow):
                self.first = self.first or replace(part, arrow=part.arrow.schema.empty_table())
                self._check_format(path, self.first, part)
                arrows[name] = _with_columns(part.arrow, _partitions(self.parts.root, name))
            elif part.format == "CSV":
                lone_headers[name] = part.arrow
        if (first := self.first) is None:
            raise UsageError(
                f"{self.where}: {path} has no rows in any part ({_few(self.parts.names)}). Check the job that wrote "
                "it, and data.read.skip_rows if it is set."
            )
        # A lone header with other names counts as a part that differs, since it may be a row of words.
        arrows |= {name: arrow for name, arrow in lone_headers.items() if not _words(arrow) <= _words(first.arrow)}
        table = Table(pa.table({}), path, self._locate, first.format, first.has_header, options=self.options)
        table.notes = _describe(self.parts, notes)
        table.arrow = joining.join(arrows.values(), _column_names(arrows, table, self.where))
        joining.drop_footers(table, footers)
        return table

    def _read(self, name: str, first: Table | None) -> Table:
        part = Table(pa.table({}), str(self.parts.root / name), options=self.options, is_part=True)
        if first and not first.has_header:
            part.options = replace(first.options, header=False, skip_rows=self.options.skip_rows or 0)
        elif first and first.options.delimiter not in tuple(",;|\t"):  # These four show in each part's header.
            part.options = first.options
        in_folders = _partitions(self.parts.root, name)
        layouts = [*([key for key in keys if key not in in_folders] for keys in self.layouts), *self.layouts]
        with contextlib.suppress(NoRows):
            one_file.parse_file(part, [first.arrow.column_names] if first else layouts, self.where, as_text=True)
        # `split` leaves the header in the first part alone. But a row of words may be a header with other names.
        lacks_header = first and first.has_header and not part.has_header and len(part.arrow)
        if lacks_header and not any(map(grid.is_value, grid.to_rows(part.arrow[:1])[0])):
            part = Table(pa.table({}), part.path, options=replace(part.options, header=True), is_part=True)
            one_file.parse_file(part, (), self.where, as_text=True)
        one_file.name_columns(part)
        return part

    def _locate(self, row: int) -> str:
        """The part is read again, since thousands of files cannot all be kept open."""
        index = bisect.bisect(self.starts, row) - 1
        name, start = self.parts.names[index], self.starts[index]
        return f"{name}, {self._read(name, self.first if start else None).locate(row - start)}"

    def _check_format(self, path: str, first: Table, part: Table) -> None:
        if part.format != first.format:
            raise UsageError(
                f"{self.where}: {path} mixes formats: {first.path} is {first.format}, and {part.path} is "
                f"{part.format}. Choose one with a glob, such as {self.parts.root}/**/*{Path(first.path).suffix}"
            )


def _check(parts: Parts, path: str | os.PathLike[str], where: str) -> None:
    if not parts.names:
        inside = _few(sorted(name for name in os.listdir(parts.root) if name[0] != "."), 12) or "nothing"
        raise UsageError(f"{where}: {path} leads to no file of a table. The folder {parts.root} holds {inside}.")
    if os.path.isdir(os.path.join(os.path.expanduser(path), "_delta_log")):
        raise UsageError(
            f"{where}: {path} is a Delta Lake table, whose files also hold the rows that were since changed or "
            f"deleted. Export it as Parquet, or read all those rows with the glob {parts.root}/**/*.parquet"
        )


def _partitions(root: Path, name: str) -> dict[str, str]:
    """The keys and values of a part's folders, such as Hive's year=2020. The root may itself be such a folder."""
    above = list(itertools.takewhile(lambda folder: "=" in folder, reversed(root.parts)))
    pairs = (
        map(unquote, folder.split("=", 1)) for folder in [*reversed(above), *Path(name).parts[:-1]] if "=" in folder
    )
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _with_columns(arrow: pa.Table, constants: Mapping[str, str]) -> pa.Table:
    for name, cell in constants.items():
        if name not in arrow.column_names:
            arrow = arrow.append_column(name, pa.repeat(pa.scalar(cell, pa.string()), len(arrow)))
    return arrow


def _words(arrow: pa.Table) -> set[str]:
    """One line alone does not show whether spaces separate its cells."""
    return set(" ".join(arrow.column_names).split())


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
            fix += " If the parts have no header, set data.read.header=false."
        raise UsageError(f"{where}: the parts of {table.path} differ in their columns. {' '.join(differences)} {fix}")
    table.notes += [f"{difference} A key that a row lacks is a missing value." for difference in differences]
    return names


def _describe(parts: Parts, notes: Mapping[str, Sequence[str]]) -> list[str]:
    """What was read and what was not, and each kind of note on the parts once."""
    alike: dict[str, list[tuple[str, str]]] = {}
    for name, note in ((name, note) for name, own in notes.items() for note in own):
        alike.setdefault(re.sub(r"\d|'.*", "", note), []).append((name, note))
    found = [f"The parts are {_few(parts.names)}."]
    found += [f"Left out {_few(parts.others)}, for not being named like the parts."] if parts.others else []
    return found + [f"{_few([name for name, _ in group], 1)}: {group[0][1]}" for group in alike.values()]


def _few(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
