"""Flags that release 1 gave to a binary loss as they were must train and predict as a raw target does."""

import numpy as np
import pytest
import torch
from torch import nn

import runner
from tests.resuming import train

pytestmark = pytest.mark.usefixtures("project")

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
FLAGS = {"float": (X > 0).float(), "int": (X > 0).long(), "bool": X > 0, "zeros": X * 0}
FLAGS["ignored"] = torch.cat([FLAGS["float"][:30], X[30:].sign()])


class Noisy:
    """Each example that is read advances its generator."""

    def __init__(self, flags):
        self.flags, self.generator = FLAGS[flags], np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + self.generator.normal() / 10, self.flags[row]


class Tagger(nn.Module):
    """It gives a logit for each position, in an axis of its own, and does not use its sigmoid."""

    def __init__(self, out_features=1):
        super().__init__()
        self.linear, self.sigmoid = nn.Linear(1, out_features), nn.Sigmoid()

    def forward(self, x):
        return self.linear(x[..., None]) * 9


def what_it_gets(predictions, targets):
    return float(predictions.sum() + targets.sum()) + 100 * predictions.ndim + 1000 * len(str(targets.dtype))


def dataset(flags):
    return ["data=custom", f"data.train._target_={__name__}.Noisy", f"+data.train.flags={flags}"]


@pytest.mark.parametrize(
    ("given", "is_scored"),
    [
        ([*dataset("float"), "train.precision=bf16"], True),
        ([*dataset("int"), "data.classes=2"], True),
        (dataset("bool"), True),
        (dataset("zeros"), True),
        (dataset("ignored"), False),
        (["data=arrays", "data.path=a.npz"], True),
    ],
)
def test_it_only_gains_scores_and_probabilities(given, is_scored):
    np.savez("a.npz", x=X, y=FLAGS["bool"])
    options = [*given, "loss=BCEWithLogitsLoss", "model=custom", f"model._target_={__name__}.Tagger", "train.epochs=1"]
    options.append(f"+task.metrics.f1._target_={__name__}.what_it_gets")
    raw, new = train(*options, "data.target_type=raw"), train(*options)
    assert raw["metrics"].items() <= new["metrics"].items()
    assert ("test/accuracy" in new["metrics"]) == is_scored
    before, after = (runner.load(result["dir"]).predict(X[:2]) for result in (raw, new))
    assert [row["prediction"] for row in after] == [row["prediction"] for row in before]
    expected = torch.tensor(before[0]["prediction"]).sigmoid().flatten().tolist()
    assert list(after[0]["probabilities"].values()) == pytest.approx(expected, abs=1e-6)


def test_too_many_flags_to_hold_have_the_loss_of_all_rows_and_no_scores(monkeypatch):
    monkeypatch.setattr("runner.model.raw_flags.MAX_HELD_VALUES", 3)
    options = [*dataset("float"), "loss=BCEWithLogitsLoss", "model=custom", f"model._target_={__name__}.Tagger"]
    options += ["train.max_steps=1", "train.batch_size=2"]
    assert train(*options)["metrics"] == train(*options, "data.target_type=raw")["metrics"]


def test_a_held_out_file_may_give_the_flags_as_numbers():
    np.savez("a.npz", x=X, y=FLAGS["bool"])
    np.savez("b.npz", x=X, y=FLAGS["float"])
    options = ["data=arrays", "data.path=a.npz", "loss=BCEWithLogitsLoss", "train.epochs=1"]
    options += ["model=custom", f"model._target_={__name__}.Tagger"]
    assert train(*options, "data.val_path=b.npz")["metrics"] == train(*options, "data.val_path=a.npz")["metrics"]
