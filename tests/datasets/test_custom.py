import importlib
import pickle
import random
import sys

import pytest
import torch

from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, read_inputs
from runner.errors import UsageError

CODE = """
import random
import numpy as np
import torch

class Points:
    def __init__(self, form="pair", classes=None):
        self.x, self.form, self.classes = torch.randn(40, 3), form, classes
    def __len__(self):
        return 40
    def __getitem__(self, row):
        x = self.x[row] + random.random()
        return {
            "pair": (x, row % 4),
            "lone": x,
            "dict": {"x": x.double().numpy(), "name": f"n{row}", "price": 100.0 + row},
            "words": (x, "ab"[row % 2]),
            "gaps": (x, row / 3 if row % 10 else float("nan")),
            "ragged": (torch.ones(row + 1), row % 2),
        }[self.form]

class Stateless:
    at = 0
    def __iter__(self):
        while True:
            self.at += 1
            yield torch.full((2,), float(self.at)), self.at % 3

class Stream(Stateless):
    def state_dict(self): return self.at
    def load_state_dict(self, state): self.at = state

def pad(examples):
    inputs, labels = zip(*examples)
    return torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(labels)
"""


@pytest.fixture(autouse=True)
def user_datasets(tmp_path, monkeypatch):
    (tmp_path / "user_datasets.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("user_datasets")
    del sys.modules["user_datasets"]


def options(name="Points", arguments=None, **keys):
    return parse_data({"train": {"_target_": f"user_datasets.{name}", **(arguments or {})}} | keys)


def test_a_dataset_is_seeded_split_and_scanned_and_leaves_the_rngs_alone():
    before = torch.get_rng_state(), random.getstate()
    data = load_data(options())
    example = data.example()
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    torch.rand(1)
    assert torch.equal(load_data(options()).example()["input"], example["input"])
    assert (data.counts, data.schema.target.labels) == ({"train": 28, "val": 6, "test": 6}, ("0", "1", "2", "3"))
    assert sum(data.schema.target.counts) == 28
    assert len(pickle.loads(pickle.dumps(data.val)).rows) == 6


def test_classes_come_from_the_config_the_dataset_or_the_labels():
    assert len(load_data(options(classes=7)).schema.target.labels) == 7
    assert load_data(options(arguments={"classes": list("wxyz")})).schema.target.labels == tuple("wxyz")
    data = load_data(options(arguments={"form": "words"}))
    assert (data.schema.target.labels, data.example()["target"].dtype) == (("a", "b"), torch.int64)


def test_too_few_classes_are_refused():
    with pytest.raises(UsageError, match=r"data.classes: .* 2 classes.* 3"):
        load_data(options(classes=2))


def test_a_dict_keeps_its_keys_and_a_bare_tensor_has_no_target():
    chosen = options(arguments={"form": "dict"}, target="price")
    data = load_data(chosen)
    batch = data.example(8)
    assert (batch["x"].dtype, batch["price"].shape, type(batch["name"])) == (torch.float32, (8, 1), list)
    assert batch["price"].abs().max() < 3
    split, _ = read_inputs([{"x": [1.0, 2.0, 3.0]}], data.schema, chosen)
    assert split.collate([split.rows[0]])["x"].tolist() == [[1, 2, 3]]
    assert load_data(options(arguments={"form": "lone"})).schema.target is None


def test_ragged_examples_need_a_collate_function():
    with pytest.raises(UsageError, match=r"^data.collate"):
        load_data(options(arguments={"form": "ragged"}))
    data = load_data(options(arguments={"form": "ragged"}, collate={"_target_": "user_datasets.pad"}))
    assert data.example(3)["input"][0, -1] == 0


def test_a_stream_is_probed_without_being_advanced():
    data = load_data(options("Stream"))
    assert data.example()["input"][:, 0].tolist() == [1, 2]
    assert (data.train.rows.state_dict(), data.counts["train"], data.val) == (0, None, None)
    with pytest.raises(UsageError, match="needs state_dict and load_state_dict"):
        load_data(options("Stateless"))


def test_a_target_that_is_nan_in_some_examples_is_named():
    (note,) = load_data(options(arguments={"form": "gaps"})).notes
    assert note.startswith("The target 'target' is NaN or infinite in some examples")
