"""Sharded checkpoints and tensors that stay in their files, without ranks."""

import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import save_file

from runner.errors import RunError, UsageError
from runner.fsdp.checkpoints import ShardedCheckpoints, write_shard
from runner.fsdp.initial_rows import row_range
from runner.state.broadcast import read_all
from runner.state.checkpoints import Checkpoints, LazyCheckpoints
from runner.state.shards import Shard
from runner.state.tensor_file import open_tensors
from runner.state.weights import load_weights, save_weights

WHOLE = {"matrix": torch.arange(14.0).view(7, 2), "short": torch.ones(1, dtype=torch.bfloat16)}


def save(folder, ranks, world_size=3):
    checkpoints = ShardedCheckpoints(folder)
    draft, entries = checkpoints.begin(1), []
    for rank in ranks:
        state = {name: Shard(t[row_range(len(t), rank, world_size)], t.shape) for name, t in WHOLE.items()}
        entries += write_shard(draft, rank, state | {"tied": state["matrix"], "plain": torch.full((2,), rank)})
    with checkpoints.cleaning_up():
        checkpoints.commit(draft, entries)


def test_shards_load_as_whole_tensors_and_the_rest_is_rank_zeros(tmp_path):
    save(tmp_path, range(3))
    state = Checkpoints(tmp_path).load()[1]
    torch.testing.assert_close(state, WHOLE | {"tied": WHOLE["matrix"], "plain": torch.zeros(2, dtype=torch.int64)})
    assert state["tied"] is state["matrix"]


def test_any_rows_can_be_read_across_files_even_after_pruning(tmp_path):
    save(tmp_path, range(3))
    stored = LazyCheckpoints(tmp_path).load()[1]
    Checkpoints(tmp_path, keep=1).save(2, {})
    for start in range(8):
        for stop in range(start, 8):
            assert torch.equal(stored["matrix"].read(slice(start, stop)), WHOLE["matrix"][start:stop])
    save_weights(tmp_path / "streamed.safetensors", {name: stored[name] for name in WHOLE})
    save_weights(tmp_path / "whole.safetensors", WHOLE)
    assert (tmp_path / "streamed.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    assert torch.equal(load_weights(tmp_path / "whole.safetensors", lazy=True)["short"].read(), WHOLE["short"])


def test_shards_that_do_not_add_up_are_not_committed(tmp_path):
    with pytest.raises(RunError, match=r"add up to \[6, 2\], and not to \[7, 2\]"):
        save(tmp_path, range(2))
    assert not list(tmp_path.iterdir())


def test_one_ranks_rows_are_never_saved_as_if_they_were_all(tmp_path):
    state = {"weight": Shard(torch.ones(1), torch.Size([2]))}
    with pytest.raises(UsageError, match="it is sharded"):
        Checkpoints(tmp_path).save(1, state)
    with pytest.raises(UsageError, match="it is sharded"):
        save_weights(tmp_path / "weights.safetensors", state)


def test_a_tensor_that_was_left_in_its_file_keeps_its_layout(tmp_path):
    saved = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    Checkpoints(tmp_path).save(1, saved)
    torch.testing.assert_close(read_all(LazyCheckpoints(tmp_path).load()[1]), saved, check_stride=True)


def test_a_dropped_state_closes_its_files_without_a_garbage_collection(tmp_path):
    save(tmp_path, range(3))
    gc.disable()
    try:
        file = weakref.ref(LazyCheckpoints(tmp_path).load()[1]["matrix"].pieces[0][0])
        assert file() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "entries", [[([-1, -2], [0, 8])], [([4], [-8, 8])], [([2], [0.0, 8.0])], [([2], [0, 8])] * 2, [([1], [4, 8])]]
)
def test_a_header_whose_tensors_do_not_tile_the_file_is_refused(tmp_path, entries):
    header = {str(n): {"dtype": "F32", "shape": shape, "data_offsets": at} for n, (shape, at) in enumerate(entries)}
    text, path = json.dumps(header).encode(), tmp_path / "weights.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(ValueError, match=r"counts|does not begin"):
        open_tensors([path])
    with pytest.raises(UsageError, match="is damaged"):
        load_weights(path, lazy=True)


def test_another_programs_file_with_a_rare_dtype_can_start_a_sharded_run(tmp_path):
    pytest.importorskip("safetensors", minversion="0.6")
    saved = {"codes": torch.ones(2, dtype=torch.uint16)}
    save_file(saved, tmp_path / "weights.safetensors")
    assert load_weights(tmp_path / "weights.safetensors", lazy=True)["codes"].tolist() == [1, 1]
