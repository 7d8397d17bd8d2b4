"""`sampler=custom`: the user's own sampler, which is made anew for each epoch so that it has no state to save."""

import logging
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from runner.data.order import batch_sizes, row_bits
from runner.data.sampler import BatchBlock
from runner.errors import UsageError
from runner.imports import instantiate, locate, parameters
from runner.seeds import derive_seed
from runner.state.rng import fork_rng, seed_host

log = logging.getLogger(__name__)

MAX_DRAWS = 10_000_000
"""An epoch may have this many rows, or ten times the dataset's if that is more. Beyond it, it is taken as endless."""


class CustomSampler:
    def __init__(self, node: dict[str, Any], dataset: Any, batch_size: int, seed: int) -> None:
        self.node, self.dataset, self.batch_size, self.seed = node, dataset, batch_size, seed
        self._name = node["_target_"]
        self._first_epoch: tuple[np.ndarray, list[int]] | None = self._draw(0)
        self.steps_per_epoch = len(self._first_epoch[1])
        self._warned = False

    def blocks(self, epoch: int, start: int, stop: int) -> Iterator[BatchBlock]:
        rows, sizes = self._first_epoch if epoch == 0 and self._first_epoch else self._draw(epoch)
        if epoch > 0:
            self._first_epoch = None
        if len(sizes) != self.steps_per_epoch and not self._warned:
            self._warned = True
            log.warning(
                "sampler: %s gives %d batches in epoch %d, but %d in epoch 0, which sets the length of all. "
                "A longer epoch is cut, and a shorter one is filled from its own start.",
                *(self._name, len(sizes), epoch, self.steps_per_epoch),
            )
        sizes = np.resize(sizes, stop).tolist()  # This repeats an array that is too short, and cuts a long one.
        positions = np.arange(sum(sizes[:start]), sum(sizes))
        yield BatchBlock(rows[positions % len(rows)], row_bits(positions, self.seed, epoch), sizes[start:])

    def _draw(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        """The epoch's row numbers, and the size of each batch."""
        seed = derive_seed(self.seed, "sampler", epoch) % 2**32  # NumPy's global generator takes no larger one.
        offered = {"dataset": self.dataset, "data_source": self.dataset, "batch_size": self.batch_size}
        with fork_rng():
            seed_host(seed)
            sampler = _construct(self.node, "sampler", offered | {"epoch": epoch, "seed": seed})
            if not isinstance(sampler, Iterable):
                raise UsageError(f"sampler: {self._name} must give row numbers to iterate over, not {sampler!r:.60}.")
            for part in (sampler, getattr(sampler, "sampler", None)):  # A BatchSampler wraps another.
                _refuse_distributed(type(part))
                if set_epoch := getattr(part, "set_epoch", None):
                    set_epoch(epoch)
            rows, sizes = self._read(sampler)
        if not rows:
            raise UsageError(f"sampler: {self._name} gives no rows in epoch {epoch}.")
        if not 0 <= min(rows) <= max(rows) < len(self.dataset):
            raise UsageError(
                f"sampler: {self._name} gives row {min(rows) if min(rows) < 0 else max(rows):,} in epoch {epoch}, but "
                f"the training rows are numbered from 0 to {len(self.dataset) - 1:,}. They are those that data.split "
                "leaves, and an argument named `dataset` gets them."
            )
        if not sizes:
            sizes = batch_sizes(len(rows), self.batch_size)
        if sum(sizes) != len(rows):
            raise UsageError(f"sampler: {self._name} gives both row numbers and batches of them. Give only one kind.")
        return np.array(rows, np.int64), sizes

    def _read(self, sampler: Any) -> tuple[list[int], list[int]]:
        """There are no sizes if it gives single rows."""
        rows: list[int] = []
        sizes, limit = [], max(MAX_DRAWS, 10 * len(self.dataset))
        for item in _plain(sampler):
            item = _plain(item)
            is_batch = isinstance(item, list | tuple | range)
            numbers = item if is_batch else [item]
            if bool in map(type, numbers):
                raise UsageError(f"sampler: {self._name} gives a mask. np.flatnonzero turns one into row numbers.")
            try:
                rows += map(operator.index, numbers)
            except TypeError:
                raise UsageError(
                    f"sampler: {self._name} gives {item!r:.60}, which is neither a row number nor a list of them."
                ) from None
            if is_batch:
                if not item:
                    raise UsageError(f"sampler: {self._name} gives an empty batch.")
                sizes.append(len(item))
            if len(rows) > limit:
                raise UsageError(f"sampler: {self._name} gives over {limit:,} rows. It must stop after one epoch.")
        return rows, sizes


def _construct(node: dict[str, Any], where: str, offered: dict[str, Any]) -> Any:
    """A sampler that this one wraps, as its argument `sampler`, is offered the same arguments."""
    target = locate(node["_target_"], f"{where}._target_")
    _refuse_distributed(target)
    if "kind" in node and callable(target) and "kind" not in (parameters(target) or ()):
        raise UsageError(f"{where}._target_: the config has chosen sampler={node['kind']}. Add sampler=custom.")
    inner = node.get("sampler")
    if isinstance(inner, dict) and "_target_" in inner and node.get("_recursive_", True):
        node = node | {"sampler": _construct(inner, f"{where}.sampler", offered)}
    return instantiate(node, where, **offered)


def _refuse_distributed(target: Any) -> None:
    if isinstance(target, type) and issubclass(target, DistributedSampler):
        raise UsageError("sampler: runner divides each batch among the ranks, so drop the DistributedSampler.")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value
