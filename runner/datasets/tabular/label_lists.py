"""Cells that each hold a list of labels or of flags, as people and libraries write them."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runner.data.schema import Target
from runner.datasets.label_sets import LabelSets
from runner.datasets.labels import MAX_LABELS, sorted_labels, to_label
from runner.errors import UsageError

MAX_FLAGS = 2**30
"""The limit on rows times labels. The batches are cut from a matrix of that many bytes."""
LIST_MARKS = r"^[\[({]|[,;|]"
"""What tells a cell that holds a list from one that holds a single value."""
_FLAGS = {"0": False, "1": True, "false": False, "true": True}
_NUMBER = re.compile(r"[-+.\de]+|nan", re.IGNORECASE)
_NO_LABEL = re.compile(r"-|0\.|nan|.*e", re.IGNORECASE)
"""Among numbers, what marks an ignored or a soft label. Others may be the labels' codes."""
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CONSTRUCTOR = re.compile(r"^(?:set|array|tensor)\((\[.*\])?(?:,\s*\w+=[^()]*)?\)$", re.DOTALL)
_NESTED = re.compile(rf"[\[(]\s*[\[({{]|\{{\s*(?:{_STRING}|\d+)\s*:")


def are_label_lists(cells: Sequence[str]) -> bool:
    """Whether the cells hold flags, names or the labels' numbers, and not measurements."""
    lists = [_parse_list(cell) for cell in cells]
    items = {item for items in lists for item in items}
    if items <= _FLAGS.keys() or not all(map(_NUMBER.fullmatch, items)):
        return True
    return all(item.isdecimal() for item in items) and len({len(items) for items in lists}) > 1


def may_be_flags(width: int, fitted: Target | None) -> bool:
    """In new data, `[0, 1]` names two labels, unless the run's target is two flags."""
    return fitted is None or width > 2 or fitted.labels == tuple(map(str, range(width)))


def parse_label_sets(
    cells: Sequence[str], codes: np.ndarray, renames: dict[str, str], fitted: Target | None, place: Callable[[int], str]
) -> LabelSets:
    """Rows from the distinct `cells` of a column and each row's position among them. `place` names a row."""
    lists = [_parse_list(cell) for cell in cells]
    lengths = np.array([len(items) for items in lists])
    width = int(np.bincount(lengths[codes]).argmax())
    distinct = {item for items in lists for item in items}
    # Lists of the labels 0 and 1 have at most two items, so longer ones, or ones that are all as long, are flags.
    have_one_length = lengths.min() == lengths.max() > 0
    if distinct <= _FLAGS.keys() and (lengths.max() > 2 or (have_one_length and may_be_flags(width, fitted))):
        if len(odd := np.flatnonzero(lengths[codes] != width)):
            raise UsageError(f"{place(int(odd[0]))}: has {lengths[codes[odd[0]]]} flags, and most rows have {width}.")
        return LabelSets.of(np.array([[_FLAGS[item] for item in items] for items in lists], bool)[codes])
    if found := _first_bad_cell(cells, lists, have_one_length and width > 1 and all(map(_NUMBER.fullmatch, distinct))):
        raise UsageError(f"{place(int((codes == found[0]).argmax()))}: {found[1]}")
    lists = [[renames.get(item, item) for item in items] for items in lists] if renames else lists
    names = sorted_labels({item for items in lists for item in items})
    if len(names) > MAX_LABELS or len(names) * len(codes) > MAX_FLAGS:
        raise UsageError(
            f"data.target: has {len(names):,} labels in {len(codes):,} rows. The limits are {MAX_LABELS:,} labels, and "
            f"{MAX_FLAGS:,} for the two multiplied. Leave out the rare labels."
        )
    position = {name: index for index, name in enumerate(names)}
    flags = np.zeros((len(lists), len(names)), bool)
    flags[np.repeat(np.arange(len(lists)), lengths), [position[item] for items in lists for item in items]] = True
    return LabelSets(flags[codes], names, by_position=False)


def _first_bad_cell(cells: Sequence[str], lists: list[list[str]], are_vectors: bool) -> tuple[int, str] | None:
    """The first cell whose items would make labels that nobody meant, and what is wrong with it."""
    for at, (cell, items) in enumerate(zip(cells, lists, strict=True)):
        if "..." in items and cell.startswith("["):
            return at, "the list was cut short with '...' when it was saved. Save it with tolist(), or as Parquet."
        if _NESTED.match(cell):
            return at, f"{cell!r:.60} is no flat list. Give each row a list of its labels, or of flags."
        if are_vectors and (odd := next(filter(_NO_LABEL.match, items), None)):
            advice = "Give each label a 0 or a 1, or set data.target_type=number."
            return at, f"{odd} is neither a flag nor a label. {advice}"
    return None


def _parse_list(cell: str) -> list[str]:
    """A list as JSON, Python, NumPy or PostgreSQL writes it, or labels with a comma, semicolon or bar between them."""
    cell = _CONSTRUCTOR.sub(r"\1", cell) if cell.endswith(")") else cell
    if is_bracketed := cell[:1] + cell[-1:] in ("[]", "()", "{}"):
        for parse in (json.loads, _python_list):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := parse(cell), list | tuple | set):
                    return [_normalize_label(item) for item in items if item not in (None, "")]
    text = cell[1:-1] if is_bracketed else cell
    separator = r"[\s,;|]" if re.fullmatch(r"([\d.\s,;|]|true|false)*", text, re.IGNORECASE) else "[,;|]"
    return [_normalize_label(item) for item in re.split(separator, text) if item.strip()]


def _python_list(text: str) -> Any:
    """NumPy 2 writes np.int64(1) for 1. An array has no commas, without which Python would join its strings."""
    text = re.sub(rf"({_STRING})|np\.(?:(True|False)_|\w+\(({_STRING}|[^()]*)\))", r"\1\2\3", text)
    return ast.literal_eval(re.sub(rf"({_STRING})\s*,?", r"\1,", text))


@functools.lru_cache(4096, typed=True)
def _normalize_label(item: object) -> str:
    """As a category's label is spelt: 1.0 is "1", and True is "true"."""
    label = re.sub(r"^([01])\.0*$|^(-?\d+)\.0?$", r"\1\2", unicodedata.normalize("NFC", to_label(item).strip()))
    return label.lower() if label.lower() in _FLAGS else label
