from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import runner
from runner.train.learning_rates import DeviceLearningRates
from tests.runs import assert_same_run, history


def test_the_step_gets_one_tensor_that_follows_whatever_is_put_in_the_group():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.001)
    rates, tensors = DeviceLearningRates([optimizer]), []
    assert optimizer.param_groups[0]["lr"] == 0.001
    for value in (0.5, torch.tensor([0.25]), 0.5):
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups[0]["lr"] = value
        rates.send()
        with rates.applied():
            tensors.append(optimizer.param_groups[0]["lr"])
        assert tensors[-1] is tensors[0]
        assert tensors[-1].item() == value
        assert optimizer.param_groups[0]["lr"] is value


@pytest.mark.cuda
@pytest.mark.parametrize("graph", ["false", "true"])
def test_a_callback_remembers_the_rates_that_it_would_on_the_cpu(project, graph):
    def train(device):
        seen = []
        job = ["scheduler=cosine", "train.max_steps=8", f"run.device={device}", f"run.root={device}"]
        runner.run([*job, f"run.graph={graph}"], callbacks=[lambda run: seen.append(group(run)["lr"])])
        return seen

    def group(run):
        return run.optimizers["main"].param_groups[0]

    expected, used = train("cpu"), []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"])):
        assert train("cuda") == expected
    assert len(set(expected)) > 4
    assert all(lr is used[0] and lr.is_cuda for lr in used)


WARM_UP = """
class WarmUp:
    base = None
    def on_before_step(self, run):
        group = run.optimizers["main"].param_groups[0]
        self.base = self.base or group["lr"]
        group["lr"] = self.base * (run.step + 1) / 10
        run.log({"lr": group["lr"]})
    def state_dict(self): return self.base
    def load_state_dict(self, base): self.base = base
"""


@pytest.mark.cuda
def test_a_rate_that_a_callback_sets_reaches_a_graph_across_a_resume(project, caplog):
    Path("mine.py").write_text(WARM_UP)
    job = ["run.device=cuda", "train.max_steps=14", "scheduler=null", "optimizer.lr=0.01"]
    job += ["callbacks=[{_target_:mine.WarmUp}]"]
    runner.run([*job, "run.graph=true", "run.pause_at=7"])
    graphed = runner.run([*job, "run.graph=true"])
    assert_same_run(graphed, runner.run([*job, "run.root=eager", "run.graph=false"]))
    assert history(graphed)[-1]["lr"] == pytest.approx(0.014)
    assert "eagerly" not in caplog.text


HOOKS = """
class Halve:
    def __init__(self, how):
        self.how = how
    def on_start(self, run):
        run.optimizers["main"].register_step_post_hook(self.halve)
    def halve(self, optimizer, *_):
        group = optimizer.param_groups[0]
        if self.how == "in_place":
            group["lr"] *= 0.5
        else:
            group["lr"] = (float(group["lr"]) if self.how == "float" else group["lr"]) * 0.5
    def on_after_step(self, run):
        assert type(run.optimizers["main"].param_groups[0]["lr"]) is float
        run.log({"lr": run.optimizers["main"].param_groups[0]["lr"]})

class Setter:
    def __init__(self, optimizer):
        lr = optimizer.param_groups[0]["lr"]
        assert (type(lr), lr) == (float, 0.00123456789)
    def __call__(self, value): ...
"""


@pytest.mark.cuda
@pytest.mark.parametrize(("how", "graph"), [("in_place", "false"), ("tensor", "false"), ("float", "true")])
def test_a_rate_that_a_step_hook_sets_is_kept_across_a_resume(project, caplog, how, graph):
    Path("mine.py").write_text(HOOKS)
    job = ["run.device=cuda", "train.max_steps=8", "scheduler=null", "optimizer.lr=0.25"]
    job += [f"callbacks=[{{_target_:mine.Halve,how:{how}}}]"]
    runner.run([*job, f"run.graph={graph}", "run.pause_at=2"])
    resumed = runner.run([*job, f"run.graph={graph}"])
    assert_same_run(resumed, runner.run([*job, "run.root=unbroken"]))
    assert history(resumed)[-1]["lr"] == 0.25 / 2**8
    assert ("step hook sets a learning rate" in caplog.text) == (graph == "true")


@pytest.mark.cuda
def test_a_setter_is_constructed_with_the_configured_float(project):
    Path("mine.py").write_text(HOOKS)
    schedule = "+scheduler.own={type:cosine,initial_value:1,target:{_target_:mine.Setter}}"
    job = ["run.device=cuda", "train.max_steps=2", "optimizer.lr=0.00123456789", "scheduler=cosine", schedule]
    assert runner.run(job)["status"] == "finished"


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("overrides", "of_group", "dtype"),
    [([], "", torch.float32), (["++optimizer.fused=null"], "", torch.float32), ([], ",fused:true", torch.float64)],
)
def test_a_group_keeps_the_ratio_that_release_1_gave_it(project, overrides, of_group, dtype):
    rates, group = [], f"optimizer.groups=[{{name:b,match:'*.bias',lr:0.0007{of_group}}}]"
    job = ["run.device=cuda", "train.max_steps=1", "optimizer.lr=0.001", group, *overrides]
    runner.run(job, callbacks=[lambda run: rates.extend(group["lr"] for group in run.optimizers["main"].param_groups)])
    assert sorted(rates) == [torch.tensor(0.0007, dtype=dtype).item(), 0.001]
