"""Which rows go into which step, and to which rank. It is computed from the step, and never stored."""

import itertools
from dataclasses import dataclass

import numpy as np

from runner.seeds import derive_seed


def _splitmix64(rows: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64 of each row number. It is one-to-one and, unlike NumPy's generators, the same in every version."""
    bits = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def row_bits(rows: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """62 random bits for each row, from which its augmentation in this epoch follows."""
    return (_splitmix64(rows, derive_seed(seed, "augment", epoch)) >> np.uint64(2)).astype(np.int64)


def permutation(count: int, seed: int) -> np.ndarray:
    """Row numbers sorted by their hashes. The hash is one-to-one, so the sort has no ties to break."""
    return np.argsort(_splitmix64(np.arange(count), seed))


def epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(rows, derive_seed(seed, "shuffle", epoch))


def permuted(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The values at these positions of a random permutation of `count` numbers, which is never held in memory.

    A Feistel network permutes the numbers of the next even number of bits. A value beyond `count` goes through it
    again until it is within, which keeps it one-to-one.
    """
    half = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    mask, keys = np.uint64(2 ** int(half) - 1), [derive_seed(seed, "round", number) for number in range(8)]
    values, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_splitmix64(right, key) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= np.uint64(count)]
    return values.astype(np.int64)


def count_batches(rows: int, batch_size: int) -> int:
    """The batches of an epoch. A last batch of one row joins the batch before it."""
    return -(-rows // batch_size) - (1 < batch_size < rows and rows % batch_size == 1)


@dataclass(frozen=True)
class BatchPartition:
    """How the rows of one step are divided: among the ranks, and then into each rank's micro-batches."""

    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    min_rows: int = 1
    """No micro-batch is made smaller than this, where the batch allows. Batch normalisation needs 2."""

    def micro_batches(self, rows: int) -> list[tuple[int, int, int]]:
        """This rank's micro-batches: the start, the end, and the number of rows that count.

        A rank that is left without rows must still join the backward pass, so it gets rows that count for nothing.
        """
        by_rank = self._divide(0, rows, self.world_size)
        if self.rank >= len(by_rank):
            return [(0, min(rows, self.min_rows), 0)]
        return [(start, end, end - start) for start, end in self._divide(*by_rank[self.rank], self.accumulate)]

    def _divide(self, start: int, end: int, parts: int) -> list[tuple[int, int]]:
        parts = max(1, min(parts, (end - start) // self.min_rows))
        return list(itertools.pairwise(start + -(-(end - start) * part // parts) for part in range(parts + 1)))
