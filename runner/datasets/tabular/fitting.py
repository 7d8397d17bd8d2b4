"""Fitting a table's input columns to its training rows."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import LEFT_OUT, Column, Schema, listing
from runner.datasets.images.image_io import Pictures, choose_shape
from runner.datasets.options import TableOptions
from runner.datasets.readers.table import Table
from runner.datasets.scaling import SAMPLE
from runner.datasets.splits import sample
from runner.datasets.tabular.columns import cells, pick
from runner.datasets.tabular.encoding import image_paths
from runner.datasets.tabular.fields import BUILT_IN, fit_field
from runner.datasets.tabular.tokenizer import fit_length, fit_vocabulary
from runner.datasets.tabular.training_file import IGNORED
from runner.datasets.tabular.type_inference import CODE, COUNTER, infer_type
from runner.datasets.transforms import fit_pixels
from runner.errors import UsageError

_GROUPED = "it is data.split.group, so held-out rows have other values"
_TEXT_SAMPLE = 50_000


def fit_columns(
    table: Table,
    names: Sequence[str],
    declared: Mapping[str, str],
    group: str | None,
    train: np.ndarray,
    options: TableOptions,
    parent: Schema | None,
    notes: list[str],
) -> tuple[tuple[Column, ...], tuple[str, ...]]:
    """The columns, and the vocabulary of those that are text."""
    some = sample(train, SAMPLE)
    # The parent's columns come first and in its order, so that its weights meet the same inputs.
    columns = {each.name: each for each in _inherited(parent, names, declared)}
    inherits_text = any(each.type == "text" for each in columns.values())
    new = [name for name in names if name not in columns]
    for name, (kind, reason) in _choose_types(table, new, declared, group, train, some, options).items():
        columns[name] = Column(name, kind, reason)
        if kind not in (LEFT_OUT, "text"):
            columns[name] = _fit(table, name, kind, train, some, options, notes)
        if columns[name].state.get("values") == [] and name not in declared:
            columns[name] = Column(name, LEFT_OUT, "none of its values recurs often enough to be learnt")
    if all(each.type == LEFT_OUT for each in columns.values()):
        counters = [each.name for each in columns.values() if each.detail == COUNTER]
        if not counters:
            reasons = "".join(f" {each.name!r} is left out: {each.detail}." for each in list(columns.values())[:5])
            advice = " A type in data.fields keeps a column." if columns else " Check data.read.delimiter."
            raise UsageError(f"data.path: {table.path} has no column to learn from.{reasons}{advice}")
        columns |= {name: _fit(table, name, "number", train, some, options, notes) for name in counters}
    vocabulary = _fit_texts(table, columns, train, parent.vocabulary if parent and inherits_text else (), notes)
    left_out: dict[str, list[str]] = {}
    for each in columns.values():
        if each.type == LEFT_OUT and each.detail != IGNORED:
            left_out.setdefault(each.detail, []).append(repr(each.name))
    notes += [f"Left out {listing(some, 10)}: {why}. A type in data.fields keeps it." for why, some in left_out.items()]
    return tuple(columns.values()), vocabulary


def _inherited(parent: Schema | None, names: Sequence[str], declared: Mapping[str, str]) -> list[Column]:
    present = set(names) if parent and parent.reading else set()
    return [
        each
        for each in (parent.columns if parent else ())
        if each.name in present and declared.get(each.name, each.type) == each.type
        if each.detail not in (IGNORED, _GROUPED)
    ]


def _choose_types(
    table: Table,
    names: Sequence[str],
    declared: Mapping[str, str],
    group: str | None,
    train: np.ndarray,
    some: np.ndarray,
    options: TableOptions,
) -> dict[str, tuple[str, str]]:
    """Each column's type, with the reason if it is left out."""
    chosen, tops = {}, {}
    for name in names:
        kind, reason = declared.get(name) or options.input_type, ""
        if kind == IGNORED or (kind is None and name == group):
            kind, reason = LEFT_OUT, kind or _GROUPED
        elif kind is None:
            values = pick(table.arrow[name], some)
            kind, reason = infer_type(name, table.arrow[name], train, values)
            if kind == "image" and not _has_images(table, name):
                kind, reason = LEFT_OUT, "it names image files that are not there"
            if kind == CODE:
                tops[name] = pc.max(values).as_py()
        chosen[name] = kind, reason
    # Many columns on one scale are measurements, such as pixels or ratings, and overfit as categories.
    sharing = Counter(tops.values())
    return chosen | {name: ("number", "") for name, top in tops.items() if sharing[top] > 10}


def _has_images(table: Table, name: str) -> bool:
    return any(os.path.isfile(path or "") for path in image_paths(table, table.arrow[name].drop_null()[:20]))


def _fit(
    table: Table, name: str, kind: str, train: np.ndarray, some: np.ndarray, options: TableOptions, notes: list[str]
) -> Column:
    whole = cells(table, name, "number" if kind == CODE else kind)
    if kind == "image":
        paths = [path for path in image_paths(table, pick(whole, sample(train, 200))) if path]
        if not paths:
            raise UsageError(f"data.fields: column {name!r} names no images in the training rows.")
        return fit_pixels(name, Pictures(paths, choose_shape(paths, options.size, notes))[np.arange(len(paths))])
    values = pick(whole, some if kind in BUILT_IN or kind == CODE else train)
    state, detail = fit_field("category" if kind == CODE else kind, values)
    if len(some) < len(train) and kind == "category" and (state["rare"] or len(state["values"]) < 2):
        state, detail = fit_field(kind, pick(whole, train))  # what is rare in a sample may be common enough in all
    if kind == CODE:
        kind, state, detail = "category", state | fit_field("number", values)[0], f"{detail}; also as a number"
    missing = np.asarray(whole.is_null())[train].mean() if whole.null_count else 0
    if missing and kind in ("number", "boolean", "date", "vector") and not options.input_type:
        state, detail = state | {"indicator": True}, f"{detail}; {missing:.1%} missing, with an indicator"
    return Column(name, kind, detail, state)


def _fit_texts(
    table: Table, columns: dict[str, Column], train: np.ndarray, vocabulary: tuple[str, ...], notes: list[str]
) -> tuple[str, ...]:
    """Fit the new text columns in place, with one vocabulary for all."""
    names = [each.name for each in columns.values() if each.type == "text" and not each.state]
    texts = {name: pick(cells(table, name, "text"), sample(train, _TEXT_SAMPLE)) for name in names}
    vocabulary = vocabulary or (fit_vocabulary(list(texts.values())) if texts else ())
    for name, values in texts.items():
        length, cut = fit_length(values, pa.array(vocabulary, pa.large_string()))
        detail = f"up to {length} tokens, from a vocabulary of {len(vocabulary):,}"
        columns[name] = replace(columns[name], detail=detail, state={"length": length})
        if cut:
            notes.append(f"Column {name!r} is cut to {length} tokens, which shortens {cut:.1%} of its training rows.")
    return vocabulary
