"""What type a column is, whether to leave it out, and whether it gives the target away."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import LEFT_OUT, listing
from runner.datasets.images.image_io import SUFFIXES
from runner.datasets.labels import Answers, Labels
from runner.datasets.tabular.columns import distinct, floats, is_list, is_number, is_text
from runner.datasets.tabular.tokenizer import UNSPACED

CODE = "code"
"""Whole numbers of few values: a category that is given as a number too."""
COUNTER = "it counts the rows, like an id"
_MAX_CODES = 32
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|index|idx|no|nr)\.?$|^id[\W_]|^unnamed)|[a-z](ID|Id)$")


def infer_type(name: str, whole: pa.ChunkedArray, train: np.ndarray, some: pa.Array) -> tuple[str, str]:
    """A type, or `LEFT_OUT` with the reason. `some` is a sample of the rows `train` of the column `whole`."""
    present = some.drop_null()
    if len(present) < len(some) / 20 or (not is_list(some.type) and len(pc.unique(some[:1000])) == 1):
        some = whole.take(train).combine_chunks()  # a sample may have missed the few rows that differ
        present = some.drop_null()
    if len(present) < min(len(some) / 20, 1000):
        return LEFT_OUT, f"only {len(present):,} of {len(some):,} training rows have a value"
    if is_list(some.type):
        lengths = pc.unique(pc.list_value_length(present)).to_pylist()
        if is_number(some.type.value_type) and len(lengths) == 1 and lengths[0]:
            return "vector", ""
        return LEFT_OUT, "it holds lists that are not equally many numbers"
    count = len(pc.unique(present))
    if count == 1:
        return ("category", "") if some.null_count else (LEFT_OUT, "it is the same in every training row")
    if pa.types.is_boolean(some.type):
        return "boolean", ""
    if pa.types.is_timestamp(some.type):
        return "date", ""
    if is_text(some.type):
        return _text_type(name, present, count)
    numbers = floats(present)
    if not (numbers == np.floor(numbers)).all():
        return "number", ""
    if count > max(len(present) / 2, 10) and _ID_NAME.search(name):
        return LEFT_OUT, "it is an id"
    # A measurement that is all distinct leaves gaps, which a counter does not.
    if count == len(present) >= 20 and np.ptp(numbers) < 1.05 * len(whole):
        return LEFT_OUT, COUNTER
    if 3 <= count <= min(_MAX_CODES, len(present) / 20):
        return CODE, ""
    return "category" if count > 2 and re.search(r"(?i:[\W_]id$)|[a-z](ID|Id)$", name) else "number", ""


def _text_type(name: str, present: pa.Array, count: int) -> tuple[str, str]:
    some = present[:: max(len(present) // 2000, 1)]
    if pc.all(pc.match_substring_regex(some, f"({'|'.join(map(re.escape, SUFFIXES))})$", ignore_case=True)).as_py():
        return "image", ""
    words = pc.mean(pc.count_substring_regex(some, rf"{UNSPACED}{{1,2}}|[^\s{UNSPACED[1:-1]}]+")).as_py()
    varied = count > len(present) / 2
    if (words >= 5 and count > 10) or (words >= 3 and count > 100) or (words >= 1.5 and varied):
        return "text", ""
    if count > 10 and (count > 0.9 * len(present) or (varied and _ID_NAME.search(name))):
        return LEFT_OUT, "nearly every row has a value of its own, like an id"
    return "category", ""


def find_leaks(columns: Mapping[str, pa.Array], answers: Answers, target: str) -> list[str]:
    """Warnings of columns that all but equal the target. The rows are a sample, in a shuffled order."""
    truth = answers.codes if isinstance(answers, Labels) else answers
    if len(truth) < 50 or truth.ndim > 1:
        return []
    advice = "If that is not known when predicting, the scores are too good: add it to data.ignore."
    numbers = {name: floats(values) for name, values in columns.items() if is_number(values.type)}
    leaks = [
        name
        for name, values in columns.items()
        if _foretells(numbers[name] if name in numbers else distinct(values)[0], truth, isinstance(answers, Labels))
    ]
    if leaks:
        return [f"Column {name!r} all but gives the target {target!r} away. {advice}" for name in leaks]
    if not isinstance(answers, Labels) and (terms := _terms(numbers, truth)):
        return [f"The target {target!r} is a weighted sum of {listing(terms)}, which gives it away. {advice}"]
    return []


def _foretells(values: np.ndarray, truth: np.ndarray, classes: bool) -> bool:
    """Whether rows that are neighbours by this column differ in their target far less than any two rows do."""
    order = np.argsort(values, kind="stable")
    paired = np.ones(len(order) - 1, bool) if values.dtype.kind == "f" else np.diff(values[order]) == 0
    near, anyhow = np.diff(truth[order])[paired].astype(float), np.diff(truth).astype(float)
    if classes:
        near, anyhow = np.sign(near), np.sign(anyhow)
    # Neighbours on a number line must differ where one class ends and the next begins.
    borders = len(np.unique(truth)) - 1 if classes and values.dtype.kind == "f" else 0
    enough = paired.mean() > 0.5 and borders < len(order) / 10
    return bool(enough and max(np.sum(near**2) - borders, 0) / len(near) < 0.02 * np.mean(anyhow**2))


def _terms(numbers: Mapping[str, np.ndarray], truth: np.ndarray) -> list[str]:
    """The columns that add up to the target exactly, if there are such."""
    names = [name for name, values in numbers.items() if np.abs(values).max() < 1e100 and values.std() > 0]
    if not 0 < len(names) <= min(200, len(truth) / 5) or not truth.std():
        return []
    scores = np.stack([(each - each.mean()) / each.std() for each in (*map(numbers.__getitem__, names), truth)], 1)
    weights = np.linalg.lstsq(scores[:, :-1], scores[:, -1], rcond=None)[0]
    exact = np.mean((scores[:, :-1] @ weights - scores[:, -1]) ** 2) < 1e-6
    return [name for name, weight in zip(names, weights, strict=True) if exact and abs(weight) > 1e-3]
