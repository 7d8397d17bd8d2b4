"""A model's outputs as predictions: a dict for each row, or the columns of a file."""

import json
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from runner.data.schema import Target
from runner.model.metrics import THRESHOLD
from runner.model.target_layout import split_output

log = logging.getLogger(__name__)

PREDICT_STEP_HINT = "A task of your own can make the predictions, in a method predict_step(model, batch)."
_KEYS = ("prediction", "probabilities")
_MANY_COLUMNS = 10_000


def prediction_rows(target: Target | None, decoded: np.ndarray, raw: np.ndarray) -> list[dict[str, Any]]:
    """With several targets, `prediction` and `probabilities` are dicts by the target's name."""
    if target is None or not target.parts:
        fields = _fields(target, decoded, raw)
    else:
        by_part = {part.name: _fields(part, values, values) for part, values in split_output(target, decoded)}
        by_key = {key: {name: found[key] for name, found in by_part.items() if key in found} for key in _KEYS}
        fields = {key: _as_rows(columns) for key, columns in by_key.items() if columns}
    return _as_rows(fields)


def prediction_columns(target: Target | None, decoded: np.ndarray, raw: np.ndarray) -> dict[str, Any]:
    """The predictions first, and then the probabilities. Each column is an array or a list."""
    parts = list(split_output(target, decoded)) if target and target.parts else [(target, decoded)]
    pairs = [pair for part, values in parts for pair in _as_cells(part, values, raw, part is not target)]
    for part, values in parts:
        if part and _has_probabilities(part, values):
            names = part.labels if part is target else part.output_names()
            pairs += [
                (f"probability_{name}", column.astype(np.float32))
                for name, column in zip(names, values.reshape(-1, len(names)).T, strict=True)
            ]
    return dict(pairs)


def _as_rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _fields(target: Target | None, decoded: np.ndarray, raw: np.ndarray) -> dict[str, list[Any]]:
    predictions = _prediction(target, decoded, raw)
    fields = {"prediction": predictions if isinstance(predictions, list) else predictions.tolist()}
    if target and target.is_flag:
        fields["probabilities"] = decoded[:, 0].tolist()
    elif target and _has_probabilities(target, decoded):
        rows = decoded.reshape(-1, len(target.labels)).tolist()
        fields["probabilities"] = [dict(zip(target.labels, row, strict=True)) for row in rows]
    return fields


def _has_probabilities(target: Target, decoded: np.ndarray) -> bool:
    """A raw output may have any shape."""
    return bool(target.labels) and math.prod(decoded.shape[1:]) == len(target.labels)


def _prediction(target: Target | None, decoded: np.ndarray, raw: np.ndarray) -> np.ndarray | list[list[str]]:
    if target is None or target.is_raw:
        return raw
    if target.kind == "number":
        return decoded[:, 0] if decoded.shape[1] == 1 else decoded
    if target.is_flag:
        return (decoded[:, 0] > THRESHOLD).astype(np.int64)
    labels = np.array(target.labels, object)
    return (
        labels[decoded.argmax(1)]
        if target.kind == "category"
        else [labels[row].tolist() for row in decoded > THRESHOLD]
    )


def _as_cells(target: Target | None, decoded: np.ndarray, raw: np.ndarray, named: bool) -> Iterator[tuple[str, Any]]:
    name = f"prediction_{target.name}" if target and named else "prediction"
    if isinstance(predictions := _prediction(target, decoded, raw), list):
        yield name, [json.dumps(labels, ensure_ascii=False) for labels in predictions]
    elif len(flat := predictions.reshape(len(predictions), math.prod(predictions.shape[1:])).T) == 1:
        yield name, flat[0]
    else:
        if len(flat) > _MANY_COLUMNS:
            log.warning("Each row gets %s columns, which is slow. %s", f"{len(flat):,}", PREDICT_STEP_HINT)
        yield from ((f"{name}_{index}", column) for index, column in enumerate(flat))
