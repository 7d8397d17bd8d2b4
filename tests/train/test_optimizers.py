import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import runner
from runner import OptimizerSpec, UsageError
from runner.experiment.optimizer_setup import build_optimizer
from runner.train.optimizer_state import OptimizerState

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def build(model, name="AdamW", **arguments):
    spec = OptimizerSpec.from_dict({"_target_": f"torch.optim.{name}", "lr": 0.01, **arguments})
    return build_optimizer(spec, list(model.named_parameters()), sparse=False)


def train(model, step, rounds=range(5)):
    for number in rounds:
        model.zero_grad()
        used = model[:1] if number == 3 else model  # Once, some parameters have no gradient.
        used(torch.full((2, 3), number + 1.0, device=model[0].weight.device)).square().sum().backward()
        step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arguments", [{}, {"nesterov": True, "weight_decay": 0.1}, {"dampening": 0.5}])
def test_sgd_follows_the_unfused_one_when_some_gradients_come_late(arguments, device):
    fast = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).to(device)
    plain = copy.deepcopy(fast)
    train(fast, build(fast, "SGD", lr=1e-4, momentum=0.9, **arguments).step, range(3, 7))
    train(plain, torch.optim.SGD(plain.parameters(), lr=1e-4, momentum=0.9, **arguments).step, range(3, 7))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused_first", [True, False])
def test_state_loads_with_or_without_fusing(fused_first, device):
    first = nn.Sequential(nn.Linear(3, 4)).to(device)
    old = build(first, fused=None if fused_first else False)
    train(first, old.step, range(2))
    second = copy.deepcopy(first)
    new = build(second, fused=False if fused_first else None)
    OptimizerState(new, second).load_state_dict(copy.deepcopy(OptimizerState(old, first).state_dict()))
    assert bool(new.param_groups[0]["fused"]) is not fused_first
    train(first, old.step)
    train(second, new.step)
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_a_learning_rate_that_is_a_tensor_stays_the_same_tensor_when_state_is_loaded():
    model = nn.Sequential(nn.Linear(3, 4))
    stored = OptimizerState(build(model, lr=0.5), model).state_dict()
    optimizer = build(model)
    lr = optimizer.param_groups[0]["lr"] = torch.tensor(0.01)
    OptimizerState(optimizer, model).load_state_dict(stored)
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr.item() == 0.5


def test_another_optimizers_state_is_refused():
    model = nn.Linear(3, 4)
    with pytest.raises(UsageError, match="stored optimizer is SGD"):
        OptimizerState(build(model), model).load_state_dict(OptimizerState(build(model, "SGD"), model).state_dict())


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd"])
def test_every_step_of_a_run_calls_torchs_global_optimizer_hooks(project, optimizer):
    calls = []
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        runner.run([f"optimizer={optimizer}", "train.max_steps=5"])
    assert len(calls) == 5
