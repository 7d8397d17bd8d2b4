"""What the loader asks of a sampler, and the two orders that it has without one."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from runner.data.order import batch_sizes, count_batches, epoch_order, row_bits

BLOCK_ROWS = 2**16
"""The rows that are planned at once, where an order can be computed piece by piece."""


class BatchBlock(NamedTuple):
    """Consecutive batches: their row numbers end to end, the random bits of each row, and the size of each batch."""

    rows: np.ndarray
    bits: np.ndarray
    sizes: list[int]

    def bounds(self) -> list[tuple[int, int]]:
        """Where each batch starts and ends."""
        return list(itertools.pairwise([0, *itertools.accumulate(self.sizes)]))


class Sampler(Protocol):
    """It has no state: an epoch's batches are the same whenever, and on whichever rank, they are asked for."""

    @property
    def steps_per_epoch(self) -> int: ...

    def blocks(self, epoch: int, start: int, stop: int) -> Iterator[BatchBlock]:
        """The epoch's batches from number `start` up to `stop`."""


@dataclass(frozen=True)
class Sequential:
    """The rows in their own order, in batches of one size. A subclass gives another order in `rows_at`."""

    rows: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return count_batches(self.rows, self.batch_size)

    @property
    def block_rows(self) -> int:
        return BLOCK_ROWS

    def rows_at(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """The row numbers at these positions of the epoch."""
        return np.arange(start, stop)

    def bits(self, epoch: int, start: int, rows: np.ndarray) -> np.ndarray:
        return row_bits(rows, self.seed, epoch)

    def blocks(self, epoch: int, start: int, stop: int) -> Iterator[BatchBlock]:
        size, per_block = self.batch_size, -(-self.block_rows // self.batch_size)
        for first in range(start, stop, per_block):
            last = min(first + per_block, stop)
            rows = self.rows_at(epoch, first * size, self.rows if last == self.steps_per_epoch else last * size)
            yield BatchBlock(rows, self.bits(epoch, first * size, rows), batch_sizes(len(rows), size))


class Shuffle(Sequential):
    """Every row once, in another order in each epoch. That takes a sort of all rows, so an epoch is one block."""

    @property
    def block_rows(self) -> int:
        return self.rows

    def rows_at(self, epoch: int, start: int, stop: int) -> np.ndarray:
        return epoch_order(self.rows, self.seed, epoch)[start:stop]
