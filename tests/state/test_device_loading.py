import pickle
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from runner.data.devices import named_tensors
from runner.state.checkpoints import Checkpoints
from runner.state.codec import decode, encode, is_from_device, map_tensors
from runner.state.device_loading import DeviceLoadingWrapper, return_to_device
from runner.state.saver import BackgroundSaver
from runner.train.per_rank_state import PerRankState
from tests.devices import DEVICES


def from_device(tensor, device):
    """On the CPU, a tensor as it is read from a checkpoint that a GPU wrote."""
    if device != "cpu":
        return tensor.to(device)
    tree, tensors = encode(tensor)
    return decode(tree | {"from_device": True}, tensors)


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_remember_their_side_through_ranks_the_saver_and_the_disk(tmp_path, device):
    tied, image = from_device(torch.ones(2), device), torch.rand(1, 2, 3, 4).to(memory_format=torch.channels_last)
    state = {
        "tied": (tied, deque([tied], 3)),
        "image": from_device(image, device),
        "complex": from_device(torch.ones(2, dtype=torch.complex128), device),
        "host": [torch.Generator().get_state(), np.arange(3)],
    }
    ranks = SimpleNamespace(world_size=2, all_gather=lambda value: pickle.loads(pickle.dumps([value, value])))
    saver = BackgroundSaver(Checkpoints(tmp_path))
    saver.save(1, PerRankState(SimpleNamespace(state_dict=lambda: state), ranks).state_dict())
    saver.close()
    loaded = pickle.loads(pickle.dumps(Checkpoints(tmp_path).load()[1]))["__by_rank__"][1]
    assert all(tensor.is_cpu for _, tensor in named_tensors(loaded))
    target = torch.device("meta" if device == "cpu" else device)
    moved = return_to_device(loaded, target)
    assert moved["tied"][0] is moved["tied"][1][0]
    assert {moved["tied"][0].device.type, moved["image"].device.type, moved["complex"].device.type} == {target.type}
    assert moved["image"].stride() == image.stride()
    assert torch.equal(moved["host"][0], state["host"][0])
    assert moved["host"][1].tolist() == [0, 1, 2]


def test_a_sparse_tensor_remembers_its_side():
    tree, tensors = encode(torch.eye(2).to_sparse())
    assert not is_from_device(decode(tree, tensors))
    for node in tree["items"][:2]:
        node["from_device"] = True
    assert is_from_device(map_tensors(torch.Tensor.clone, decode(tree, tensors)))


def test_of_a_modules_state_only_what_it_does_not_copy_in_place_is_moved():
    class Layer(nn.BatchNorm1d):
        def load_state_dict(self, state):
            self.moved = [key for key, value in state.items() if value.is_meta]

    layer = Layer(2)
    state = layer.state_dict() | {"_extra_state": torch.ones(1)}
    DeviceLoadingWrapper(layer, torch.device("meta")).load_state_dict(
        {key: from_device(state[key], "cpu") for key in state}
    )
    assert layer.moved == ["_extra_state"]
