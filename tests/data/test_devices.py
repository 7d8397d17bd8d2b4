import dataclasses
import types
import weakref
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from runner import Loader
from runner.data import feeds
from runner.data.devices import choose_device, has_tensor, move_to_device
from runner.data.schema import Split
from runner.errors import UsageError

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    first: object


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        *((kind, lambda box: box[0]) for kind in (lambda x: [x], lambda x: (x, 1), lambda x: Pair(x, 1))),
        *(
            (lambda x, kind=kind: kind({0: x}), lambda box: box[0])
            for kind in (dict, OrderedDict, UserDict, types.MappingProxyType, lambda items: defaultdict(list, items))
        ),
        (Box, lambda box: box.first),
    ],
)
def test_a_move_keeps_the_containers_type_and_leaves_the_original(wrap, unwrap):
    original = wrap([torch.ones(1)])
    moved = move_to_device(original, "meta")
    assert has_tensor(original)
    assert type(moved) is type(original)
    assert (unwrap(moved)[0].device.type, unwrap(original)[0].device.type) == ("meta", "cpu")


def test_what_needs_no_move_is_the_same_object():
    plain, tensors = {"a": [1, ("b",)]}, [torch.ones(1)]
    assert not has_tensor(plain)
    assert move_to_device(plain, 0) is plain
    assert move_to_device(tensors, -1) is tensors


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


@dataclasses.dataclass
class MovesInPlace:
    nodes: torch.Tensor
    lengths: torch.Tensor
    non_blocking: bool = False

    def to(self, device, non_blocking=False):
        self.nodes, self.non_blocking = self.nodes.to(device), non_blocking


def collate_objects(rows):
    nodes = torch.tensor(rows)
    packed = pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    return {"graphs": [Graph(nodes)], "in place": MovesInPlace(nodes, nodes), "packed": packed, "nodes": nodes}


def assert_moved_by_own_methods(batch, kind):
    moved = [batch["graphs"][0].nodes, batch["in place"].nodes, batch["packed"].data, batch["packed"].sorted_indices]
    assert {tensor.device.type for tensor in (*moved, batch["nodes"])} == {kind}
    assert batch["packed"].batch_sizes.is_cpu
    assert batch["in place"].lengths.is_cpu
    assert batch["in place"].non_blocking


def test_an_object_with_a_method_to_is_moved_by_it():
    assert_moved_by_own_methods(move_to_device(collate_objects([0, 1]), "meta", non_blocking=True), "meta")
    mail = namedtuple("Mail", "to words")("me", torch.ones(1))
    assert move_to_device(mail, "meta").words.is_meta


@dataclasses.dataclass
class Length:
    metres: torch.Tensor

    def to(self, unit):
        return self.metres * {"cm": 100}[unit]


def test_a_method_to_that_is_not_for_devices_is_left_alone_on_the_cpu_and_named_elsewhere():
    batch = {"lengths": [Length(torch.ones(1))]}
    assert move_to_device(batch, "cpu") is batch
    with pytest.raises(UsageError, match=r"Length cannot be moved: its to\('meta'\) fails with KeyError"):
        move_to_device(batch, "meta")


@pytest.mark.cuda
def test_such_objects_come_back_from_the_gpu():
    batch = move_to_device(move_to_device(collate_objects([0, 1]), "cuda"), "cpu")
    assert all(tensor.is_cpu for tensor in (batch["graphs"][0].nodes, batch["in place"].nodes, batch["packed"].data))


@pytest.mark.cuda
def test_the_last_copied_batch_outlives_a_pass_that_is_broken_off(monkeypatch):
    def spy(send, pinned):
        batch = map_movable(send, pinned)
        tensors[:] = map(weakref.ref, (*pinned.values(), *batch.values()))
        return batch

    tensors, map_movable = [], feeds.map_movable
    monkeypatch.setattr(feeds, "map_movable", spy)
    loader = Loader({"x": torch.ones(8)}, 2, device="cuda", placement="host")
    batches = loader.one_pass()
    next(batches)
    batches.close()
    assert [tensor() is not None for tensor in tensors] == [True] * 4
    list(loader)
    assert [tensor() is not None for tensor in tensors] == [False] * 4


class Numbers:
    def __iter__(self):
        return iter(range(8))


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [range(8), Numbers()], ids=["map-style", "stream"])
def test_the_loader_moves_such_objects_to_the_gpu(rows):
    batches = list(Loader(Split(rows, collate_objects), 4, device="cuda", shuffle=False, workers=0))
    for batch in batches:
        assert_moved_by_own_methods(batch, "cuda")
    assert [batch["graphs"][0].nodes.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert pad_packed_sequence(batches[0]["packed"].to("cpu"))[1].tolist() == [1, 3]


@pytest.mark.parametrize(("cuda", "mps", "expected"), [(True, True, "cuda:0"), (False, True, "mps:0"), (0, 0, "cpu")])
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert str(choose_device("auto")) == expected
    assert str(choose_device("auto", local_rank=1)) == ("cuda:1" if cuda else "cpu")


@pytest.mark.parametrize(("name", "hint"), [("cdua", "'cuda'"), ("gpu", "'cuda'"), ("cuda:99", "run.device=")])
def test_an_absent_or_misspelt_device_is_a_usage_error(name, hint):
    with pytest.raises(UsageError, match=f"^run.device: .*{hint}"):
        choose_device(name)
