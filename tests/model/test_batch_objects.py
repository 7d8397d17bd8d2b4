"""Batches whose inputs are objects, which do not tell their rows."""

from pathlib import Path

import pytest

import runner
from tests.devices import DEVICES

CODE = """
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

class Graph:
    def __init__(self, x):
        self.x = x
    def to(self, device):
        return Graph(self.x.to(device))

def rows():
    return [{"x": [1.0] * (1 + row % 3), "label": row % 2} for row in range(24)]

def with_labels(x, rows):
    return {"x": x} | ({"label": torch.tensor([row["label"] for row in rows])} if "label" in rows[0] else {})

def graph(rows):
    return with_labels(Graph(torch.tensor([[sum(row["x"])] for row in rows])), rows)

def packed(rows):
    return with_labels(pack_sequence([torch.tensor(row["x"]) for row in rows], enforce_sorted=False), rows)

class Net(nn.Linear):
    def __init__(self):
        super().__init__(1, 2)
    def forward(self, batch):
        x = batch["x"]
        return super().forward(x.x if isinstance(x, Graph) else pad_packed_sequence(x)[0].sum(0)[:, None])
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("collate", ["graph", "packed"])
def test_an_object_as_the_first_column_trains_and_predicts(project, device, collate):
    Path("mine.py").write_text(CODE)
    job = ["data=custom", "data.train._target_=mine.rows", f"+data.collate._target_=mine.{collate}"]
    job += ["model=custom", "model._target_=mine.Net", "train.max_steps=2", f"run.device={device}", "run.workers=0"]
    predictor = runner.load(runner.run(job)["dir"], device=device)
    rows = [{"x": [1.0]}, {"x": [1.0, 2.0]}, {"x": [3.0]}]
    first, second, third = (row["probabilities"] for row in predictor.predict(rows))
    assert first != second == pytest.approx(third)
