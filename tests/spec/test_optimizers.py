from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from runner.errors import UsageError
from runner.spec.optimizers import OPTIMIZERS, OptimizerSpec, refuse_tied_names


def adamw(**keys):
    return OptimizerSpec.from_dict({"_target_": "torch.optim.AdamW", **keys})


@pytest.fixture
def model():
    return nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 1)})


def members(optimizer, model):
    names = {tensor: name for name, tensor in model.named_parameters()}
    return {group["name"]: [names[param] for param in group["params"]] for group in optimizer.param_groups}


def test_the_first_group_that_matches_takes_a_parameter(model):
    groups = [{"name": "biases", "match": "*.bias", "weight_decay": 0}, {"name": "head", "match": ["head.*"], "lr": 1}]
    spec = adamw(lr=0.1, weight_decay=0.5, groups=groups)
    optimizer = spec.build(model)
    expected = {"default": ["body.weight"], "biases": ["body.bias", "head.bias"], "head": ["head.weight"]}
    assert members(optimizer, model) == members(spec.build(model.named_parameters()), model) == expected
    settings = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    assert settings == [(0.1, 0.5), (0.1, 0), (1, 0.5)]
    assert OptimizerSpec.from_json(spec.to_json()) == spec


def test_frozen_parameters_are_left_out_and_their_group_stays(model):
    model.body.requires_grad_(False)
    optimizer = adamw(groups=[{"name": "body", "match": "body.*"}]).build(model)
    assert members(optimizer, model) == {"default": ["head.weight", "head.bias"], "body": []}


def test_a_tied_parameter_is_updated_once_and_found_by_either_name(model):
    model["twin"] = model.head
    optimizer = adamw(groups=[{"name": "twin", "match": "twin.*"}]).build(model)
    assert members(optimizer, model) == {"default": ["body.weight", "body.bias"], "twin": ["head.weight", "head.bias"]}


def test_a_run_says_under_which_name_it_knows_a_tied_parameter(model):
    model["twin"] = model.head
    refuse_tied_names(adamw(groups=[{"name": "a", "match": ["head", "*.bias"]}]), model)
    with pytest.raises(UsageError, match=r"groups\[0\].match: twin.weight is tied to head.weight"):
        refuse_tied_names(adamw(groups=[{"name": "a", "match": "twin"}]), model)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"LBFGS"}))
def test_every_optimizer_steps_without_parameters(name):
    optimizer = OptimizerSpec.from_dict(name).build(nn.ReLU())
    optimizer.step()
    assert members(optimizer, nn.ReLU()) == {"default": []}


def test_whole_numbers_become_floats(model):
    group = adamw(lr=0, betas=[0, 0.9], weight_decay=0).build(model.parameters()).param_groups[0]
    assert repr((group["lr"], group["betas"], group["weight_decay"])) == "(0.0, (0.0, 0.9), 0.0)"


def test_extra_arguments_are_accepted_only_where_the_user_left_the_choice(model):
    assert adamw().accepts("fused")
    assert adamw(fused=None).build(model, fused=True).param_groups[0]["fused"]
    assert not adamw(fused=False).accepts("fused")
    assert not adamw(foreach=True).accepts("fused")
    assert not OptimizerSpec("SGD").accepts("capturable")


def test_fates_spelling_is_read_and_written():
    raw = {"lr": 0.01, "betas": [0.9, 0.99], "weight_decay": 0, "optimizer": "AdamW", "config_type": "pytorch"}
    assert OptimizerSpec.from_dict(raw) == adamw(lr=0.01, betas=(0.9, 0.99), weight_decay=0)
    assert OptimizerSpec.from_fate(raw).to_fate() == raw
    with pytest.raises(UsageError, match="no parameter groups"):
        adamw(groups=[{"name": "all", "match": "*"}]).to_fate()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"weight_decy": 0}, r"optimizer\.weight_decy: .* Did you mean 'weight_decay'"),
        ({"lr": "fast"}, r"optimizer\.lr: expected a finite number"),
        ({"lr": float("inf")}, r"optimizer\.lr: expected a finite number"),
        ({"lr": None}, r"optimizer\.lr: expected a finite number"),
        ({"lr": -1, "eps": 1e-8}, r"optimizer\.lr: Invalid"),
        ({"betas": [0.9, 1.5], "lr": 1}, r"optimizer\.betas: Invalid"),
        ({"betas": [0.9]}, r"optimizer\.betas: expected 2 values"),
        ({"_target_": "torch.optim.Adamw"}, "Did you mean 'AdamW'"),
        ({"_target_": "torch.optim.SGD", "momentum": 0, "nesterov": True}, r"optimizer\.nesterov"),
        ({"groups": [{"name": "a", "match": "haed.*"}]}, r"groups\[0\]\.match: 'haed\.\*' matches no parameter"),
        ({"groups": [{"name": "a", "match": "*", "lr": -1}]}, r"groups\[0\]\.lr: Invalid"),
        ({"groups": [{"name": "a", "match": "*", "rl": 1}]}, r"groups\[0\]\.rl"),
        ({"groups": [{"name": "a", "match": "*"}, {"name": "b", "match": "head.*"}]}, "narrower group first"),
        ({"groups": [{"name": "default", "match": "*"}]}, r"groups\[0\]\.name"),
        ({"groups": [{"name": "a"}]}, r"groups\[0\]\.match"),
    ],
)
def test_a_mistake_gives_its_key(model, keys, message):
    with pytest.raises(UsageError, match=message):
        adamw(**keys).build(model)


@pytest.mark.parametrize("option", ["adamw", "adam", "sgd"])
def test_each_option_trains_a_small_network(option):
    config = OmegaConf.load(Path(__file__).parents[2] / "conf" / "optimizer" / f"{option}.yaml")
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)), torch.randn(128, 2)
    y = (x.prod(1) > 0).long()
    optimizer = OptimizerSpec.from_dict(config).build(model)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert (model(x).argmax(1) == y).float().mean() > 0.95
