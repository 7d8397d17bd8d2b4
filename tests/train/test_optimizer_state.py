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


def test_an_older_checkpoint_gives_back_a_counter_but_not_the_state_of_a_parameter_that_is_gone():
    module = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(module.parameters())
    source = OptimizerState(optimizer, module)
    source.load_state_dict(source.state_dict() | {"state": {"k": 7, "gone": {"total": 1}, "bias": {"total": 2}}})
    assert optimizer.state == {"k": 7, module.bias: {"total": 2}}
