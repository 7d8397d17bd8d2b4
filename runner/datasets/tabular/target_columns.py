"""A table's target columns: choosing the kind of each, and reading its values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import TARGET, Schema, Target
from runner.datasets.label_sets import LabelSets, are_flags, multilabel_note
from runner.datasets.labels import find_label_typos, look_like_classes, to_label
from runner.datasets.options import TableOptions
from runner.datasets.readers.cells import Table, as_strings, is_text
from runner.datasets.tabular.columns import (
    BOOLEAN_WORDS,
    are_printed_vectors,
    as_floats,
    as_labels,
    as_matrix,
    check_cells,
    column_as,
    factorize,
    is_number,
    parse_column,
)
from runner.datasets.tabular.fields import vector_width
from runner.datasets.tabular.label_lists import LIST_MARKS, are_label_lists, may_be_flags, parse_label_sets
from runner.datasets.targets import OneTarget, TargetValues, one_or_several
from runner.errors import UsageError

TARGET_TYPES = ("number", "category", "boolean", "vector", "multilabel")
_FLAG = r"[01](\.0?)?"


@dataclass(frozen=True)
class LabelledTable:
    """A table with its targets' values, and the rows that have them all."""

    table: Table
    targets: TargetValues
    rows: np.ndarray


class TargetReader:
    """`declared` has each target's type from the config, or None. `schema` is the run's own, `inherited` its parent's.

    The targets were read as text, so that a label such as True keeps its spelling, and are typed here.
    """

    def __init__(
        self,
        table: Table,
        declared: Mapping[str, str | None],
        schema: Schema | None,
        inherited: Schema | None,
        options: TableOptions,
        notes: list[str],
    ) -> None:
        self.table, self.declared, self.options, self.notes = table, declared, options, notes
        self.fitted = {part.name: part for part in schema.target.each()} if schema and schema.target else {}
        self.known = schema or inherited
        self.is_several = len(declared) > 1

    def read(self) -> LabelledTable:
        table, columns = self.table, {name: self._read_column(name) for name in self.declared}
        if self.options.relabel and all(isinstance(values, np.ndarray) for values, _ in columns.values()):
            raise UsageError(f"data.relabel: maps labels, but the target {', '.join(columns)!r} is a number.")
        for name, (_, has_value) in columns.items():
            if not has_value.any():
                raise UsageError(f"data.target: column {name!r} of {table.path} is empty.")
        present = np.logical_and.reduce([has_value for _, has_value in columns.values()])
        gaps = " or ".join(repr(name) for name, (_, has_value) in columns.items() if not has_value.all())
        if not present.any():
            raise UsageError(f"data.target: each row of {table.path} lacks {gaps}. Train on them one at a time.")
        if missing := len(present) - int(present.sum()):
            total, first = len(present), table.locate(int(present.argmin()))
            self.notes.append(
                f"{table.path}: dropped {missing:,} of {total:,} rows for having no {gaps} (first: {first})."
            )
        targets = one_or_several({name: values for name, (values, _) in columns.items()})
        return LabelledTable(table, targets, np.flatnonzero(present))

    def _read_column(self, name: str) -> tuple[OneTarget, np.ndarray]:
        """The values, and whether each row has one."""
        table, written, fitted = self.table, self.table.arrow[name], self.fitted.get(name)
        kind = fitted.kind if fitted else self.declared[name]
        is_declared = kind == "multilabel" and self._has_list_in_each_cell(written, fitted)
        if is_declared or (not kind and self._may_imply_label_lists() and _starts_with_list(written)):
            flag_rows = _flag_rows(written)
            if is_declared or flag_rows is not None or self._look_like_label_lists(written):
                return self._label_sets(name, flag_rows)
        as_text = self.declared[name] == "category" or (self.known and name in self.known.reading.get("text", []))
        if is_text(written.type) and not as_text:
            parse_column(table, name)
        values = table.arrow[name]
        kind = kind or self._infer_kind(name)
        if kind == "multilabel" or (kind == "boolean" and self.is_several):
            flags = column_as(table, name, "boolean")
            return LabelSets.of(np.asarray(flags.fill_null(False)), [name]), np.asarray(flags.is_valid())
        if kind in ("category", "boolean"):
            spellings: list[str] = (
                pc.unique(written).drop_null().to_pylist() if pa.types.is_boolean(values.type) else []
            )
            if known := self.known and self.known.target:
                spellings += next((part for part in known.parts if part.name == name), known).labels
            renames = [(label, label) for label in spellings] + [(rule.old, rule.new) for rule in self.options.relabel]
            return as_labels(column_as(table, name, "category"), renames), np.asarray(values.is_valid())
        numbers = self._numbers(name)
        present = np.asarray(np.isfinite(numbers).reshape(len(numbers), -1).all(1))
        if not (fitted or self.declared[name]) and numbers.shape[1:] > (1,) and are_flags(numbers[present]):
            self.notes.append(multilabel_note(name, "numbers"))
        return numbers, present

    def _has_list_in_each_cell(self, written: pa.ChunkedArray, fitted: Target | None) -> bool:
        """A multi-label column has either a whole set of labels in each cell, or a single flag."""
        if _starts_with_list(written):
            return True
        if fitted:
            return not fitted.is_flag
        cells = _distinct(written)
        if (self.is_several or self.table.conventions.decimal == ",") and _all_match(cells, "[01](,0+)?"):
            return False  # Each cell is one flag, with a decimal comma.
        has_lists = pc.any(pc.match_substring_regex(cells, LIST_MARKS)).as_py()
        return bool(has_lists) or not (self.is_several or _are_booleans(written))

    def _may_imply_label_lists(self) -> bool:
        """Whether a column of lists can be multi-label without being declared so."""
        return self.options.loss_kind == "binary" or (self.is_several and self.options.loss_kind != "number")

    def _look_like_label_lists(self, written: pa.ChunkedArray) -> bool:
        cells = _distinct(written).to_pylist()
        if not self.is_several and len(cells) <= 2:
            return False  # These are the two classes that a binary loss has always told apart.
        return are_label_lists(cells[:1000]) and are_label_lists(cells)

    def _infer_kind(self, name: str) -> str:
        values, options = self.table.arrow[name], self.options
        is_numeric, is_boolean = is_number(values.type), pa.types.is_boolean(values.type)
        if self.is_several:
            if options.loss_kind == "number" and (is_numeric or is_boolean):
                return "number"
            if (is_numeric or is_boolean or options.loss_kind == "binary") and _are_booleans(values):
                return "multilabel"
        if pa.types.is_list(values.type) and is_number(values.type.value_type):
            return "number"
        if _starts_with_list(values):
            if are_printed_vectors(values):
                self.notes.append(f"If the target {name!r} holds vectors of numbers, set data.target_type=number.")
            self.notes.append(multilabel_note(name, "one class for each combination of labels"))
        if not is_numeric or (options.relabel and not self.is_several):
            return "category"
        return "category" if look_like_classes(as_floats(values.drop_null())) else "number"

    def _label_sets(self, name: str, flags: np.ndarray | None) -> tuple[LabelSets, np.ndarray]:
        """An empty cell is a missing value among lists in brackets, and has no labels among those without."""
        table, written, fitted = self.table, self.table.arrow[name], self.fitted.get(name)
        present = np.asarray(written.is_valid()) | (not _starts_with_list(written))
        if flags is not None and may_be_flags(flags.shape[1], fitted):
            sets = LabelSets.of(flags)
        else:
            rows, cells = np.flatnonzero(present), written.filter(present)
            encoded = as_strings(cells).fill_null("").dictionary_encode().combine_chunks()
            renames = {to_label(rule.old): to_label(rule.new) for rule in self.options.relabel}
            distinct, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
            sets = parse_label_sets(distinct, codes, renames, fitted, lambda row: table.place(int(rows[row]), name))
        if not fitted and not sets.by_position:
            counts = tuple(sets.flags.sum(0).tolist())
            self.notes += find_label_typos(Target(TARGET, name, "multilabel", tuple(sets.names), counts))
            if not _starts_with_list(written) and sets.flags.sum(1).max() < 2:
                self.notes.append(f"No row has two labels of {name!r}. If a cell has more, put , ; or | between them.")
        # A row without a value gets a neighbour's, which is not used.
        return sets if present.all() else sets[(present.cumsum() - 1).clip(0)], present

    def _numbers(self, name: str) -> np.ndarray:
        table = self.table
        if not (pa.types.is_list(table.arrow[name].type) or _starts_with_list(table.arrow[name])):
            return as_floats(column_as(table, name, "number"))
        values = column_as(table, name, "vector").combine_chunks()
        width = vector_width(values)
        problem = f"is not a list of {width} numbers. If the lists hold labels, set data.target_type=multilabel"
        check_cells(table, name, pc.equal(pc.list_value_length(values), width), problem)
        return as_matrix(values, width)


def _flag_rows(written: pa.ChunkedArray) -> np.ndarray | None:
    """The filled cells as a matrix, if all are lists of as many 0s and 1s. This is much faster than parsing each."""
    cells = written.drop_null()
    if not _starts_with_list(written) or not _all_match(cells, rf"\[{_FLAG}((,\s*|\s+){_FLAG})*\]"):
        return None
    digits = [cell.replace(".0", "").encode().translate(None, b"[]., \t\n\r\f") for cell in cells.to_pylist()]
    if len(set(map(len, digits))) != 1:
        return None
    return np.frombuffer(b"".join(digits), np.uint8).reshape(len(digits), -1) == ord("1")


def _all_match(cells: pa.Array | pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, f"^(?:{pattern})$")).as_py())


def _distinct(values: pa.ChunkedArray) -> pa.Array:
    return factorize(values)[1].drop_null()


def _starts_with_list(values: pa.ChunkedArray) -> bool:
    first = values[max(pc.index(values.is_valid(), True).as_py(), 0)].as_py()
    return isinstance(first, str) and first[:1] + first[-1:] == "[]"


def _are_booleans(values: pa.ChunkedArray) -> bool:
    """The first 1,000 are tried first, to fail quickly."""
    return all(
        pc.all(pc.is_in(pc.utf8_lower(_distinct(subset)), BOOLEAN_WORDS), min_count=0).as_py()
        for subset in (values[:1000], values)
    )
