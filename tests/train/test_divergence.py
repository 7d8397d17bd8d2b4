"""Values that are not finite, and yet no sign of divergence. test_damage.py has the runs that do diverge."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from tests.runs import assert_same_run, history, weights

pytestmark = pytest.mark.usefixtures("project")

SHORT = ["train.max_steps=6", "train.batch_size=16", "run.log_every=1", "optimizer=sgd"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def partly_labelled(model, batch):
    """Most rows have no label, and cross-entropy over none is NaN."""
    target = batch["target"].masked_fill(batch["target"] < 7, -100)
    return runner.Loss(F.cross_entropy(model(batch), target), weight=(target >= 0).sum())


def counted_on_the_host(model, batch):
    loss = partly_labelled(model, batch)
    return runner.Loss(loss.value, weight=loss.weight.item())


class Masked(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 4), nn.Linear(4, 10)
        mask = torch.tensor([0, 0, 0, -math.inf])
        self.mask = nn.Buffer(mask) if kind == "buffer" else nn.Parameter(mask, requires_grad=kind == "trained")

    def forward(self, image):
        return self.head((self.hidden(image.flatten(1)) + self.mask).softmax(-1))


def with_task(name):
    return [*SHORT, "task=custom", f"task._target_={__name__}.{name}"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", ["partly_labelled", "counted_on_the_host"])
def test_a_micro_batch_of_weight_zero_does_not_count_whatever_its_mean(task, device):
    job, losses = [*with_task(task), "model.dropout=0", f"run.device={device}"], []
    whole = runner.run(job)
    divided = runner.run([*job, "train.accumulate=8"], callbacks=[lambda run: losses.append(run.loss)])
    torch.testing.assert_close(weights(divided), weights(whole))
    expected = pytest.approx([line["train/loss"] for line in history(whole)], rel=1e-5)
    assert [line["train/loss"] for line in history(divided)] == expected
    assert [loss.item() for loss in losses] == expected


def test_a_whole_step_of_weight_zero_logs_no_loss_and_the_run_goes_on(cli):
    done = cli(*with_task("partly_labelled"), "train.batch_size=2", "train.max_steps=12")
    assert done.status == 0, done.err
    (run,) = runner.list_runs("outputs")
    assert {"train/loss" in line for line in history(run)} == {False, True}


@pytest.mark.parametrize("kind", ["buffer", "frozen", "trained"])
def test_a_mask_that_is_infinite_from_the_start_is_saved_and_resumes(kind):
    job = [
        *SHORT,
        "optimizer.weight_decay=0",
        "model=custom",
        f"model._target_={__name__}.Masked",
        f"+model.kind={kind}",
    ]
    runner.run([*job, "run.pause_at=3"])
    resumed = runner.run(job)
    assert weights(resumed)["mask"][-1] == -math.inf
    assert_same_run(resumed, runner.run([*job, "run.root=unbroken"]))
