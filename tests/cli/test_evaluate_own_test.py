"""`evaluate` gives the score of the run's own test, or says that it does not."""

import json
from pathlib import Path

import pytest
import torch

import runner
from tests.resuming import train

CODE = """
import torch
from torch import nn

class Projected(nn.Linear):
    def __init__(self):
        super().__init__(32, 10)
        self.projection, self.gain = torch.randn(64, 32), 1
    def forward(self, image):
        return super().forward(image.flatten(1) @ self.projection) * self.gain

def turn_down(run):
    run.model.gain = 0.1

def erase(run):
    run.model.weight.data.zero_()

def contrastive(model, batch):
    codes = model(batch["image"])
    return nn.functional.cross_entropy(codes @ codes.roll(1, 1).T / 100, torch.arange(len(codes)))
"""
JOB = ["model=custom", "model._target_=projected.Projected", "train.epochs=1", "seed=3.0"]
DIFFERS = "The run's own test gave a loss of"


@pytest.fixture(autouse=True)
def _code(project):
    Path("projected.py").write_text(CODE)


def test_a_tensor_that_the_constructor_draws_is_drawn_again_without_moving_the_callers_generator(cli):
    run = train(*JOB)
    assert cli("export", run["dir"], "--out", "model").status == 0
    for source in [run["dir"]], [run["dir"], "--step", run["step"]], ["model", "--trust-code"]:
        done = cli("evaluate", *source, "--json")
        assert (json.loads(done.out)["loss"], done.err) == (pytest.approx(run["metrics"]["test/loss"], rel=1e-5), "")
    before = torch.get_rng_state()
    runner.load(run["dir"])
    assert torch.equal(torch.get_rng_state(), before)


def test_an_attribute_that_a_callback_has_set_shows_as_another_score(cli):
    run = train(*JOB, "callbacks=[{_target_:projected.turn_down}]")["dir"]
    assert cli("export", run, "--out", "model").status == 0
    assert DIFFERS in cli("evaluate", run).err
    assert DIFFERS in cli("evaluate", "model", "--trust-code").err
    assert DIFFERS not in cli("evaluate", run, "--step", 5).err


def test_a_loss_that_depends_on_the_batch_is_told_the_runs_batch_size(cli):
    run = train(*JOB, "task=custom", "task._target_=projected.contrastive", "train.batch_size=16")["dir"]
    assert "add --batch-size 32, as the run had" in cli("evaluate", run).err
    assert cli("evaluate", run, "--batch-size", 32).err == ""


def test_the_step_of_the_best_weights_is_compared_with_the_runs_test_too(cli):
    run = train(*JOB, "callbacks=[{_target_:projected.turn_down}]")
    assert cli("export", run["dir"], "--step", run["best_step"], "--out", "model").status == 0
    assert DIFFERS in cli("evaluate", run["dir"], "--step", run["best_step"]).err
    assert DIFFERS in cli("evaluate", "model", "--trust-code").err


def test_weights_that_a_callback_changed_after_the_best_validation_are_not_compared_with_the_test(cli):
    run = train(*JOB, "callbacks=[{_target_:projected.erase,event:after_epoch}]")
    done = cli("evaluate", run["dir"], "--step", run["best_step"], "--json")
    assert json.loads(done.out)["loss"] != pytest.approx(run["metrics"]["test/loss"], rel=0.01)
    assert done.err == ""
