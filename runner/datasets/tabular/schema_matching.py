"""Comparing a new table with the one that a model was trained on."""

import numpy as np
import pyarrow.compute as pc

from runner.data.schema import Schema
from runner.datasets.readers.cells import Table
from runner.datasets.tabular.columns import as_floats, factorize
from runner.datasets.tabular.encoding import column_values
from runner.errors import UsageError, did_you_mean


def match_columns(table: Table, schema: Schema, where: str, labelled: bool) -> None:
    """Refuse a table that lacks a needed column, and note unusable values. Names may differ in letter case."""
    assert schema.target is not None
    needed = [column.name for column in schema.used_columns] + [*schema.target.sources] * labelled
    names, known = table.arrow.column_names, {*needed, *schema.reading["columns"]}
    unmatched: dict[str, list[str]] = {}
    for name in names:
        if name not in known:
            unmatched.setdefault(name.casefold(), []).append(name)
    present, renamed = set(names), {}
    for name in (name for name in needed if name not in present):
        if len(unmatched.get(name.casefold(), ())) != 1:
            hint = did_you_mean(name, (other for alike in unmatched.values() for other in alike))
            hint = hint or "Add it; its cells may be empty if it is not the target."
            raise UsageError(f"{where}: {table.path} has no column {name!r}, which the model needs. {hint}")
        renamed[unmatched.pop(name.casefold())[0]] = name
    if renamed:
        table.arrow = table.arrow.rename_columns([renamed.get(name, name) for name in names])
        written, name = next(iter(renamed.items()))
        table.notes.append(f"Names are matched without their letter case: {written!r} is read as {name!r}.")
    table.notes += _find_unusable_values(table, schema)


def _find_unusable_values(table: Table, schema: Schema) -> list[str]:
    """Notes on rows that get a prediction although they have an unknown category, or no input value at all."""
    notes, used = [], schema.used_columns
    for column in (column for column in used if column.type == "category"):
        codes, names = factorize(column_values(table, column))
        values, known = names.to_pylist(), {*column.state["values"], None}
        if len(rows := np.flatnonzero(np.array([value not in known for value in values])[codes])):
            first = values[codes[rows[0]]]
            hint = did_you_mean(first, filter(None, column.state["values"]))
            notes.append(
                f"Column {column.name!r} has a value that was rare or absent in training in {len(rows):,} of "
                f"{len(codes):,} rows (first: {first!r:.60}, {table.locate(int(rows[0]))}). {hint}".rstrip()
            )
    for column in (column for column in used if column.state.get("whole")):
        cells = column_values(table, column)
        numbers = as_floats(pc.list_flatten(cells) if "length" in column.state else cells)
        if len(cut := numbers[numbers % 1 > 0]):
            notes.append(
                f"Column {column.name!r} had only whole numbers in training, so the model gets {len(cut):,} of its "
                f"numbers without their fractions (first: {cut[0]:g})."
            )
    arrays = [table.arrow[column.name] for column in used]
    if all(array.null_count for array in arrays):
        empty = np.flatnonzero(np.logical_and.reduce([np.asarray(array.is_null()) for array in arrays]))
        if len(empty):
            first = table.locate(int(empty[0]))
            notes.append(f"{len(empty):,} of {len(table.arrow):,} rows hold no value that is used (first: {first}).")
    return notes
