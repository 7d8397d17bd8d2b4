"""The train/val/test split. Shuffling uses a hash, so that a new version of NumPy or torch cannot change it."""

import heapq
import logging
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from runner.data.order import FeistelPermutation, permutation
from runner.data.schema import SPLITS
from runner.datasets.options import SplitOptions
from runner.errors import UsageError
from runner.seeds import derive_seed

log = logging.getLogger(__name__)

TRAIN, VAL, TEST = range(3)
HINT_ROWS = 10_000_000


def shuffled(count: int, seed: int) -> np.ndarray:
    return permutation(count, derive_seed("split", seed))


def sample(rows: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` rows, in order: a random one from each equal interval. A fixed stride would alias with cycles."""
    if len(rows) <= limit:
        return rows
    edges = np.arange(limit + 1) * len(rows) // limit
    return rows[edges[:-1] + shuffled(limit, 0) % np.diff(edges)]


def split_rows(
    count: int,
    options: SplitOptions,
    notes: list[str],
    predefined: Collection[str] = (),
    *,
    strata: np.ndarray | None = None,
    times: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """The sorted row numbers of each non-empty split. A `predefined` split has its own file, and gets no rows.

    `strata` are class indices or a numeric target. Rows with equal `times` or `groups` stay in the same split.
    With folds, the test rows are those of the split without folds, and only the others are divided anew.
    """
    val, test = _held_out_ratios(options, predefined)
    strata = strata if options.stratify else None
    if groups is not None:
        parts = _ordered_split(shuffled(int(groups.max()) + 1, options.seed)[groups], val, test)
    elif times is not None:
        parts = _ordered_split(np.unique(times, return_inverse=True)[1], val, test)
    else:
        parts = _random_split(count, strata, val, test, options.seed)
    if options.folds:
        rest = np.flatnonzero(parts != TEST)
        if groups is not None:
            folds = _group_folds(groups[rest], options.folds, options)
        else:
            folds = _row_folds(len(rest), None if strata is None else strata[rest], options.folds, options)
        parts[rest] = np.where(folds == options.fold, VAL, TRAIN)
    rows = {part: found for code, part in enumerate(SPLITS) if len(found := np.flatnonzero(parts == code))}
    if "train" not in rows:
        raise UsageError(f"data.split: none of the {count} rows is left for training. Hold out less, or add rows.")
    for part, ratio in (("val", val), ("test", test)):
        if ratio and part not in rows:
            notes.append(f"data.split.{part}={ratio} comes to no rows of these {count}, so there is no {part} split.")
    return rows


@dataclass(frozen=True)
class PermutedRows:
    """The row numbers at some positions of a permutation. Each is computed when it is asked for."""

    permutation: FeistelPermutation
    positions: range
    period: int
    """Positions wrap around to 0 here, so that the rows on both sides of a fold are one range."""

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> int:
        return self.permutation[self.positions[index] % self.period]

    def head(self, limit: int) -> np.ndarray:
        return self.permutation.at(np.array(self.positions[:limit]) % self.period)


def _held_out_ratios(options: SplitOptions, predefined: Collection[str]) -> list[float]:
    given = {part.partition("/")[0] for part in predefined}
    if options.folds and "val" in given:
        raise UsageError(
            "data.split.folds: each fold takes its validation rows from the training data, but this data has a "
            "validation set of its own (data.val_path, data.val, a val folder or val arrays). Leave one of the two out."
        )
    return [0.0 if split in given else getattr(options, split) for split in SPLITS[1:]]


def split_permuted(count: int, options: SplitOptions, predefined: Collection[str]) -> dict[str, PermutedRows]:
    """As `split_rows`, without strata, in time and memory that do not depend on `count`."""
    val, test = (round(count * ratio) for ratio in _held_out_ratios(options, predefined))
    if val + test >= count:
        raise UsageError(f"data.split: val and test leave none of the {count:,} rows to train on. Lower them.")
    order = FeistelPermutation(count, derive_seed("split", options.seed))
    rest = count - test
    held = options.fold_range(rest, "rows") if options.folds else range(rest - val, rest)
    parts = {
        "train": PermutedRows(order, range(held.stop, rest + held.start), rest),
        "val": PermutedRows(order, held, rest),
        "test": PermutedRows(order, range(rest, count), count),
    }
    return {part: rows for part, rows in parts.items() if rows}


def hint_at_large_sampler(count: int) -> None:
    """It is logged at once, not as a note, because the wait that it explains comes before the notes are shown."""
    if count >= HINT_ROWS:
        log.info(
            "With %s rows, sampler=large starts sooner and needs less memory: it never lists them all.", f"{count:,}"
        )


def _stratified_order(count: int, strata: np.ndarray | None, seed: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows, sorted by stratum and shuffled within it, and each row's stratum. A numeric target gives ten."""
    order = shuffled(count, seed)
    if strata is not None:
        if strata.dtype.kind == "f":
            strata = np.searchsorted(np.quantile(sample(strata, 10_000), np.arange(1, 10) / 10, method="lower"), strata)
        strata = strata.astype(np.min_scalar_type(strata.max()))  # a narrow type is sorted by radix
        order = order[np.argsort(strata[order], kind="stable")]
    return order, strata


def _row_folds(count: int, strata: np.ndarray | None, folds: int, options: SplitOptions) -> np.ndarray:
    """Each row's fold. Rows are dealt out in turn, so two folds differ by at most one row of any stratum."""
    options.check_enough(count, "rows")
    order, _ = _stratified_order(count, strata, derive_seed("folds", options.seed))
    dealt = np.empty(count, np.int64)
    dealt[order] = np.arange(count) % folds
    return dealt


def _group_folds(groups: np.ndarray, folds: int, options: SplitOptions) -> np.ndarray:
    """Each row's fold. From the largest down, each group goes to the fold that has the fewest rows so far."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    options.check_enough(len(sizes), "groups")
    order = shuffled(len(sizes), derive_seed("folds", options.seed))
    dealt, heap = np.empty(len(sizes), np.int64), [(0, fold) for fold in range(folds)]
    for group in order[np.argsort(-sizes[order], kind="stable")].tolist():
        rows, fold = heap[0]
        dealt[group] = fold
        heapq.heapreplace(heap, (rows + int(sizes[group]), fold))
    return dealt[groups]


def _random_split(count: int, strata: np.ndarray | None, val: float, test: float, seed: int) -> np.ndarray:
    """Each row's split. Of the rows in stratified order, evenly spaced ones are held out."""
    order, strata = _stratified_order(count, strata, seed)
    held = order[_evenly_spaced(count, round(count * (val + test)))]
    parts = np.zeros(count, np.int8)
    parts[held] = VAL
    parts[held[_evenly_spaced(len(held), round(len(held) * test / (val + test or 1)))]] = TEST
    if strata is not None:
        # A class with no training row could never be learnt, so its held-out rows go back to training.
        parts[held[np.bincount(strata[parts == TRAIN], minlength=int(strata.max()) + 1)[strata[held]] == 0]] = TRAIN
    return parts


def _evenly_spaced(count: int, chosen: int) -> np.ndarray:
    return (2 * np.arange(chosen) + 1) * count // max(2 * chosen, 1)


def _ordered_split(ranks: np.ndarray, val: float, test: float) -> np.ndarray:
    """Each row's split, by rank: low ranks train and high ranks test. Rows of equal rank are never separated."""
    ends = np.cumsum(np.bincount(ranks)) / len(ranks)
    last = len(ends)
    test_from = min(int(np.abs(ends - (1 - test)).argmin()) + 1, last - 1) if test else last
    test_from = max(test_from, min(2 if val else 1, last))
    val_from = max(min(int(np.abs(ends - (1 - test - val)).argmin()) + 1, test_from - 1), 1) if val else test_from
    return (ranks >= val_from).astype(np.int8) + (ranks >= test_from)
