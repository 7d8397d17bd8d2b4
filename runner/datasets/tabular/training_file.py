"""Reading a table's training file, and finding the columns that the config names in it."""

from collections.abc import Collection

import pyarrow as pa

from runner.datasets.options import ColumnName, TableOptions
from runner.datasets.readers.table import read_table
from runner.datasets.readers.values import Table
from runner.errors import UsageError, suggest

IGNORED = "it is listed in data.ignore"
_AS_WRITTEN = ("category", "text", "image")
"""Columns that are declared as these are not parsed, so that 007 and 1.10 stay what they are."""


def resolve(table: Table, column: ColumnName, key: str) -> str:
    names = table.arrow.column_names
    if isinstance(column, int) and str(column) not in names and -len(names) <= column < len(names):
        return str(names[column])
    if str(column) in names:
        return str(column)
    hint = f"It has {len(names)} columns." if isinstance(column, int) else suggest(column, names)
    if not table.has_header:
        hint += " It was read as having no header (data.read.header), so columns go by position: -1 is the last."
    raise UsageError(f"{key}: {table.path} has no column {column!r}. {hint}")


def read_training_file(options: TableOptions, as_text: Collection[str]) -> tuple[Table, str, dict[str, str]]:
    """The training file with its target as text, the target's name, and the declared types by name."""
    unparsed = [options.target, *options.ignore]
    unparsed += [field.column for field in options.fields if field.type in _AS_WRITTEN]
    text_names = [*as_text, *(f"column_{column}" if isinstance(column, int) else column for column in unparsed)]
    table = read_table(options.path, options.read, as_text=text_names)
    target, declared = resolve(table, options.target, "data.target"), {}
    for index, field in enumerate(options.fields):
        if (name := resolve(table, field.column, f"data.fields[{index}].column")) in declared:
            raise UsageError(f"data.fields[{index}]: column {name!r} is listed twice.")
        declared[name] = field.type
    for index, column in enumerate(options.ignore):
        if (name := resolve(table, column, f"data.ignore[{index}]")) == target:
            raise UsageError(f"data.ignore[{index}]: {name!r} is the target. Take it out of this list.")
        declared[name] = IGNORED
    if options.target_type:
        declared.setdefault(target, options.target_type)
    if declared.get(target, "number") not in ("number", "category", "boolean", "vector"):
        raise UsageError(f"data.fields: the target {target!r} can be a number or a category, not {declared[target]}.")
    # A column that is counted from the end has no name until the file is read. If parsing changed it, read again.
    from_end = [resolve(table, column, "data") for column in unparsed if isinstance(column, int) and column < 0]
    if any(
        pa.types.is_boolean(table.arrow[name].type)
        or (pa.types.is_floating(table.arrow[name].type) and declared.get(name) in _AS_WRITTEN)
        for name in from_end
    ):
        table = read_table(options.path, options.read, as_text=[*text_names, *from_end])
    return table, target, declared
