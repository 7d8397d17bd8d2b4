"""The types of column. Each is a pair of functions: one fits a state to training rows, the other encodes with it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import Column, abbreviate
from runner.datasets.readers.cells import is_text
from runner.datasets.scaling import fit_scale, scale
from runner.datasets.seeding import seeded
from runner.datasets.tabular.columns import as_floats, as_matrix, factorize
from runner.errors import UsageError
from runner.imports import locate

MAX_CATEGORIES = 30_000
_CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}

State = dict[str, Any]


class Field(Protocol):
    """A user's type of column: a class that takes no arguments. Values come as a list, with None where missing."""

    def fit(self, values: list[Any]) -> Any:
        """What was learnt from the training rows, as JSON data. It is stored with the model."""

    def encode(self, values: list[Any], state: Any) -> Any:
        """An array with a row for each value. Rows of floats join the numbers; others get their own key."""


@dataclass
class Encoded:
    """A column's part of the batch's numbers (rows x n) and categories (rows), or an array under a separate key."""

    numbers: np.ndarray | None = None
    codes: np.ndarray | None = None
    separate: np.ndarray | None = None


def fit_number(values: pa.Array) -> tuple[State, str]:
    state = fit_scale(as_floats(values)[:, None])
    return state, f"center {state['center'][0]:.4g}, scale {state['scale'][0]:.3g}"


def encode_number(values: pa.Array, state: State) -> Encoded:
    return Encoded(scale(as_floats(values)[:, None], state))


def fit_boolean(values: pa.Array) -> tuple[State, str]:
    return {}, f"{pc.mean(values).as_py() or 0:.0%} true"


def encode_boolean(values: pa.Array, state: State) -> Encoded:
    return Encoded(np.nan_to_num(2 * as_floats(values) - 1)[:, None])


def fit_category(values: Any) -> tuple[State, str]:
    """Rare values share code 0 with the unseen ones, so that it is trained. Missing is a value like any other."""
    codes, names = factorize(values)
    counts = pa.table({"name": names, "rows": np.bincount(codes, minlength=len(names))})
    counts = counts.group_by("name", use_threads=False).aggregate([("rows", "sum")]).filter(pc.field("rows_sum") > 0)
    common = counts.filter(pc.field("rows_sum") >= min(2 + len(values) // 2000, 5))
    kept = common.sort_by([("rows_sum", "descending"), ("name", "ascending")])["name"][:MAX_CATEGORIES].to_pylist()
    rare = f", and {len(counts) - len(kept):,} rare ones as one" if len(counts) > len(kept) else ""
    shown = abbreviate(["(missing)" if name is None else name for name in kept], 3)
    return {"values": kept, "rare": len(counts) - len(kept)}, f"{len(kept):,} values ({shown}){rare}"


def encode_category(values: pa.Array, state: State) -> Encoded:
    codes, names = factorize(values)
    known = pc.index_in(names, pa.array(state["values"], pa.string())).fill_null(-1).to_numpy() + 1
    numbers = encode_number(values, state).numbers if "center" in state else None
    return Encoded(numbers, known.astype(np.int16)[codes])


def fit_date(values: pa.Array) -> tuple[State, str]:
    days = _days(values)
    present = days[np.isfinite(days)]
    # A cycle is a useful feature only if the dates span about a full period, and their phase in it varies.
    cycles = [
        name
        for name, period in _CYCLES.items()
        if len(present) and np.ptp(present) >= period * 0.9 and np.ptp(present % period) > period / 50
    ]
    return fit_scale(days[:, None]) | {"cycles": cycles}, ", ".join(["trend", *(f"time of {name}" for name in cycles)])


def encode_date(values: pa.Array, state: State) -> Encoded:
    days = _days(values)
    phases = [(days / _CYCLES[name] % 1).astype(np.float32) for name in state["cycles"]]
    waves = [wave(2 * np.pi * harmonic * phase) for phase in phases for harmonic in (1, 2) for wave in (np.sin, np.cos)]
    return Encoded(np.nan_to_num(np.stack([scale(days[:, None], state)[:, 0], *waves])).T)


def _days(values: pa.Array) -> np.ndarray:
    return as_floats(values.cast(pa.timestamp("ms", values.type.tz), safe=False).cast(pa.int64())) / 86_400_000


def fit_vector(values: pa.Array) -> tuple[State, str]:
    width = vector_width(values)
    values = values.filter(pc.equal(pc.list_value_length(values), width))  # Encoding reports rows of another length.
    return fit_scale(as_matrix(values, width)), f"{width} numbers"


def encode_vector(values: pa.Array, state: State) -> Encoded:
    return Encoded(scale(as_matrix(values, len(state["center"])), state))


def vector_width(values: pa.Array) -> int:
    commonest = pc.mode(pc.list_value_length(values))
    return max(commonest[0]["mode"].as_py(), 1) if len(commonest) else 1


def fit_raw(values: pa.Array) -> tuple[State, str]:
    if pa.types.is_list(values.type) and not is_text(values.type.value_type):
        whole = pa.types.is_integer(values.type.value_type)
        return {"whole": whole, "length": vector_width(values)}, "lists of numbers, unchanged"
    if is_text(values.type) or pa.types.is_list(values.type) or pa.types.is_timestamp(values.type):
        return {"objects": True}, "a list in each batch, which built-in models do not read"
    return {"whole": pa.types.is_integer(values.type) and not values.null_count}, "numbers, unchanged"


def encode_raw(values: pa.Array, state: State) -> Encoded:
    if state.get("objects"):
        return Encoded(separate=np.fromiter(values.to_pylist(), object, len(values)))
    if state["whole"] and "length" not in state:
        return Encoded(separate=np.asarray(values.cast(pa.int64(), safe=False)))
    numbers = as_matrix(values, state["length"]) if "length" in state else as_floats(values)
    return Encoded(separate=numbers.astype(np.int64 if state["whole"] else np.float32))


BUILT_IN: dict[str, tuple[Callable[[Any], tuple[State, str]], Callable[[Any, State], Encoded]]] = {
    "number": (fit_number, encode_number),
    "boolean": (fit_boolean, encode_boolean),
    "category": (fit_category, encode_category),
    "date": (fit_date, encode_date),
    "vector": (fit_vector, encode_vector),
    "raw": (fit_raw, encode_raw),
}


def fit_field(kind: str, values: Any) -> tuple[State, str]:
    if kind in BUILT_IN:
        return BUILT_IN[kind][0](values)
    with seeded(0):
        fitted = _custom_field(kind).fit(values.to_pylist())
    try:
        # Through JSON now, so that this run encodes with exactly the state that a resumed one will have.
        return {"fitted": json.loads(json.dumps(fitted, default=lambda value: value.tolist()))}, "your own field"
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"data.fields: {kind}.fit must return JSON data, but gave {fitted!r:.80}.") from error


def encode_field(column: Column, values: pa.Array) -> Encoded:
    if column.type not in BUILT_IN:
        with seeded(0):
            rows = np.asarray(_custom_field(column.type).encode(values.to_pylist(), column.state["fitted"]))
        if rows.shape[:1] != (len(values),) or rows.dtype.kind not in "biuf" or not np.isfinite(rows).all():
            raise UsageError(f"data.fields: {column.type}.encode must give a row of finite numbers for each value.")
        if rows.dtype.kind == "f" and rows.ndim <= 2:
            return Encoded(rows.reshape(len(rows), -1))
        return Encoded(separate=rows.astype(np.float32 if rows.dtype.kind == "f" else np.int64))
    encoded = BUILT_IN[column.type][1](values, column.state)
    if column.state.get("indicator") and encoded.numbers is not None:
        encoded.numbers = np.column_stack([encoded.numbers, np.asarray(values.is_null(nan_is_null=True))])
    return encoded


def _custom_field(name: str) -> Field:
    field = locate(name, "data.fields")
    if not (isinstance(field, type) and hasattr(field, "fit") and hasattr(field, "encode")):
        raise UsageError(f"data.fields: {name} must be a class with fit(values) and encode(values, state).")
    return field()
