import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import Loader
from runner.data import sampler as base
from runner.data.order import BatchPartition, FeistelPermutation
from runner.data.schema import Split
from runner.samplers.orders import Bucketed, Large, Weighted

ROWS = 203
LENGTHS = np.arange(ROWS) * 37 % 50 + 1
WEIGHTS = (np.arange(ROWS) % 4).astype(float)
SAMPLERS = {
    "large": Large(ROWS, 8, 0),
    "weighted": Weighted(ROWS, 8, 0, WEIGHTS),
    "bucket": Bucketed.by_rows(LENGTHS, 8, 0),
    "tokens": Bucketed.by_tokens(LENGTHS, 120, 0),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)


def loader(sampler, **options):
    split = Split({"row": np.arange(ROWS)}, transform=lambda batch, bits: batch | {"bits": bits})
    return Loader(split, 8, sampler=sampler, **options)


def steps(sampler, start, stop, **options):
    """Each step's rows, each with its random bits."""
    source = loader(sampler, **options)
    return [
        [
            pair
            for staged, rows in step.micro_batches
            for pair in list(zip(*(column.tolist() for column in source.finish(staged).values()), strict=True))[:rows]
        ]
        for step in source.step_batches(start, stop)
    ]


def epoch(sampler, number=0):
    count = sampler.steps_per_epoch
    return [[row for row, _ in batch] for batch in steps(sampler, number * count, (number + 1) * count)]


def flat(batches):
    return list(itertools.chain(*batches))


@every_sampler
def test_any_step_can_be_started_at(sampler):
    count = sampler.steps_per_epoch
    unbroken = steps(sampler, 0, 2 * count + 3)
    for start in (1, count - 1, count, count + 1):
        assert steps(sampler, start, 2 * count + 3) == unbroken[start:]


@every_sampler
def test_ranks_micro_batches_and_workers_do_not_change_a_step(sampler):
    whole = steps(sampler, 0, 60)
    by_rank = [steps(sampler, 0, 60, sharing=BatchPartition(rank, 3, accumulate=2)) for rank in range(3)]
    assert [flat(parts) for parts in zip(*by_rank, strict=True)] == whole
    assert steps(sampler, 0, 60, placement="host", workers=2) == whole


@pytest.mark.cuda
@every_sampler
@pytest.mark.parametrize("placement", ["device", "host"])
def test_a_gpu_gets_the_same_rows(sampler, placement):
    assert steps(sampler, 3, 60, device=torch.device("cuda"), placement=placement, workers=0) == steps(sampler, 3, 60)


@pytest.mark.parametrize("name", ["large", "bucket", "tokens"])
def test_each_epoch_has_every_row_once_in_an_order_of_its_own(name):
    first, second = (flat(epoch(SAMPLERS[name], number)) for number in (0, 1))
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second


def test_the_orders_are_those_that_stored_runs_rely_on():
    assert {name: epoch(sampler, 1)[0] for name, sampler in SAMPLERS.items()} == {
        "large": [179, 151, 111, 32, 150, 125, 83, 18],
        "weighted": [119, 122, 51, 77, 59, 195, 135, 111],
        "bucket": [168, 118, 195, 145, 45, 95, 22, 122],
        "tokens": [194, 44, 94, 171],
    }
    assert FeistelPermutation(10**12, 5).at(np.arange(3)).tolist() == [205677805991, 677984012116, 24005996729]


def test_the_size_of_a_block_does_not_change_the_batches(monkeypatch):
    expected = steps(SAMPLERS["large"], 2, 60)
    monkeypatch.setattr(base, "BLOCK_ROWS", 20)
    assert steps(SAMPLERS["large"], 2, 60) == expected
    ranks = [Loader({"row": np.arange(ROWS)}, 8, shuffle=False, sharing=BatchPartition(rank, 2)) for rank in (0, 1)]
    seen = {position: batch["row"].tolist() for rank in ranks for position, batch, _ in rank.one_pass()}
    assert flat(seen[position] for position in range(26)) == list(range(ROWS))
    assert [position for position, _, _ in ranks[1].one_pass()] == list(range(1, 26, 2))


@given(st.integers(1, 600), st.integers(0, 2**62))
def test_a_feistel_permutation_is_one_to_one_and_the_same_for_one_position_as_for_many(count, seed):
    order = FeistelPermutation(count, seed)
    values = order.at(np.arange(count)).tolist()
    assert sorted(values) == list(range(count))
    assert [order[position] for position in range(min(count, 20))] == values[:20]


def test_a_large_order_spreads_neighbours_over_all_rows():
    tenths = FeistelPermutation(10**9, 0).at(np.arange(50_001)) // 10**8
    pairs = np.bincount(10 * tenths[:-1] + tenths[1:], minlength=100)
    assert ((pairs - 500) ** 2 / 500).sum() < 150  # The chi-squared of 99 degrees is over this once in 1,400 times.


def test_a_trillion_rows_take_little_memory():
    tracemalloc.start()
    block = next(Large(10**12, 32, 0).blocks(3, 10**10, 10**12 // 32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
    assert len(set(block.rows.tolist())) == sum(block.sizes)
    assert block.rows.max() > 10**11


@pytest.mark.parametrize("scale", [1, 1e307, 1e-310])
def test_a_row_comes_as_often_as_its_weight_says_give_or_take_one(scale):
    counts = Counter(flat(epoch(Weighted(ROWS, 8, 0, WEIGHTS * scale))))
    assert counts.total() == ROWS
    assert all(abs(counts[row] - due) < 1 for row, due in enumerate(WEIGHTS * ROWS / WEIGHTS.sum()))


def test_a_row_that_is_drawn_twice_is_augmented_in_two_ways():
    draws = flat(steps(SAMPLERS["weighted"], 0, 26))
    assert len({row for row, _ in draws}) < len({bits for _, bits in draws}) == ROWS


def test_buckets_pad_little_and_do_not_come_by_length():
    longest = [LENGTHS[batch].max() for batch in epoch(SAMPLERS["bucket"])]
    assert sum(LENGTHS[batch].max() * len(batch) for batch in epoch(SAMPLERS["bucket"])) < 1.05 * LENGTHS.sum()
    assert longest not in (sorted(longest), sorted(longest, reverse=True))


def test_a_budget_of_tokens_counts_the_padding_and_is_used():
    for number in range(3):
        batches = epoch(SAMPLERS["tokens"], number)
        assert all(LENGTHS[batch].max() * len(batch) <= 120 for batch in batches)
        assert sum(LENGTHS[batch].max() * (len(batch) + 1) <= 120 for batch in batches) <= 1


@given(st.lists(st.integers(0, 40), min_size=2, max_size=60), st.integers(120, 300))
def test_a_budget_of_three_longest_rows_leaves_no_row_alone(lengths, max_tokens):
    lengths = np.array(lengths)
    sampler = Bucketed.by_tokens(lengths, max_tokens, 0)
    (block,) = sampler.blocks(0, 0, sampler.steps_per_epoch)
    assert min(block.sizes) > 1
    assert all(lengths[block.rows[start:end]].max() * (end - start) <= max_tokens for start, end in block.bounds())
