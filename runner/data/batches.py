"""Examples in, a batch out: each key is joined by its field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from runner.errors import UsageError, suggest
from runner.task import Batch


class BatchField(Protocol):
    def batch(self, values: Sequence[Any]) -> Any:
        """One key's values, an item for each example, as a column."""


@dataclass(frozen=True)
class RawField:
    """Keeps the values as a list."""

    def batch(self, values: Sequence[Any]) -> list[Any]:
        return list(values)


@dataclass(frozen=True)
class LabelField:
    """One tensor: int64 from integers, float32 from floats."""

    def batch(self, values: Sequence[Any]) -> Tensor:
        if values and all(isinstance(value, Tensor) for value in values):
            labels = torch.stack(list(values))
        else:
            labels = torch.as_tensor(np.asarray(values))
        return labels.float() if labels.is_floating_point() else labels.long()


@dataclass(frozen=True)
class TokenField:
    """Token ids, padded to the batch's longest row.

    With `mask` or `lengths`, a `BatchBuilder` adds `<key>_mask` (true at real tokens) or `<key>_lengths`.
    """

    pad: int = 0
    eos: int | None = None
    left_pad: bool = False
    move_eos_to_front: bool = False
    mask: bool = False
    lengths: bool = False

    def __post_init__(self) -> None:
        if self.move_eos_to_front and self.eos is None:
            raise ValueError("move_eos_to_front needs the id of eos.")

    def batch(self, values: Sequence[Any]) -> Tensor:
        rows = [torch.as_tensor(row) for row in values]
        width = max(map(len, rows), default=0)
        ids = torch.full((len(rows), width), self.pad, dtype=torch.int64)
        for number, row in enumerate(rows):
            if len(row) and (row.is_floating_point() or row.ndim != 1):
                raise ValueError(f"row {number} is not a flat list of integer ids")
            if self.move_eos_to_front and len(row):
                if row[-1] != self.eos:
                    raise ValueError(f"row {number} ends in {int(row[-1])}, not in the EOS id {self.eos}")
                row = row.roll(1)
            start = width - len(row) if self.left_pad else 0
            ids[number, start : start + len(row)] = row
        return ids

    def extras(self, values: Sequence[Any]) -> dict[str, Tensor]:
        # From the lengths rather than the ids, since a real token may equal the pad id.
        lengths = torch.tensor([len(row) for row in values], dtype=torch.int64)
        mask = torch.arange(max(map(len, values), default=0)) < lengths[:, None]
        extras = {"mask": mask.flip(1) if self.left_pad else mask, "lengths": lengths}
        return {name: extra for name, extra in extras.items() if getattr(self, name)}


class BatchBuilder:
    """Turns a list of examples into a dict of columns. A key that the schema lacks stays a list."""

    def __init__(self, schema: Mapping[str, BatchField]) -> None:
        self.schema = dict(schema)
        for key, field in self.schema.items():
            if isinstance(field, type) or not hasattr(field, "batch"):
                raise TypeError(f"Key {key!r} needs a field, such as LabelField(), but has {field!r}.")

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        keys = dict.fromkeys(key for example in examples for key in example)
        batch: Batch = {}
        for key in keys:
            for number, example in enumerate(examples):
                if key not in example:
                    raise UsageError(f"Row {number} of the batch has no key {key!r}. {suggest(key, example)}")
            field, values = self.schema.get(key, RawField()), [example[key] for example in examples]
            try:
                batch[key] = field.batch(values)
            except (TypeError, ValueError, RuntimeError) as error:
                raise UsageError(f"Key {key!r} cannot be batched by {type(field).__name__}: {error}") from error
            for name, extra in field.extras(values).items() if isinstance(field, TokenField) else ():
                if f"{key}_{name}" in keys:
                    raise UsageError(f"The examples have a key '{key}_{name}' already. Rename it or set {name}=False.")
                batch[f"{key}_{name}"] = extra
        return batch
