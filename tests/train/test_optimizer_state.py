from pathlib import Path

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
