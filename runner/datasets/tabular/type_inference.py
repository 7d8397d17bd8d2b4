"""What type a column is, or why it is left out."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import LEFT_OUT
from runner.datasets.images.image_io import SUFFIXES
from runner.datasets.readers.cells import is_text
from runner.datasets.tabular.columns import are_printed_vectors, as_floats, is_number
from runner.datasets.tabular.tokenizer import UNSPACED

INTEGER_CODE = "code"
"""Integers with few distinct values. The model gets them both as a category and as a number."""
ROW_COUNTER = "it counts the rows, like an id"
_MAX_CODES = 32
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|index|idx|no|nr)\.?$|^id[\W_]|^unnamed)|[a-z](ID|Id)$")


def infer_type(name: str, full: pa.ChunkedArray, train: np.ndarray, sampled: pa.Array) -> tuple[str, str]:
    """A type, or `LEFT_OUT` with the reason. `sampled` is a sample of the `train` rows of the column `full`."""
    if pa.types.is_nested(sampled.type) and not pa.types.is_list(sampled.type):
        return LEFT_OUT, "it holds mappings or other nested values"
    present = sampled.drop_null()
    if len(present) < len(sampled) / 20 or (not pa.types.is_list(sampled.type) and len(pc.unique(sampled[:1000])) == 1):
        sampled = full.take(train).combine_chunks()  # a sample may have missed the few rows that differ
        present = sampled.drop_null()
    if len(present) < min(len(sampled) / 20, 1000):
        return LEFT_OUT, f"only {len(present):,} of {len(sampled):,} training rows have a value"
    if pa.types.is_list(sampled.type):
        lengths = pc.unique(pc.list_value_length(present)).to_pylist()
        if is_number(sampled.type.value_type) and len(lengths) == 1 and lengths[0]:
            return "vector", ""
        return LEFT_OUT, "it holds lists that are not equally many numbers"
    count = len(pc.unique(present))
    if count == 1:
        return ("category", "") if sampled.null_count else (LEFT_OUT, "it is the same in every training row")
    if pa.types.is_boolean(sampled.type):
        return "boolean", ""
    if pa.types.is_timestamp(sampled.type):
        return "date", ""
    if is_text(sampled.type):
        kind, reason = _text_type(name, present, count)
        return ("vector", "") if kind != "category" and are_printed_vectors(full) else (kind, reason)
    numbers = as_floats(present)
    if not (numbers == np.floor(numbers)).all():
        return "number", ""
    if count > max(len(present) / 2, 10) and _ID_NAME.search(name):
        return LEFT_OUT, "it is an id"
    # A measurement that is all distinct leaves gaps, which a counter does not.
    if count == len(present) >= 20 and np.ptp(numbers) < 1.05 * len(full):
        return LEFT_OUT, ROW_COUNTER
    if 3 <= count <= min(_MAX_CODES, len(present) / 20):
        return INTEGER_CODE, ""
    return "category" if count > 2 and re.search(r"(?i:[\W_]id$)|[a-z](ID|Id)$", name) else "number", ""


def _text_type(name: str, present: pa.Array, count: int) -> tuple[str, str]:
    sampled = present[:: max(len(present) // 2000, 1)]
    if pc.all(pc.match_substring_regex(sampled, f"({'|'.join(map(re.escape, SUFFIXES))})$", ignore_case=True)).as_py():
        return "image", ""
    words = pc.mean(pc.count_substring_regex(sampled, rf"{UNSPACED}{{1,2}}|[^\s{UNSPACED[1:-1]}]+")).as_py()
    mostly_unique = count > len(present) / 2
    if (words >= 5 and count > 10) or (words >= 3 and count > 100) or (words >= 1.5 and mostly_unique):
        return "text", ""
    if count > 10 and (count > 0.9 * len(present) or (mostly_unique and _ID_NAME.search(name))):
        return LEFT_OUT, "nearly every row has a value of its own, like an id"
    return "category", ""
