"""torchmetrics' objects, and others with `update`, `compute` and `reset`."""

import importlib
from pathlib import Path

import pytest

import runner
from runner.errors import UsageError
from tests.resuming import SMALL
from tests.runs import assert_same_run, history

pytest.importorskip("torchmetrics")

CODE = """
import torch, torchmetrics
import runner

sizes = []

class Rows:
    def reset(self):
        self.rows = 0
    def update(self, predictions, targets):
        sizes.append(len(targets))
        self.rows += len(targets)
    def compute(self):
        return self.rows

class Task(torch.nn.Module):
    def __init__(self, outputs=True):
        super().__init__()
        accuracy, recall = (kind("multiclass", num_classes=10) for kind in (torchmetrics.Accuracy, torchmetrics.Recall))
        self.scores, self.outputs = torchmetrics.MetricCollection({"accuracy": accuracy, "recall": recall}), outputs
    def forward(self, model, batch):
        logits, labels = model(batch), batch["target"]
        self.scores.update(logits, labels)  # A port from Lightning may still do this.
        metrics = {"all": self.scores, "right": (logits.argmax(1) == labels).double().mean()}
        outputs = (logits, labels) if self.outputs else ()
        return runner.Loss(torch.nn.functional.cross_entropy(logits, labels), metrics=metrics, outputs=outputs)
"""
JOB = [*SMALL, "run.eval_batch_size=100"]


@pytest.fixture(autouse=True)
def mine(project):
    Path("mine.py").write_text(CODE)


def metric(name, kind, **arguments):
    more = "".join(f",{key}:{value}" for key, value in ({"task": "multiclass", "num_classes": 10} | arguments).items())
    return f"+task.metrics.{name}={{_target_:torchmetrics.{kind}{more}}}"


def validations(run):
    return [line for line in history(run) if "val/loss" in line]


def test_torchmetrics_agree_with_the_built_in_metrics_at_every_validation_and_after_a_resume():
    job = [*JOB, metric("macro", "F1Score", average="macro"), metric("area", "AUROC"), "train.monitor=val/macro"]
    runner.run([*job, "run.pause_at=13"])
    assert_same_run(result := runner.run(job), runner.run([*job, "run.root=unbroken"]))
    for scores, split in [(line, "val") for line in validations(result)] + [(result["metrics"], "test")]:
        assert scores[f"{split}/macro"] == pytest.approx(scores[f"{split}/f1"], rel=1e-5)
        assert scores[f"{split}/area"] == pytest.approx(scores[f"{split}/auc"], rel=1e-5)


def test_an_object_is_updated_batch_by_batch_and_starts_afresh_each_time():
    result = runner.run([*JOB, "+task.metrics.rows={_target_:mine.Rows}"])
    assert [line["val/rows"] for line in validations(result)] == [result["rows"]["val"]] * 3
    assert max(importlib.import_module("mine").sizes) == 100


def test_a_value_for_each_class_gives_a_metric_for_each():
    job = [*JOB, metric("recall", "Recall", average="none")]
    scores = runner.run([*job, "train.monitor=val/recall/3"])["metrics"]
    assert [name for name in scores if name.startswith("val/recall")] == [f"val/recall/{n}" for n in range(10)]
    with pytest.raises(UsageError, match=r"does not report 'val/recall'.*val/recall/"):
        runner.run([*job, "train.monitor=val/recall"])


def test_a_regression_metric_is_in_the_targets_own_units():
    Path("t.csv").write_text("x,y\n" + "".join(f"{row},{row * 100.5}\n" for row in range(50)))
    job = ["data=table", "data.path=t.csv", "data.target=y", "train.epochs=1", "run.eval_batch_size=3"]
    scores = runner.run([*job, "+task.metrics.error={_target_:torchmetrics.MeanAbsoluteError}"])["metrics"]
    assert scores["val/error"] == pytest.approx(scores["val/mae"], rel=1e-5)


def test_a_binary_metric_gets_the_second_classs_probability():
    Path("t.csv").write_text("x,y\n" + "".join(f"{row},{'ab'[row % 3 == 0 or row > 70]}\n" for row in range(99)))
    job = ["data=table", "data.path=t.csv", "data.target=y", "train.epochs=1"]
    scores = runner.run([*job, "+task.metrics.area={_target_:torchmetrics.AUROC,task:binary}"])["metrics"]
    assert scores["val/area"] == pytest.approx(scores["val/auc"], rel=1e-5)


def test_a_task_of_the_users_returns_objects_among_its_metrics():
    result = runner.run([*JOB, "task._target_=mine.Task", "train.monitor=val/all/accuracy"])
    for line in validations(result):
        assert line["val/all/accuracy"] == pytest.approx(line["val/right"], rel=1e-6)
        assert [name for name in line if name.startswith("train/")] == ["train/loss", "train/right"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task._target_=mine.Task", "+task.outputs=false"], "'all' is updated with Loss.outputs, which is empty"),
        ([metric("top", "Accuracy", num_classes=7)], r"'top' cannot be updated with \(float32 \[100, 10\], int64"),
        (["+task.metrics.mean={_target_:torchmetrics.MeanMetric}"], "'mean' aggregates values"),
        ([metric("table", "ConfusionMatrix")], r"'table' must compute a number.*int64 \[10, 10\]"),
    ],
)
def test_a_metric_that_cannot_work_is_named(overrides, message):
    with pytest.raises(UsageError, match=message):
        runner.run([*JOB, *overrides])
