import errno
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from runner.errors import RunError, UsageError
from runner.state.weights import load_weights, save_weights


class Counting(nn.Module):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_tied_and_channels_last_weights_are_plain_keys_for_any_reader(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 3))
    model.to(memory_format=torch.channels_last)[2].weight = model[0].weight
    path = tmp_path / "weights" / "best.safetensors"
    save_weights(path, model.state_dict(), {"step": "3"})
    for found in (load_file(path), load_weights(path)):
        torch.testing.assert_close(dict(found), dict(model.state_dict()), rtol=0, atol=0)
    assert load_weights(path)._metadata == model.state_dict()._metadata
    with safe_open(path, "pt") as file:
        assert file.metadata()["step"] == "3"
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_extra_state_and_rare_dtypes_survive(tmp_path):
    model, fresh = Counting(), Counting()
    model.notes = {1: ("a", torch.tensor(2))}
    model.register_buffer("wave", torch.tensor([1j], dtype=torch.cdouble))
    fresh.register_buffer("wave", torch.zeros(1, dtype=torch.cdouble))
    save_weights(tmp_path / "w.safetensors", model.state_dict())
    fresh.load_state_dict(load_weights(tmp_path / "w.safetensors"))
    assert (fresh.notes, fresh.wave.item()) == ({1: ("a", 2)}, 1j)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_weights(tmp_path / "w.safetensors", {"a": torch.tensor(1)})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RunError, match="No space left"):
        save_weights(tmp_path / "w.safetensors", {"a": torch.tensor(2)})
    assert load_weights(tmp_path / "w.safetensors") == {"a": 1}
    assert os.listdir(tmp_path) == ["w.safetensors"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("w.safetensors", save_file),
        ("w.bin", save_file),
        ("w.pt", torch.save),
        ("w.bin", torch.save),
        ("w.pth", lambda weights, path: torch.save({"state_dict": weights, "epoch": 3}, path)),
    ],
)
def test_the_files_of_other_tools_load(tmp_path, name, write):
    write({"a": torch.tensor(1)}, tmp_path / name)
    assert load_weights(tmp_path / name) == {"a": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("w.safetensors", None, "no such weights file"),
        ("w.safetensors", b"not weights", "not a safetensors file"),
        ("w.pt", b"", "damaged"),
        ("w.pt", torch.ones(1), "holds a Tensor"),
        ("w.pt", {"epoch": 1}, "no tensors"),
    ],
)
def test_a_wrong_file_gets_a_clear_error(tmp_path, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    elif content is not None:
        torch.save(content, tmp_path / name)
    with pytest.raises(UsageError, match=message):
        load_weights(tmp_path / name)


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a": Payload()}, tmp_path / "w.pt")
    with pytest.raises(UsageError, match="could run code"):
        load_weights(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()
