"""Which rows go into which step, and to which rank. It is computed from the step, and never stored."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.seeds import derive_seed

_UINT64 = 2**64 - 1


def _splitmix64(rows: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64 of each row number. It is one-to-one and, unlike NumPy's generators, the same in every version."""
    bits = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def row_bits(rows: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """62 random bits for each row: the seed of its augmentation in this epoch. The loader calls these `bits`."""
    return (_splitmix64(rows, derive_seed(seed, "augment", epoch)) >> np.uint64(2)).astype(np.int64)


def permutation(count: int, seed: int) -> np.ndarray:
    """Row numbers sorted by their hashes. The hash is one-to-one, so the sort has no ties to break."""
    return np.argsort(_splitmix64(np.arange(count), seed))


def epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(rows, derive_seed(seed, "shuffle", epoch))


class FeistelPermutation:
    """A random permutation of `count` numbers that is computed where it is read, and never held in memory.

    A Feistel network permutes all numbers of the next even number of bits. A result beyond `count` goes through it
    again until it is within, which keeps it one-to-one.
    """

    def __init__(self, count: int, seed: int) -> None:
        self.count = count
        self._half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
        self._keys = [derive_seed(seed, "round", number) for number in range(8)]

    def __getitem__(self, position: int) -> int:
        while (position := self._network(position)) >= self.count:
            pass
        return position

    def at(self, positions: np.ndarray) -> np.ndarray:
        values = self._network(positions.astype(np.uint64))
        while len(beyond := np.flatnonzero(values >= self.count)):
            values[beyond] = self._network(values[beyond])
        return values.astype(np.int64)

    def _network(self, value: Any) -> Any:
        """It takes an array of uint64, or a Python int, which is many times quicker than an array of one."""
        mask = 2**self._half_bits - 1
        left, right = value >> self._half_bits, value & mask
        for key in self._keys:
            mixed = ((right ^ key) * 0x9E3779B97F4A7C15) & _UINT64
            mixed = ((mixed ^ (mixed >> 32)) * 0x94D049BB133111EB) & _UINT64
            left, right = right, left ^ (mixed >> (64 - self._half_bits))
        return (left << self._half_bits) | right


def count_batches(rows: int, batch_size: int) -> int:
    """The batches of an epoch. A last batch of one row joins the batch before it."""
    return -(-rows // batch_size) - (1 < batch_size < rows and rows % batch_size == 1)


def batch_sizes(rows: int, batch_size: int) -> list[int]:
    """The rows in each of the batches that `count_batches` counts."""
    full = count_batches(rows, batch_size) - 1
    return [*[batch_size] * full, rows - full * batch_size]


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
