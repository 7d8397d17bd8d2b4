from pathlib import Path

import pytest
import torch

from runner.train.optimizer_state import OptimizerState
from tests.resuming import SMALL, train
from tests.runs import assert_same_run

WRAPPER = """
import torch

class Two(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        params = [param for group in self.param_groups for param in group["params"]]
        self.inner = {"a": torch.optim.SGD(params[:1], lr, momentum=0.9), "b": torch.optim.Adam(params[1:], lr)}
    def step(self):
        for optimizer in self.inner.values():
            optimizer.step()
    def state_dict(self):
        return {name: optimizer.state_dict() for name, optimizer in self.inner.items()}
    def load_state_dict(self, state):
        for name, optimizer in self.inner.items():
            optimizer.load_state_dict(state[name])
"""


def test_a_wrapper_whose_state_has_a_layout_of_its_own_resumes_exactly(project):
    Path("two.py").write_text(WRAPPER)
    job = [*SMALL, "optimizer=custom", "optimizer._target_=two.Two", "optimizer.lr=0.01"]
    train(*job, "run.pause_at=7")
    assert_same_run(train(*job), train(*job, "run.root=unbroken"))


COUNTING = """
import torch

class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
    @torch.no_grad()
    def step(self):
        COUNT
        for group in self.param_groups:
            for param in group["params"]:
                total = self.state[param].setdefault("total", torch.zeros_like(param))
                param -= group["lr"] * total.add_(param.grad) / count
"""


@pytest.mark.parametrize(
    "count",
    [
        'count = self.state.setdefault("k", torch.tensor([0])).add_(1)',
        'count = self.state["k"] = self.state.get("k", 0) + 1',
        'count = self.state["global"]["step"] = self.state["global"].get("step", 0) + 1',
    ],
)
def test_state_that_belongs_to_no_parameter_resumes_exactly(project, count):
    Path("counting.py").write_text(COUNTING.replace("COUNT", count))
    job = [*SMALL, "optimizer=custom", "optimizer._target_=counting.Counting", "optimizer.lr=0.01"]
    train(*job, "run.pause_at=7")
    assert_same_run(train(*job), train(*job, "run.root=unbroken"))


def test_an_older_checkpoint_gives_back_shared_state_but_not_that_of_a_parameter_that_is_now_frozen():
    module = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([module.bias])
    source, shared = OptimizerState(optimizer, module), {"k": 7, "global": {"step": 7}}
    source.load_state_dict(source.state_dict() | {"state": shared | {"weight": {"total": 1}, "bias": {"total": 2}}})
    assert optimizer.state == shared | {module.bias: {"total": 2}}


MIXED = """
import torch
from torch import nn

class Half(nn.Linear):
    def __init__(self):
        super().__init__(64, 10, dtype=torch.bfloat16)
    def forward(self, rows):
        return super().forward(rows.flatten(1).bfloat16()).float()

class Master(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                (master,) = self.state[param].setdefault("copies", [param.float()])
                param.copy_(master.sub_(param.grad, alpha=group["lr"]))
"""


@pytest.mark.filterwarnings("error::FutureWarning")
def test_float32_state_of_bfloat16_weights_resumes_exactly(project):
    Path("mixed.py").write_text(MIXED)
    job = [*SMALL[2:], "model._target_=mixed.Half", "optimizer=custom", "optimizer._target_=mixed.Master"]
    job += ["optimizer.lr=0.01"]
    train(*job, "run.pause_at=7")
    assert_same_run(train(*job), train(*job, "run.root=unbroken"))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_state_follows_a_parameter_whose_own_dtype_has_changed():
    def stepped(dtype):
        module = torch.nn.Linear(1, 1, dtype=dtype)
        optimizer = torch.optim.NAdam(module.parameters())
        module(torch.ones(1, dtype=dtype)).backward()
        optimizer.step()
        return module, optimizer

    (old, source), (new, optimizer) = stepped(torch.float64), stepped(torch.bfloat16)
    OptimizerState(optimizer, new).load_state_dict(OptimizerState(source, old).state_dict())
    assert optimizer.state[new.bias]["exp_avg"].dtype == torch.bfloat16


def test_a_state_that_is_contiguous_beside_a_channels_last_weight_stays_so():
    class Flat(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

    module = torch.nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last)
    one, other = (Flat(module.parameters()) for _ in range(2))
    one.state[module.weight]["moment"] = torch.ones(module.weight.shape)
    OptimizerState(other, module).load_state_dict(OptimizerState(one, module).state_dict())
    assert other.state[module.weight]["moment"].is_contiguous()
