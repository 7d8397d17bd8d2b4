"""Runs whose own code keeps tensors on the GPU."""

from pathlib import Path

import pytest
import torch

import runner
from runner.model.stored import export
from runner.state.tf32 import using_tf32
from tests.runs import assert_same_run

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("project")]

CODE = """
import torch
from torch import nn

class Keeper:
    def __init__(self):
        self.mean, self.generator = None, torch.Generator()
    def update(self, values):
        values = values.detach().flatten()[:3] * torch.rand((), generator=self.generator).item()
        self.mean = values if self.mean is None else (self.mean + values) / 2
        return self.mean.sum()
    def state_dict(self):
        return {"mean": [self.mean], "generator": self.generator.get_state()}
    def load_state_dict(self, state):
        self.mean = state["mean"][0]
        self.generator.set_state(state["generator"])

class Task(Keeper):
    def __call__(self, model, batch):
        output = model(batch["image"])
        return (output - self.update(output)).square().mean()

class Callback(Keeper):
    def on_after_step(self, run):
        run.log({"mean": self.update(run.model.weight)})

class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.center = None
    def forward(self, x):
        x = x.flatten(1).float()
        if self.training:
            self.center = x.mean(0) if self.center is None else (self.center + x.mean(0)) / 2
        return super().forward(x if self.center is None else x - self.center)
    def get_extra_state(self):
        return self.center
    def set_extra_state(self, center):
        self.center = center
"""


def test_a_task_a_callback_and_a_module_get_their_tensors_back_where_they_were():
    Path("mine.py").write_text(CODE)
    job = ["run.device=cuda", "train.max_steps=8", "train.eval_every=3", "callbacks=[{_target_:mine.Callback}]"]
    job += ["model=custom", "model._target_=mine.Net", "task=custom", "task._target_=mine.Task"]
    for root in ("outputs", "moved"):
        runner.run([*job, "run.pause_at=4", f"run.root={root}"])
    assert_same_run(runner.run(job), runner.run([*job, "run.root=unbroken"]))
    assert runner.run([*job, "run.root=moved", "run.device=cpu"])["status"] == "finished"


def test_a_modules_extra_state_returns_to_the_gpu_for_predictions_and_warm_starts():
    Path("mine.py").write_text(CODE)
    job = ["run.device=cuda", "model=custom", "model._target_=mine.Net"]
    source = runner.run([*job, "train.max_steps=4"])["dir"]
    export(source, "export.safetensors")
    for path in (source, "export.safetensors"):
        for device in ("cpu", "cuda"):
            predictor = runner.load(path, device=device, trust_code=True)
            assert predictor.model.module.center.device.type == device
            assert len(predictor.predict(torch.rand(2, 8, 8).numpy())) == 2
    starts = [[f"init.source={source}", key] for key in ("init.parts=[model]", "init.parts=all", "init.step=2")]
    for start in (*starts, ["init.source=export.safetensors"]):
        assert runner.run([*job, "train.max_steps=6", *start])["status"] == "finished"


def test_predictions_do_not_depend_on_the_callers_tf32_switches():
    predictor = runner.load(runner.run(["run.device=cuda", "train.max_steps=2"])["dir"], device="cuda")
    rows = torch.rand(3, 8, 8).numpy()
    expected = predictor.predict(rows)
    with using_tf32(False):
        torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert predictor.predict(rows) == expected
