"""Joining the `Loss.outputs` of an evaluation's batches into those of the whole set."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.errors import UsageError

_FAN_IN = 4


class JoinedOutputs:
    """Batches are merged as they come, since many small tensors among freed activations would fragment the heap.

    Each level holds a few pieces of `_FAN_IN` times the size of the level below, so a row is copied only log n times.
    """

    def __init__(self, batches: Iterable[Sequence[Any]] = ()) -> None:
        self._levels: list[list[Sequence[Any]]] = []
        for outputs in batches:
            self.add(outputs)

    def add(self, outputs: Sequence[Any]) -> None:
        for pieces in self._levels:
            pieces.append(outputs)
            if len(pieces) < _FAN_IN:
                return
            outputs = _join_batches(pieces)
            pieces.clear()
        self._levels.append([outputs])

    def pop(self) -> tuple[Any, ...]:
        """Each output of all batches: a tensor if its rows are all of one shape, and otherwise a list of the rows."""
        levels, self._levels = self._levels, []
        return _join_batches([piece for pieces in reversed(levels) for piece in pieces])


def _join_batches(batches: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    return tuple(map(_join, zip(*batches, strict=True)))


def _join(parts: Sequence[Any]) -> Any:
    for part in parts:
        if not isinstance(part, Tensor | np.ndarray | list | tuple) or getattr(part, "ndim", 1) == 0:
            raise UsageError(
                f"task: each of Loss.outputs must be a tensor or a list with an entry for each row, but one is "
                f"{part!r:.60}. A number for the whole batch goes in Loss.metrics."
            )
    if all(isinstance(part, Tensor) for part in parts) and len({part.shape[1:] for part in parts if part.numel()}) < 2:
        return torch.cat(list(parts))
    return [row for part in parts for row in part]
