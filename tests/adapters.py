"""A project that trains an adapter on a pretrained base, which it reads from a file."""

import json

import torch

from runner.state.weights import load_weights
from tests.runs import directory, history, result

ONCE = "run.checkpoint.frozen=once"
ADAPTED = ["model=custom", "model._target_=adapters.Adapted", "train.batch_size=128", "train.epochs=2"]
"""Ten steps an epoch."""

_CODE = """
import torch
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        return self.second(self.first(x).relu()) * self.scale[0]

class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.norm, self.adapter = Base().requires_grad_(False), nn.BatchNorm1d(64), nn.Linear(64, 10)

    def forward(self, x):
        return self.adapter(nn.functional.dropout(self.norm(self.base(x.flatten(1))), 0.1, self.training))

class Adapted(Plain):
    def __init__(self, train_base=False):
        super().__init__()
        self.base.load_state_dict(torch.load("base.pt"))
        if train_base:
            self.base.requires_grad_(True).scale = self.base._buffers.pop("scale")

class Distil(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(64, 10).requires_grad_(False)

    def forward(self, model, batch):
        x = next(iter(batch.values())).flatten(1)
        return (model(x) - self.teacher(x)).square().mean()
"""


def write_base(seed=0):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed)) / 8
    layers = {"first.weight": weight, "second.weight": weight}
    torch.save(
        layers | {"first.bias": torch.zeros(64), "second.bias": torch.zeros(64), "scale": torch.ones(3)}, "base.pt"
    )


def write_project(project):
    (project / "adapters.py").write_text(_CODE)
    write_base()


def formats(run):
    """The formats that the run's result, its description and its newest checkpoint state."""
    run = directory(run)
    files = run / "result.json", run / "model.json", max(run.glob("checkpoints/step-*/manifest.json"))
    return {json.loads(file.read_text())["format"] for file in files}


def whole_weights(run, which):
    return dict(load_weights(directory(run) / "weights" / f"{which}.safetensors"))


def assert_same_models(one, other):
    """As `assert_same_run`, for runs that may differ in format."""
    for which in "last", "best":
        bits = [
            {key: value.numpy().tobytes() for key, value in whole_weights(run, which).items()} for run in (one, other)
        ]
        assert bits[0] == bits[1]
    assert history(one) == history(other)
    assert result(one) | {"format": None} == result(other) | {"format": None}
