import copy
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from runner.errors import UsageError
from runner.experiment.schedule_setup import resolve_targets


def adam(*groups, lr=0.1, weight_decay=0.01):
    groups = [{"params": [nn.Parameter(torch.zeros(1))], **group} for group in groups or [{}]]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay)


def resolve(*targets, optimizers=None, base=None, **roots):
    named = {f"scheduler.s{index}.target": target for index, target in enumerate(targets)}
    base = base or {"lr": 0.1, "weight_decay": 0.01}
    setters = resolve_targets(named, optimizers=optimizers or {"main": adam()}, base=base, roots=roots)
    return [setters[where] for where in named]


def group_values(optimizer, key):
    return [group[key] for group in optimizer.param_groups]


def network():
    def block():
        return nn.Sequential(OrderedDict(dense=nn.Linear(1, 1), drop=nn.Dropout(0.0)))

    return nn.Sequential(OrderedDict(body=nn.Sequential(block(), block()), last=nn.Dropout(0)))


def test_groups_and_phases_keep_their_ratio_to_the_base_value():
    first, second = adam({}, {"lr": 0.003, "weight_decay": 0}), adam(lr=0.4)
    lr, decay = resolve("optimizer.lr", "optimizer.weight_decay", optimizers={"g": first, "d": second})
    lr(0.1)
    assert group_values(first, "lr") + group_values(second, "lr") == [0.1, 0.003, 0.4]
    lr(0.05)
    decay(0.5)
    assert group_values(first, "lr") + group_values(second, "lr") == [0.05, 0.0015, 0.2]
    assert group_values(first, "weight_decay") == [0.5, 0]
    assert (lr.sets_lr, decay.sets_lr) == (True, False)


def test_a_group_with_no_ratio_to_a_base_of_zero_is_left_alone_with_a_warning(caplog):
    optimizer = adam({}, {"name": "head", "weight_decay": 0.3}, weight_decay=0)
    resolve("optimizer.weight_decay", optimizers={"main": optimizer}, base={"weight_decay": 0})[0](0.1)
    assert group_values(optimizer, "weight_decay") == [0.1, 0.3]
    assert "'head' stays at 0.3" in caplog.text


def test_the_most_specific_target_wins_whatever_the_order():
    g, d = adam({"name": "rest"}, {"name": "head", "lr": 7}), adam({"name": "rest"}, {"name": "slow", "lr": 0.05})
    targets = ["optimizer.head.lr", "optimizer.d.lr", "optimizer.lr"]
    for value, setter in enumerate(resolve(*targets, optimizers={"g": g, "d": d}), start=1):
        setter(value)
    assert (group_values(g, "lr"), group_values(d, "lr")) == ([3, 1], [2, 1])
    resolve("optimizer.d.rest.lr", optimizers={"g": g, "d": d})[0](9)
    assert (group_values(g, "lr"), group_values(d, "lr")) == ([3, 1], [9, 1])


def test_betas_are_set_by_position_in_groups_that_a_load_has_replaced():
    optimizer = adam()
    first, second = resolve("optimizer.betas.0", "optimizer.main.betas.1", optimizers={"main": optimizer})
    optimizer.load_state_dict(optimizer.state_dict())
    first(0.5)
    second(0.75)
    assert group_values(optimizer, "betas") == [(0.5, 0.75)]


def test_a_tensor_is_filled_in_place_and_only_when_it_must_change():
    lr_tensor = torch.tensor(0.1)
    optimizer = adam({}, {}, lr=lr_tensor)
    (lr,) = resolve("optimizer.lr", optimizers={"main": optimizer})
    saved = copy.deepcopy(optimizer.state_dict())
    for _ in range(3):
        lr(0.5)
    assert (lr_tensor.item(), lr_tensor._version) == (0.5, 1)
    lr_tensor.fill_(9)
    lr(0.5)
    assert lr_tensor.item() == 0.5
    optimizer.load_state_dict(saved)
    lr(0.5)
    assert [tensor.item() for tensor in group_values(optimizer, "lr")] == [0.5, 0.5]


def test_one_group_can_be_scheduled_although_all_share_a_tensor():
    optimizer = adam({}, {"name": "head"}, lr=torch.tensor(0.5))
    resolve("optimizer.head.lr", optimizers={"main": optimizer})[0](2)
    assert group_values(optimizer, "lr") == [0.5, 2]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("model.*.p", [1, 1, 1]),
        ("model.body.1.drop.p", [0, 1, 0]),
        ("model.body.*.p", [1, 1, 0]),
        ("model.drop.p", [1, 1, 0]),
        ("model.last.p", [0, 0, 1]),
        ("model.0.drop.p", [1, 0, 0]),
        ("model.drop", [1, 1, 0]),
        ("model.last", [0, 0, 1]),
    ],
)
def test_layers_are_found_by_path_pattern_or_bare_name(target, expected):
    model = network()
    (setter,) = resolve(target, model=model)
    setter(0.5)
    assert [2 * module.p for module in model.modules() if isinstance(module, nn.Dropout)] == expected
    assert not setter.sets_lr


def test_attributes_of_the_loss_and_the_task_are_set():
    loss = nn.CrossEntropyLoss()
    task = SimpleNamespace(top=1, weights={"kl": 0.0}, inner=SimpleNamespace(heat=nn.Parameter(torch.zeros(()))))
    heat = task.inner.heat
    for setter in resolve(
        "loss.label_smoothing", "task.top", "task.weights.kl", "task.inner.heat", loss=loss, task=task
    ):
        setter(1.0)
    assert (loss.label_smoothing, repr(task.top), task.weights, heat.item()) == (1, "1", {"kl": 1}, 1)


def test_a_users_setter_gets_the_roots_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "own_setters.py").write_text(
        "def function(value, task, optimizer, scale=1):\n"
        "    task.seen.append((value * scale, type(optimizer).__name__))\n"
        "class Class:\n"
        "    def __init__(self, task): self.task = task\n"
        "    def __call__(self, value): self.task.seen.append(value)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    task = SimpleNamespace(seen=[])
    nodes = [{"_target_": "own_setters.function", "scale": 2}, {"_target_": "own_setters.Class"}]
    for setter in resolve(*nodes, task=task, model=network()):
        setter(3)
    assert task.seen == [(6, "AdamW"), 3]
    with pytest.raises(UsageError, match="Did you mean 'scale'"):
        resolve({"_target_": "own_setters.function", "scal": 2}, task=task)


class Fixed:
    heat = property(lambda self: 1.0)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["optimizer.weight_dekay"], "Did you mean 'weight_decay'"),
        (["optimizer.betas"], r"Did you mean 'betas\.[01]'"),
        (["optimizer.betas.2"], "no number 'betas.2'"),
        (["optimizer.mian.lr"], "Did you mean 'main'"),
        (["model.dorp.p"], "Did you mean 'drop'"),
        (["model.last.rate"], "no number 'rate'.*Choose from p"),
        (["model.*.rate"], "no number 'rate'"),
        (["model.dense.p"], r"These exist: model\.body\.0\.drop\.p"),
        (["loss.gamma"], "no 'loss'"),
        (["task.heat"], "read-only"),
        (["model.*.p", "model.last.p"], r"model\.last\.p is already set by scheduler\.s0"),
        (["optimizer.0.lr", "optimizer.0.lr"], "already set"),
    ],
)
def test_a_wrong_target_is_an_error_with_a_suggestion(targets, message):
    with pytest.raises(UsageError, match=rf"scheduler\.s\d\.target: .*{message}"):
        resolve(*targets, model=network(), loss=None, task=Fixed())
