"""Parts of a split: a fixed sample of its rows, the head of a stream, and one batch again and again."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.data.order import FeistelPermutation, batch_sizes, count_batches, row_bits
from runner.data.sampler import BatchBlock
from runner.seeds import derive_seed


@dataclass(frozen=True)
class FixedRows:
    """A sampler for evaluation, which gives these rows with these random bits."""

    rows: np.ndarray
    bits: np.ndarray
    batch_size: int

    @classmethod
    def sample(cls, count: int, limit: int, batch_size: int) -> "FixedRows":
        """Random rows, since a file's first ones may all be of one class. They are the same under every seed."""
        rows = np.sort(FeistelPermutation(count, derive_seed("limit")).at(np.arange(limit)))
        return cls(rows, row_bits(rows, 0, 0), batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return count_batches(len(self.rows), self.batch_size)

    def blocks(self, epoch: int, start: int, stop: int) -> Iterator[BatchBlock]:
        sizes = batch_sizes(len(self.rows), self.batch_size)
        span = slice(sum(sizes[:start]), sum(sizes[:stop]))
        yield BatchBlock(self.rows[span], self.bits[span], sizes[start:stop])


@dataclass(frozen=True)
class RepeatedBatch:
    """A sampler that gives one batch at every step, with the same augmentation."""

    batch: BatchBlock
    steps_per_epoch: int

    def blocks(self, epoch: int, start: int, stop: int) -> Iterator[BatchBlock]:
        return itertools.repeat(self.batch, stop - start)


@dataclass(frozen=True)
class StreamHead:
    """The first examples of an iterable dataset. It has the dataset's state, so that a loader can rewind it."""

    dataset: Any
    limit: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.dataset, self.limit)

    def state_dict(self) -> Any:
        return self.dataset.state_dict() if hasattr(self.dataset, "state_dict") else None

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)
