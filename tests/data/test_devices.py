import dataclasses
import types
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import pytest
import torch

from runner.data.devices import choose_device, has_tensor, move_to_device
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
