import itertools
import multiprocessing
import random
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

from runner import Loader, UsageError
from runner.data.order import BatchPartition, epoch_order
from runner.data.schema import Split

COLUMNS = {"row": np.arange(50), "x": np.linspace(0, 1, 150, dtype=np.float32).reshape(50, 3)}


def rows_of(batches):
    return [batch["row"].tolist() for batch in batches]


def with_bits(batch, bits):
    return batch | {"bits": bits}


class Noisy:
    def __len__(self):
        return 20

    def __getitem__(self, row):
        return {"row": row, "noise": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}


class Counting(IterableDataset):
    """Does not go back to its start by itself."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield {"row": self.at - 1}

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    batches = rows_of(Loader(COLUMNS, 8).starting_at(0, 14))
    first, second = (list(itertools.chain(*epoch)) for epoch in (batches[:7], batches[7:]))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert first != list(itertools.chain(*rows_of(Loader(COLUMNS, 8, seed=1))))


def test_the_order_is_the_same_in_every_release():
    assert epoch_order(8, seed=0, epoch=0).tolist() == [3, 1, 2, 4, 0, 5, 6, 7]


@pytest.mark.parametrize("step", [1, 6, 7, 8, 20])
def test_starting_at_a_step_goes_on_as_an_unbroken_loader_does(step):
    assert rows_of(Loader(COLUMNS, 8).starting_at(step, 25)) == rows_of(Loader(COLUMNS, 8).starting_at(0, 25))[step:]


def test_starting_far_in_reads_no_earlier_batch():
    epoch, position = divmod(10**12, 7)
    batch = next(Loader(COLUMNS, 8).starting_at(10**12))
    assert batch["row"].tolist() == epoch_order(50, 0, epoch)[8 * position :][:8].tolist()


@pytest.mark.parametrize(("rows", "size", "sizes"), [(17, 8, [8, 9]), (18, 8, [8, 8, 2]), (1, 8, [1]), (2, 1, [1, 1])])
def test_a_last_batch_of_one_row_joins_the_one_before(rows, size, sizes):
    assert [len(batch["row"]) for batch in Loader({"row": np.arange(rows)}, size)] == sizes


@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 5), st.integers(1, 2))
def test_ranks_and_micro_batches_cover_a_batch_exactly_once(rows, world_size, accumulate, min_rows):
    micro_batches = [
        BatchPartition(rank, world_size, accumulate, min_rows).micro_batches(rows) for rank in range(world_size)
    ]
    counted = [(start, end) for own in micro_batches for start, end, count in own if count]
    assert [row for start, end in counted for row in range(start, end)] == list(range(rows))
    assert all(micro_batches)
    assert all(end - start >= min(min_rows, rows) for own in micro_batches for start, end, _ in own)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("workers", [0, 2])
def test_data_on_the_device_and_data_from_the_host_give_the_same_batches(workers, device):
    split = Split(COLUMNS, transform=with_bits)
    resident = Loader(split, 8, device=device)
    host = Loader(split, 8, device=device, placement="host", workers=workers)
    assert (resident.placement, host.placement) == ("device", "host")
    torch.testing.assert_close(list(host.starting_at(3, 17)), list(resident.starting_at(3, 17)), rtol=0, atol=0)


def test_a_large_memory_map_stays_on_disk(tmp_path):
    mapped = np.memmap(tmp_path / "sparse", dtype=np.float32, mode="w+", shape=(2**18, 2**10))
    loader = Loader({"x": mapped}, 4)
    assert loader.placement == "host"
    assert next(loader.starting_at(0))["x"].shape == (4, 2**10)


def test_a_rows_augmentation_follows_from_seed_epoch_and_row_alone():
    def noise(size, workers, epoch=0):
        loader = Loader(Noisy(), size, workers=workers)
        batches = loader.starting_at(epoch * loader.steps_per_epoch, (epoch + 1) * loader.steps_per_epoch)
        return {row: drawn for b in batches for row, drawn in zip(b["row"].tolist(), b["noise"].tolist(), strict=True)}

    assert noise(4, 0) == noise(5, 2)
    assert len({value for epoch in (0, 1) for values in noise(4, 0, epoch).values() for value in values}) == 120


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_draws_nothing_from_the_training_generators(workers):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    assert len(list(Loader(Noisy(), 4, workers=workers))) == 5
    assert state() == before


@pytest.mark.parametrize(("platform", "workers"), [("linux", 4), ("darwin", 0)])
def test_workers_are_started_unasked_only_where_they_are_forked(monkeypatch, platform, workers):
    monkeypatch.setattr("runner.data.loader.usable_cores", lambda: 16)
    monkeypatch.setattr("sys.platform", platform)
    assert Loader(Noisy(), 4).workers == workers


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize("fixed", [None, "forkserver"])
def test_a_dataset_that_cannot_be_pickled_has_workers_where_pythons_default_is_a_fork_server(monkeypatch, fixed):
    # Python 3.14 has this default, and any use of multiprocessing fixes it as if the program had chosen it.
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["forkserver", "fork", "spawn"])
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: fixed)
    dataset = Noisy()
    dataset.transform = lambda row: row
    assert rows_of(Loader(dataset, 4, workers=2)) == rows_of(Loader(dataset, 4, workers=0))


def test_closing_the_batches_ends_the_workers():
    before = set(multiprocessing.active_children())
    batches = Loader(Noisy(), 4, workers=2).starting_at(0)
    next(batches)
    assert len(set(multiprocessing.active_children()) - before) == 2
    batches.close()
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("step", [1, 2, 5])
def test_a_stream_starts_over_at_its_end_and_resumes_from_its_state(step):
    unbroken = rows_of(Loader(Counting(), 4).starting_at(0, 8))
    assert list(itertools.chain(*unbroken)) == [row % 10 for row in range(32)]
    first, second = Loader(Counting(), 4), Loader(Counting(), 4)
    list(first.starting_at(0, step))
    second.load_state_dict(first.state_dict())
    assert rows_of(second.starting_at(step, 8)) == unbroken[step:]


@pytest.mark.parametrize("data", [lambda: {"row": np.arange(10)}, Counting])
def test_ranks_evaluate_every_row_once_between_them(data):
    loaders = [Loader(data(), 4, shuffle=False, sharing=BatchPartition(rank, 4)) for rank in range(4)]
    for _ in range(2):
        seen = [(at, batch["row"].tolist(), rows) for loader in loaders for at, batch, rows in loader.one_pass()]
        assert seen == [(0, [0, 1, 2, 3], 4), (1, [4, 5, 6, 7], 4), (2, [8, 9], 2)]


def test_columns_of_unequal_length_are_refused():
    with pytest.raises(UsageError, match="equally long"):
        Loader({"a": np.arange(3), "b": np.arange(4)}, 2)


@pytest.mark.parametrize(("column", "kind"), [(["x", "y"], "a list"), (np.array(1), "a single value")])
def test_a_column_that_is_no_array_of_rows_is_named(column, kind):
    with pytest.raises(UsageError, match=f"The column 'b' is {kind}"):
        Loader({"a": np.arange(2), "b": column}, 2)


def test_sharing_can_be_read_and_set():
    loader = Loader({"row": np.arange(8)}, 4, shuffle=False, sharing=BatchPartition(0, 2))
    assert loader.sharing == BatchPartition(0, 2)
    loader.sharing = BatchPartition(1, 2)
    assert next(loader.starting_at(0))["row"].tolist() == [2, 3]


def test_an_unknown_placement_is_named(caplog):
    assert Loader(COLUMNS, 8, placement="hots").placement == "device"
    assert "placement='hots' is taken as 'auto'. Did you mean 'host'?" in caplog.text


def test_a_dataset_that_can_only_be_iterated_is_a_stream_whatever_it_inherits():
    class Counting(torch.utils.data.Dataset):
        def __iter__(self):
            return ({"x": torch.tensor(row)} for row in range(5))

    assert [batch["x"].tolist() for batch in Loader(Counting(), 3)] == [[0, 1, 2], [3, 4]]
