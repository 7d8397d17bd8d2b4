import random

import numpy as np
import pytest
import torch

from runner.state.checkpoints import Checkpoints
from runner.state.rng import RandomState, seed_all


def draw(device="cpu"):
    return [random.gauss(0, 1), np.random.normal(), torch.randn(1).item(), torch.randn(1, device=device).item()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_generator_goes_on_from_the_checkpoint(tmp_path, device):
    draw(device)  # Leaves the second half of a pair of normal draws waiting.
    Checkpoints(tmp_path).save(1, RandomState(device).state_dict())
    expected = draw(device)
    RandomState(device).load_state_dict(Checkpoints(tmp_path).load()[1])
    assert draw(device) == expected


def test_state_from_another_kind_of_device_loads_the_host_generators():
    state = RandomState("cpu").state_dict()
    expected = draw()
    RandomState("cuda").load_state_dict(state)
    assert draw() == expected
    state["torch"]["cuda"] = torch.zeros(16, dtype=torch.uint8)
    RandomState("cpu").load_state_dict(state)
    assert draw() == expected


def test_a_63_bit_seed_sets_every_generator():
    draws = []
    for seed in (2**63 - 1, 2**63 - 1, 2**63 - 2):
        seed_all(seed)
        draws.append(draw())
    assert draws[0] == draws[1]
    assert all(one != other for one, other in zip(draws[0], draws[2], strict=True))
