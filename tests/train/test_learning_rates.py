from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import runner
from runner.train.learning_rates import DeviceLearningRates
from tests.runs import assert_same_run, history


def test_the_step_gets_one_tensor_that_follows_whatever_is_put_in_the_group():
    original = torch.tensor(0.001)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=original)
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
    assert original == torch.tensor(0.001)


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
    assert_same_run(graphed, runner.run([*job, "run.root=eager"]))
    assert history(graphed)[-1]["lr"] == pytest.approx(0.014)
    assert "eagerly" not in caplog.text
