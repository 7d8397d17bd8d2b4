"""Building a spec's network with only one rank's rows."""

import pytest
import torch

from runner.distributed.world import World
from runner.fsdp.initial_rows import InitialRows
from runner.spec.builder import Builder
from runner.spec.network import NetworkSpec
from runner.spec.parameter_store import IN_LAYERS

LAYER = {"layer": "Linear", "out_features": 7}
LAYERS = [{"repeat": 2, "layers": [LAYER], "initializer": {"weight": "orthogonal"}}, LAYER | {"out_features": 1}]


def build(store):
    torch.manual_seed(0)
    return Builder({"x": torch.ones(2, 4)}, {}, True, store).build(NetworkSpec.from_dict(LAYERS), None, "model.layers")


@pytest.mark.parametrize("world_size", [2, 3])
def test_the_ranks_rows_add_up_to_the_weights_of_one_process_and_no_layer_stays_whole(world_size):
    by_rank = []
    for rank in range(world_size):
        store = InitialRows(World(rank, world_size))
        params = list(build(store).parameters())
        assert {param.untyped_storage().nbytes() for param in params} == {4}
        by_rank.append([store.pop(param, torch.device("cpu")) for param in params])
    for whole, *parts in zip(build(IN_LAYERS).parameters(), *by_rank, strict=True):
        assert torch.equal(sum(parts), whole)
