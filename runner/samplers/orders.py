"""The built-in samplers. Each order is a function of the seed and the epoch, and uses no library's generator."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.data.order import FeistelPermutation, batch_sizes, epoch_order, permutation, row_bits
from runner.data.sampler import BatchBlock, Sequential, Shuffle
from runner.seeds import derive_seed

_POOL_BATCHES = 64
"""Rows are sorted by length within pools of this many batches. A larger pool pads less, and mixes less."""


class Large(Sequential):
    """Every row once, in another order in each epoch, in time and memory that do not depend on the number of rows."""

    def rows_at(self, epoch: int, start: int, stop: int) -> np.ndarray:
        return FeistelPermutation(self.rows, derive_seed(self.seed, "shuffle", epoch)).at(np.arange(start, stop))


@dataclass(frozen=True)
class Weighted(Shuffle):
    """As many draws as there are rows, each row in proportion to its weight.

    The draws are evenly spaced along the weights' running sum (systematic sampling). So a row that is due 2.3 times
    comes 2 or 3 times, where independent draws would leave out a third of the rows even at equal weights.
    """

    weights: np.ndarray

    def rows_at(self, epoch: int, start: int, stop: int) -> np.ndarray:
        order = epoch_order(self.rows, self.seed, epoch)
        order = order[self.weights[order] > 0]
        ends = np.cumsum(self.weights[order] / self.weights.max())
        offset = derive_seed(self.seed, "offset", epoch) / 2**63
        draws = (np.arange(self.rows) + offset) * (ends[-1] / self.rows)
        drawn = order[np.searchsorted(ends[:-1], draws, side="right")]
        return drawn[permutation(self.rows, derive_seed(self.seed, "draws", epoch))[start:stop]]

    def bits(self, epoch: int, start: int, rows: np.ndarray) -> np.ndarray:
        """They follow the position, so that a row that is drawn twice is augmented in two ways."""
        return row_bits(np.arange(start, start + len(rows)), self.seed, epoch)


@dataclass(frozen=True)
class Bucketed:
    """Every row once, in batches of rows of similar length. The batches come in a random order."""

    lengths: np.ndarray
    sizes: np.ndarray
    """The rows of each batch, as they are cut from the sorted rows. They are the same in every epoch."""
    pool_rows: int
    seed: int

    @classmethod
    def by_rows(cls, lengths: np.ndarray, batch_size: int, seed: int) -> "Bucketed":
        return cls(lengths, np.array(batch_sizes(len(lengths), batch_size)), _POOL_BATCHES * batch_size, seed)

    @classmethod
    def by_tokens(cls, lengths: np.ndarray, max_tokens: int, seed: int) -> "Bucketed":
        """All rows are one pool, since only then does every epoch have the same number of batches."""
        longest_first, sizes, start = np.sort(lengths)[::-1], [], 0
        while start < len(lengths):
            sizes.append(min(max_tokens // max(1, int(longest_first[start])), len(lengths) - start))
            start += sizes[-1]
        if len(sizes) > 1 and sizes[-1] == 1 and sizes[-2] > 2:  # Batch normalisation cannot take a single row.
            sizes[-2:] = [sizes[-2] - 1, 2]
        return cls(lengths, np.array(sizes), len(lengths), seed)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.sizes)

    def blocks(self, epoch: int, start: int, stop: int) -> Iterator[BatchBlock]:
        count = len(self.lengths)
        order = epoch_order(count, self.seed, epoch)
        order = order[np.lexsort((-self.lengths[order], np.arange(count) // self.pool_rows))]
        batches = permutation(len(self.sizes), derive_seed(self.seed, "batches", epoch))[start:stop]
        ends, sizes = np.cumsum(self.sizes)[batches], self.sizes[batches]
        rows = order[np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes)]
        yield BatchBlock(rows, row_bits(rows, self.seed, epoch), sizes.tolist())
