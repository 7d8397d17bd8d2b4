"""`data=table`: reading the files, and fitting and encoding their rows."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from runner.data.schema import LEFT_OUT, SPLITS, TARGET, Column, FittedData, Schema, Split, held_out
from runner.datasets.images.image_io import LazyImages
from runner.datasets.options import TableOptions, config_key, target_keys
from runner.datasets.parts.files import find_leaking_parts, suffix_of, table_files
from runner.datasets.parts.reading import read_file_or_parts
from runner.datasets.readers.cells import Conventions, Table, is_text
from runner.datasets.readers.table import table_from_rows
from runner.datasets.tabular import conventions
from runner.datasets.tabular.columns import find_column
from runner.datasets.tabular.encoding import describe_inputs, encode_rows
from runner.datasets.tabular.fitting import IGNORED, ColumnFitter
from runner.datasets.tabular.missing_codes import find_missing_codes
from runner.datasets.tabular.problems import find_problems
from runner.datasets.tabular.schema_matching import match_columns
from runner.datasets.tabular.source_rows import TableRows
from runner.datasets.tabular.splitting import split_table
from runner.datasets.tabular.target_columns import TARGET_TYPES, LabelledTable, TargetReader
from runner.datasets.targets import encode_target, fit_target
from runner.errors import UsageError

_AS_WRITTEN = ("category", "text", "image", "multilabel")
"""Columns that are declared as these are not parsed, so that 007 and 1.10 stay what they are."""


def load(options: TableOptions, schema: Schema | None, inherited: Schema | None) -> FittedData:
    notes: list[str] = []
    warnings: list[str] = []
    table, targets, declared = _read_training_file(options, schema, inherited)
    source = TargetReader(table, targets, schema, inherited, options, notes).read()
    notes[:0] = [f"{table.path}: {note}" for note in table.notes]
    held_out_paths = options.held_out_paths()
    warnings += find_leaking_parts(options.path, held_out_paths)
    parts = split_table(source, options, held_out_paths, notes, warnings)
    missing: list[str] = []
    if schema is None:
        train = parts["train"]
        target = fit_target(next(iter(targets)), source.targets[train], inherited, notes)
        names = [name for name in table.arrow.column_names if name not in targets]
        fitter = ColumnFitter(table, train, options, notes)
        columns, vocabulary = fitter.fit(names, declared, inherited)
        missing = fitter.missing_images
        inputs = describe_inputs(table, columns, vocabulary)
        schema = Schema(inputs, target, columns, vocabulary, _describe_reading(table, columns, targets, options))
        notes += _find_missing_codes(table, train, schema)
        warnings += find_problems(source, train, target, columns, declared)
    splits = _encode(source, schema, parts, warnings)
    for part, path in held_out_paths.items():
        splits[part] = _read_labelled(path, schema, options, config_key(part, "path"), notes, warnings)
    images = (column for split in splits.values() for column in split.rows.values() if isinstance(column, LazyImages))
    files = sorted({path for column in images for path in column.sources if path})
    reread = functools.partial(_read_training_rows, options, schema, parts["train"])
    return FittedData(
        schema,
        splits["train"],
        *held_out(splits),
        notes,
        warnings,
        files=files,
        read_table_rows=reread,
        missing_files=missing,
    )


@contextlib.contextmanager
def _explain_fixed_read_options() -> Iterator[None]:
    """A reader's advice may be to set a key, which only training can do."""
    try:
        yield
    except UsageError as error:
        if "data.read." not in str(error):
            raise
        fix = "A trained model keeps the data.read of its run, so write the new rows as the training file has them."
        raise UsageError(f"{error} {fix}") from None


@_explain_fixed_read_options()
def read(source: Any, schema: Schema, options: TableOptions, labelled: bool, warnings: list[str]) -> tuple[Split, Any]:
    if labelled:
        return _read_labelled(source, schema, options, "FILE", warnings, warnings), None
    if not isinstance(source, str | os.PathLike):
        source = _name_rows(source, schema)
    table = _read_new_data(source, schema, options, "FILE")
    match_columns(table, schema, "FILE", labelled=False)
    warnings += [f"{table.path}: {note}" for note in table.notes]
    rows = encode_rows(table, schema, {"all": np.arange(len(table.arrow))})["all"]
    return rows, _read_new_data(source, schema, options, "FILE", as_written=True).arrow


def _read_training_file(
    options: TableOptions, schema: Schema | None, inherited: Schema | None
) -> tuple[Table, dict[str, str | None], dict[str, str]]:
    """The training file with its targets as text, and by name the declared types of the targets and of the inputs."""
    known = schema or inherited
    as_text = known.reading.get("text", []) if known else []
    fallback = conventions.for_training_file(schema, inherited)
    given = target_keys(options.target)
    unparsed = [*given.values(), *options.ignore]
    unparsed += [field.column for field in options.fields if field.type in _AS_WRITTEN]
    text_names = [*as_text, *(f"column_{column}" if isinstance(column, int) else column for column in unparsed)]
    table = read_file_or_parts(options.path, options.read, as_text=text_names, fallback=fallback)
    targets: dict[str, str | None] = {}
    declared: dict[str, str] = {}
    for key, column in given.items():
        if (name := find_column(table, column, key)) in targets:
            raise UsageError(f"{key}: column {name!r} is listed twice.")
        targets[name] = options.target_type
    for index, field in enumerate(options.fields):
        if (name := find_column(table, field.column, f"data.fields[{index}].column")) in declared:
            raise UsageError(f"data.fields[{index}]: column {name!r} is listed twice.")
        if name in targets and field.type not in TARGET_TYPES:
            raise UsageError(
                f"data.fields: the target {name!r} can be a number or a category, not {field.type}. "
                "With any number of labels in a row, it is multilabel."
            )
        if name not in targets and field.type == "multilabel":
            raise UsageError(
                f"data.fields[{index}].type: only a target is multilabel. Read {name!r} as text or vector."
            )
        declared[name] = field.type
    for index, column in enumerate(options.ignore):
        if (name := find_column(table, column, f"data.ignore[{index}]")) in targets:
            raise UsageError(f"data.ignore[{index}]: {name!r} is the target. Take it out of this list.")
        declared[name] = IGNORED
    targets = {name: declared.pop(name, kind) for name, kind in targets.items()}
    # A column that is counted from the end has no name until the file is read. If parsing changed it, read again.
    from_end = [find_column(table, column, "data") for column in unparsed if isinstance(column, int) and column < 0]
    if any(
        pa.types.is_boolean(table.arrow[name].type)
        or (pa.types.is_floating(table.arrow[name].type) and (declared | targets).get(name) in _AS_WRITTEN)
        for name in from_end
    ):
        text_names += from_end
        table = read_file_or_parts(options.path, options.read, as_text=text_names, fallback=fallback)
    if schema is None or fallback is None:
        names = [name for name, kind in targets.items() if kind not in _AS_WRITTEN]
        mark = conventions.shown_by_targets(table, names, fallback, inherited)
        if mark and all(file.is_file() for file in table_files(options.path)):  # A pipe is read once.
            table = read_file_or_parts(options.path, options.read, as_text=text_names, fallback=Conventions(mark))
            if fallback and table.conventions.decimal == mark:
                table.notes.append(
                    f"The decimal mark is taken to be {mark!r} as in the target, although the source's data had "
                    f"{fallback.decimal!r}. If that is wrong for the other columns, set data.read.decimal."
                )
    return table, targets, declared


def _read_training_rows(options: TableOptions, schema: Schema, rows: np.ndarray) -> TableRows:
    table, targets, declared = _read_training_file(options, schema, None)
    unparsed = [name for name, kind in declared.items() if kind == IGNORED]
    return TableRows(table, rows, unparsed + [name for name in targets if name not in schema.reading["text"]])


def _layouts(schema: Schema) -> list[list[str]]:
    """The columns that rows without names may have: all, all but the target, or those that the model reads."""
    names = schema.reading["columns"]
    used = {column.name for column in schema.used_columns}
    inputs = [name for name in names if schema.target and name not in schema.target.sources]
    return [names, inputs, [name for name in inputs if name in used]]


def _name_rows(rows: Any, schema: Schema) -> Any:
    """Lists of cells, or lone values for a model of one column, as dicts."""
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    if not isinstance(rows, list | tuple) or not rows or hasattr(rows[0], "keys"):
        return rows
    by_width = {len(names): names for names in _layouts(schema)}
    rows = [row if isinstance(row, list | tuple) else [row] for row in rows]
    if len(widths := {len(row) for row in rows}) > 1 or not widths <= by_width.keys():
        raise UsageError(f"Give each row as a dict, or as a list of these columns: {', '.join(_layouts(schema)[-1])}.")
    return [dict(zip(by_width[len(row)], row, strict=True)) for row in rows]


def _read_new_data(source: Any, schema: Schema, options: TableOptions, where: str, as_written: bool = False) -> Table:
    """Another file, or Python's rows, read as the training file was."""
    assert schema.target is not None
    left_out = [column.name for column in schema.columns if column.type == LEFT_OUT]
    as_text: Collection[str] | bool = as_written or [*schema.reading["text"], *left_out, *schema.target.sources]
    fallback = conventions.from_stored(schema)
    read_as, is_file = options.read, isinstance(source, str | os.PathLike)
    # The training file's layout, and an older rule for the numbers of its format, do not apply to another format.
    if is_other_format := where == "FILE" and not (is_file and suffix_of(source) == suffix_of(options.path)):
        fallback = replace(fallback, keeps_numbers=True)
    if not is_file:
        table = table_from_rows(source, read_as, as_text=as_text, fallback=fallback)
        if not len(table.arrow):
            raise UsageError("There are no rows to read.")
        return table
    if is_other_format:
        read_as = replace(read_as, format=None, encoding=None, delimiter=None, skip_rows=None, header=None, sheet=None)
    return read_file_or_parts(
        source, read_as, layouts=_layouts(schema), as_text=as_text, fallback=fallback, where=where
    )


def _read_labelled(
    path: Any, schema: Schema, options: TableOptions, where: str, notes: list[str], warnings: list[str]
) -> Split:
    assert schema.target is not None
    table = _read_new_data(path, schema, options, where)
    match_columns(table, schema, where, labelled=True)
    labelled = TargetReader(table, dict.fromkeys(schema.target.sources), schema, None, options, notes).read()
    notes += [f"{table.path}: {note}" for note in table.notes]
    if where != "FILE":  # The note's advice is a key that only training can set.
        notes += _find_missing_codes(table, labelled.rows, schema)
    return _encode(labelled, schema, {"all": labelled.rows}, warnings)["all"]


def _describe_reading(
    table: Table, columns: Sequence[Column], targets: Collection[str], options: TableOptions
) -> dict[str, Any]:
    """What the schema stores about the training file, so that later files are read alike."""
    used = [*(column.name for column in columns if column.type != LEFT_OUT), *targets]
    text = [name for name in used if is_text(table.arrow[name].type)]
    suffixes = {suffix_of(path) for path in options.paths()}
    stored = conventions.to_stored(table.conventions, is_all_csv=table.format == "CSV" and len(suffixes) == 1)
    return {"columns": table.arrow.column_names, "text": text, "conventions": stored}


def _find_missing_codes(table: Table, rows: np.ndarray, schema: Schema) -> list[str]:
    assert schema.target is not None
    inputs = [column.name for column in schema.columns if column.type in ("number", "category", "raw")]
    return find_missing_codes(table, rows, [*inputs, *schema.target.sources])


def _encode(
    source: LabelledTable, schema: Schema, parts: dict[str, np.ndarray], warnings: list[str]
) -> dict[str, Split]:
    assert schema.target is not None
    splits = encode_rows(source.table, schema, parts)
    for part, rows in parts.items():
        where = f"{source.table.path} ({part} rows)" if part in SPLITS else source.table.path
        targets = source.targets[rows]
        splits[part].rows[TARGET] = encode_target(schema.target, targets, where, warnings, can_relabel=True)
    return splits
