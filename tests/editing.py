"""A small project whose code and data a test edits."""

import sys
from pathlib import Path

import numpy as np

NET = """
from torch import nn


class Net(nn.Sequential):
    def __init__(self, in_features, out_features):
        super().__init__(nn.Linear(in_features, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, out_features))
"""
OWN_NET = ["model=custom", "model._target_=net.Net"]
OWN_TABLE = ["data=table", "data.path=d.csv", "data.target=y"]
JOB = [
    *OWN_NET,
    *OWN_TABLE,
    "train.epochs=2",
    "train.batch_size=14",
    "optimizer.lr=0.03",
    "run.checkpoint.every_steps=2",
]
"""Six steps, once `write_net` and `write_table` have been called."""

ROWS = """
import numpy, torch

def rows(paths):
    table = torch.tensor(numpy.load(paths[0]))
    return torch.utils.data.TensorDataset(table[:, 1:].float(), (table[:, 0] > 0).long())
"""
OWN_ROWS = ["data=custom", "data.train._target_=rows.rows", "+data.train.paths=[a.npy]", "train.max_steps=2"]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def forget_imports():
    """Leave this process as a new one would be, with none of the project's modules imported."""
    project = str(Path.cwd())
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec and (project in str(spec.origin) or project in str(spec.submodule_search_locations)):
            del sys.modules[name]


def write_net(activation="ReLU", comment=""):
    write({"net.py": comment + NET.replace("ReLU", activation)})
    sys.modules.pop("net", None)


def write_table(rule=0):
    write({"d.csv": "x,y\n" + "".join(f"{row * 7 % 60 / 10},{(row * 7 % 60 // 20 + rule) % 2}\n" for row in range(60))})


def write_rows(seed=0):
    np.save("a.npy", np.random.default_rng(seed).normal(size=(60, 4)))
