"""Fitting a table's input columns to its training rows."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import LEFT_OUT, Column, Schema, abbreviate
from runner.datasets.images.conversion import SAMPLE_IMAGES, stored_ranges
from runner.datasets.images.image_io import LazyImages, choose_shape, ranges_for_files
from runner.datasets.options import TableOptions
from runner.datasets.readers.cells import Table
from runner.datasets.scaling import SAMPLE_SIZE
from runner.datasets.splits import sample
from runner.datasets.tabular.columns import column_as, find_column, take
from runner.datasets.tabular.encoding import image_paths
from runner.datasets.tabular.fields import BUILT_IN, fit_field
from runner.datasets.tabular.tokenizer import fit_length, fit_vocabulary
from runner.datasets.tabular.type_inference import INTEGER_CODE, ROW_COUNTER, infer_type
from runner.datasets.transforms import fit_pixels
from runner.errors import UsageError

IGNORED = "it is listed in data.ignore"
_GROUPED = "it is data.split.group, so held-out rows have other values"
_TEXT_SAMPLE = 50_000


class ColumnFitter:
    """Chooses a type for each input column of a table, and fits it to the rows in `train`."""

    def __init__(self, table: Table, train: np.ndarray, options: TableOptions, notes: list[str]) -> None:
        self.table, self.train, self.options, self.notes = table, train, options, notes
        self.sampled = sample(train, SAMPLE_SIZE)
        self.missing_images: list[str] = []
        """The first paths in each column that was left out for lack of its files."""

    def fit(
        self, names: Sequence[str], declared: Mapping[str, str], inherited: Schema | None
    ) -> tuple[tuple[Column, ...], tuple[str, ...]]:
        """The columns, and the vocabulary of those that are text."""
        # Inherited columns come first and in their old order, so that the pretrained weights get the same inputs.
        columns = {column.name: column for column in _inherited_columns(inherited, names, declared)}
        columns |= {name: self._fit_image(name, old) for name, old in columns.items() if old.type == "image"}
        inherits_text = any(column.type == "text" for column in columns.values())
        new = [name for name in names if name not in columns]
        for name, (kind, reason) in self._choose_types(new, declared).items():
            columns[name] = Column(name, kind, reason) if kind in (LEFT_OUT, "text") else self._fit_column(name, kind)
            if columns[name].state.get("values") == [] and name not in declared:
                columns[name] = Column(name, LEFT_OUT, "none of its values recurs often enough to be learnt")
        if all(column.type == LEFT_OUT for column in columns.values()):
            counters = [column.name for column in columns.values() if column.detail == ROW_COUNTER]
            if not counters:
                reasons = "".join(f" {col.name!r} is left out: {col.detail}." for col in list(columns.values())[:5])
                advice = " A type in data.fields keeps a column." if columns else " Check data.read.delimiter."
                raise UsageError(f"data.path: {self.table.path} has no column to learn from.{reasons}{advice}")
            columns |= {name: self._fit_column(name, "number") for name in counters}
        vocabulary = self._fit_texts(columns, inherited.vocabulary if inherited and inherits_text else ())
        left_out: dict[str, list[str]] = {}
        for column in columns.values():
            if column.type == LEFT_OUT and column.detail != IGNORED:
                left_out.setdefault(column.detail, []).append(repr(column.name))
        for reason, keys in left_out.items():
            self.notes.append(f"Left out {abbreviate(keys, 10)}: {reason}. A type in data.fields keeps it.")
        return tuple(columns.values()), vocabulary

    def _choose_types(self, names: Sequence[str], declared: Mapping[str, str]) -> dict[str, tuple[str, str]]:
        """Each column's type, with the reason if it is left out."""
        table, split = self.table, self.options.split
        group = None if split.group is None else find_column(table, split.group, "data.split.group")
        chosen, maxima = {}, {}
        for name in names:
            kind, reason = declared.get(name) or self.options.input_type, ""
            if kind == IGNORED or (kind is None and name == group):
                kind, reason = LEFT_OUT, kind or _GROUPED
            elif kind is None:
                values = take(table.arrow[name], self.sampled)
                kind, reason = infer_type(name, table.arrow[name], self.train, values)
                if kind == "image" and not any(map(os.path.isfile, paths := _first_images(table, name))):
                    self.missing_images += paths
                    kind, reason = LEFT_OUT, "it names image files that are not there"
                if kind == INTEGER_CODE:
                    maxima[name] = pc.max(values).as_py()
            chosen[name] = kind, reason
        # Many integer columns with one maximum are measurements, such as pixels, and would overfit as categories.
        sharing = Counter(maxima.values())
        return chosen | {name: ("number", "") for name, maximum in maxima.items() if sharing[maximum] > 10}

    def _fit_column(self, name: str, kind: str) -> Column:
        if kind == "image":
            return self._fit_image(name)
        train, sampled = self.train, self.sampled
        full = column_as(self.table, name, "number" if kind == INTEGER_CODE else kind)
        values = take(full, sampled if kind in BUILT_IN or kind == INTEGER_CODE else train)
        state, detail = fit_field("category" if kind == INTEGER_CODE else kind, values)
        if len(sampled) < len(train) and kind == "category" and (state["rare"] or len(state["values"]) < 2):
            state, detail = fit_field(kind, take(full, train))  # what is rare in a sample may be common enough in all
        if kind == INTEGER_CODE:
            kind, state, detail = "category", state | fit_field("number", values)[0], f"{detail}; also as a number"
        missing = np.asarray(full.is_null())[train].mean() if full.null_count else 0
        if missing and kind in ("number", "boolean", "date", "vector") and not self.options.input_type:
            state, detail = state | {"indicator": True}, f"{detail}; {missing:.1%} missing, with an indicator"
        return Column(name, kind, detail, state)

    def _fit_image(self, name: str, inherited: Column | None = None) -> Column:
        names = take(column_as(self.table, name, "image"), sample(self.train, SAMPLE_IMAGES))
        paths = [path for path in image_paths(self.table, names) if path]
        if not paths and not inherited:
            raise UsageError(f"data.fields: column {name!r} names no images in the training rows.")
        shape = inherited.state["shape"] if inherited else choose_shape(paths, self.options.size, self.notes)
        ranges = ranges_for_files(paths, shape, inherited, self.notes)
        if inherited and ranges == stored_ranges(inherited.state):
            return inherited
        return fit_pixels(name, LazyImages(paths, shape, ranges)[np.arange(len(paths))], ranges)

    def _fit_texts(self, columns: dict[str, Column], vocabulary: tuple[str, ...]) -> tuple[str, ...]:
        """Fit the new text columns in place, with one vocabulary for all."""
        names = [column.name for column in columns.values() if column.type == "text" and not column.state]
        texts = {name: take(column_as(self.table, name, "text"), sample(self.train, _TEXT_SAMPLE)) for name in names}
        vocabulary = vocabulary or (fit_vocabulary(list(texts.values())) if texts else ())
        for name, values in texts.items():
            length, cut = fit_length(values, pa.array(vocabulary, pa.large_string()))
            detail = f"up to {length} tokens, from a vocabulary of {len(vocabulary):,}"
            columns[name] = Column(name, "text", detail, {"length": length})
            if cut:
                note = f"Column {name!r} is cut to {length} tokens, which shortens {cut:.1%} of its training rows."
                self.notes.append(note)
        return vocabulary


def _inherited_columns(inherited: Schema | None, names: Sequence[str], declared: Mapping[str, str]) -> list[Column]:
    present = set(names) if inherited and inherited.reading else set()
    return [
        column
        for column in (inherited.columns if inherited else ())
        if column.name in present and declared.get(column.name, column.type) == column.type
        if column.detail not in (IGNORED, _GROUPED)
    ]


def _first_images(table: Table, name: str) -> list[str]:
    return list(filter(None, image_paths(table, table.arrow[name].drop_null()[:20])))
