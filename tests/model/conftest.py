import json
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from runner.data.loader import Loader
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data
from runner.model.model import build_model
from runner.model.options import parse_model
from runner.model.stored import describe_model
from runner.model.supervised import Supervised
from runner.state.weights import save_weights

CONF = Path(__file__).resolve().parents[2] / "conf" / "model"


def model_option(name, **hparams):
    """The resolved `model` group of a built-in option."""
    found = OmegaConf.load(CONF / f"{name}.yaml")
    root = OmegaConf.merge(found if "model" in found else {"model": found}, {"model": hparams})
    return OmegaConf.to_container(root, resolve=True)["model"]


class Job:
    """Data, a model and the task, with as much of a training loop as these tests need."""

    def __init__(self, data, model="mlp", loss=None, metrics=None, **hparams):
        model = model_option(model, **hparams) if isinstance(model, str) else model
        model = {"layers": model} if isinstance(model, list) else model
        self.config = {"data": data, "model": model, "loss": loss, "task": {"metrics": metrics or {}}}
        self.data = load_data(parse_data(data))
        torch.manual_seed(0)
        self.model = build_model(parse_model(model), loss, self.data.schema, self.data.example())
        self.module = self.model.module
        self.task = Supervised(self.model, metrics)

    def train(self, steps):
        optimizer = torch.optim.AdamW(self.module.train().parameters(), 0.002)
        for batch in Loader(self.data.train, 32).starting_at(0, steps):
            optimizer.zero_grad()
            self.task(self.module, batch).value.backward()
            optimizer.step()
        return self

    @torch.no_grad()
    def outputs(self, split=None):
        batches = Loader(split or self.data.val, 256, shuffle=False)
        losses = [self.task.evaluate(self.module.eval(), batch) for batch in batches]
        return [torch.cat(parts) for parts in zip(*(loss.outputs for loss in losses), strict=True)]

    def scores(self, split=None):
        return self.task.score(*self.outputs(split))

    def save(self, run):
        save_weights(run / "weights" / "best.safetensors", self.module.state_dict())
        (run / "model.json").write_text(json.dumps(describe_model(self.config, self.data.schema)))
        return run


@pytest.fixture
def job():
    return Job


@pytest.fixture
def option():
    return model_option


@pytest.fixture
def table(tmp_path):
    """The `data` group for 300 rows. `label` follows from `colour`, `flag` from `x`, and `price` from both."""
    random = np.random.default_rng(0)
    lines = ["x,colour,note,label,flag,price"]
    words = [f"w{number}" for number in range(30)]
    for x, colour in zip(random.normal(size=300).round(3), random.integers(3, size=300), strict=True):
        note = " ".join(random.choice(words, random.integers(3, 9)))
        names = ("red", "green", "blue")[colour], "abc"[colour], "yes" if x > 0 else "no"
        lines.append(f"{x},{names[0]},{note},{names[1]},{names[2]},{5000 + 100 * x + 50 * colour:.1f}")
    path = tmp_path / "table.csv"
    path.write_text("\n".join(lines) + "\n")

    def options(target="label", text=False):
        ignore = [name for name in ("label", "flag", "price", *["note"][text:]) if name != target]
        fields = [{"column": "note", "type": "text"}][:text]
        return {"path": str(path), "target": target, "ignore": ignore, "fields": fields}

    return options


@pytest.fixture
def text_data(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("the quick brown fox\n" * 200)
    return {"kind": "text", "path": str(path), "context": 16}


@pytest.fixture
def user_code(tmp_path, monkeypatch, request):
    """Writes a module that can be imported, and returns its name, which is this test's own."""

    def write(source):
        name = f"user_{abs(hash(request.node.nodeid))}"
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return name

    return write
