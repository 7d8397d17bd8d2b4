"""Several optimizer classes, optimizers with modes, sparse gradients, and the gradient's norm."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import runner
from tests.runs import assert_same_run, history, weights

SHORT = ["train.max_steps=6", "train.eval_every=3", "run.log_every=1"]
MUON = "optimizer.groups=[{name:hidden,match:'*',ndim:2,_target_:torch.optim.Muon,lr:0.02}]"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

CODE = """
import torch
from torch import nn

class Bag(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(20, 4, sparse=sparse), nn.Linear(4, 10)

    def forward(self, images):
        return self.head(self.bag((images.flatten(1).abs() * 5).long() % 20))

class Counting(torch.optim.SGD):
    def __init__(self, params, **options):
        super().__init__(params, **options)
        self.param_groups[0]["k"] = 0

    def step(self):
        group = self.param_groups[0]
        group["k"] += 1
        for param in group["params"]:
            param.detach().sub_(param.grad * group["lr"] / group["k"])

class Shifted(torch.optim.SGD):
    '''As a schedule-free optimizer does, it holds other weights for evaluation than for training.'''

    training = False

    def step(self):
        assert self.training
        super().step()

    def train(self):
        self._switch(True, -0.125)

    def eval(self):
        self._switch(False, 0.125)

    def _switch(self, training, shift):
        for param in self.param_groups[0]["params"] if training != self.training else ():
            param.detach().add_(shift)
        self.training = training
"""


@pytest.fixture(autouse=True)
def _code(project):
    Path("mine.py").write_text(CODE)


def resumed_and_unbroken(*overrides):
    runner.run([*SHORT, *overrides, "run.pause_at=2"])
    resumed = runner.run([*SHORT, *overrides])
    assert_same_run(resumed, runner.run([*SHORT, *overrides, "run.root=unbroken"]))
    return resumed


def test_two_classes_on_one_backward_pass_update_as_they_do_by_hand():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))

    ours, theirs = model(), model()
    group = {"name": "hidden", "match": ["0", "1"], "ndim": 2, "_target_": "torch.optim.Muon", "momentum": 0.8}
    spec = runner.OptimizerSpec.from_dict({"optimizer": "AdamW", "lr": 0.1, "betas": [0.5, 0.6], "groups": [group]})
    matrix, *rest = theirs.parameters()
    by_hand = [torch.optim.Muon([matrix], lr=0.1, momentum=0.8), torch.optim.AdamW(rest, lr=0.1, betas=(0.5, 0.6))]
    for module, optimizers in (ours, [spec.build(ours)]), (theirs, by_hand):
        for _ in range(3):
            module(torch.eye(4)).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        ["scheduler=cosine", "train.accumulate=2", "train.clip_norm=1"],
        ["scheduler=torch", "scheduler.lr._target_=torch.optim.lr_scheduler.CosineAnnealingLR", "train.precision=fp16"],
    ],
)
def test_muon_beside_adamw_resumes_and_both_follow_the_schedule(device, options):
    options = [MUON, "model.width=8", f"run.device={device}", *options]
    resumed_and_unbroken(*options)
    seen = []
    watch = SimpleNamespace(
        on_after_step=lambda run: seen.append({g["name"]: g["lr"] for g in run.optimizers["main"].param_groups})
    )
    runner.run([*SHORT, *options, "run.root=watched"], callbacks=[watch])
    assert seen[-1]["default"] < 0.001
    assert [rates["hidden"] / rates["default"] for rates in seen] == pytest.approx([10] * 6)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("match:'*',_target_:torch.optim.Muon", "optimizer.groups[0] (torch.optim.Muon) cannot be built"),
        ("match:'*',ndim:2,_target_:torch.optim.Muon,betas:[0,0]", "optimizer.groups[0].betas: Muon has no argument"),
        ("match:'*',ndim:5", "none of the parameters that it matches has ndim=5"),
        ("match:'*',_target_:torch.optim.LBFGS", "optimizer.groups[0]._target_: LBFGS needs a closure"),
    ],
)
def test_a_mistake_in_a_group_is_named(cli, group, message):
    refused = cli(f"optimizer.groups=[{{name:g,{group}}}]")
    assert refused.status == 2
    assert message in refused.err


@pytest.mark.parametrize("clip", ["null", "0.01"])
def test_sparse_gradients_resume_and_are_clipped_as_dense_ones(clip):
    options = ["model._target_=mine.Bag", "optimizer=sgd", f"train.clip_norm={clip}"]
    sparse, dense = resumed_and_unbroken(*options), runner.run([*SHORT, *options, "model.sparse=false"])
    torch.testing.assert_close(weights(sparse), weights(dense), rtol=0, atol=1e-4)  # Rows add up in another order.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [[], ["train.accumulate=3"], ["run.graph=true"]])
def test_the_logged_norm_is_that_of_the_steps_gradient_before_clipping(device, options):
    norms = []
    watch = SimpleNamespace(
        on_after_step=lambda run: norms.append(float(nn.utils.get_total_norm([p.grad for p in run.model.parameters()])))
    )
    command = [*SHORT, "model.width=8", "optimizer.lr=0", f"run.device={device}", *options]
    unclipped = runner.run(command, callbacks=[watch])
    clipped = runner.run([*command, "train.clip_norm=1e-3", "run.log_every=2"])
    logged = {line["step"]: line["train/grad_norm"] for line in history(clipped)}
    assert logged == pytest.approx({step: norms[step - 1] for step in (2, 3, 4, 6)}, rel=1e-5)
    assert "train/grad_norm" not in history(unclipped)[0]


def test_an_optimizer_with_modes_is_in_eval_mode_for_validation_alone():
    result = resumed_and_unbroken("optimizer._target_=mine.Shifted", "model.width=8", "train.monitor=null")
    shifted = {name: tensor + 0.125 for name, tensor in weights(result).items() if name.endswith(("weight", "bias"))}
    torch.testing.assert_close({name: weights(result, "best")[name] for name in shifted}, shifted)


def test_a_branch_takes_the_counters_in_an_optimizers_groups_but_not_its_learning_rate():
    command = [*SHORT, "optimizer._target_=mine.Counting", "model.width=8", "scheduler=null"]
    source = runner.run(command)
    branch = [*command, f"init.source={source['dir']}", "init.step=3", "init.parts=all"]
    torch.testing.assert_close(weights(runner.run(branch)), weights(source), rtol=0, atol=0)
    groups = []
    watch = SimpleNamespace(on_start=lambda run: groups.append(dict(run.optimizers["main"].param_groups[0])))
    runner.run([*branch, "optimizer.lr=0.5"], callbacks=[watch])
    assert (groups[-1]["k"], groups[-1]["lr"]) == (3, 0.5)


def test_a_cycled_momentum_that_not_all_classes_have_is_refused_with_advice_that_works(cli):
    cycle = ["scheduler=torch", "scheduler.lr._target_=torch.optim.lr_scheduler.OneCycleLR", "scheduler.lr.max_lr=0.01"]
    assert "Add scheduler.lr.cycle_momentum=false." in cli(*SHORT, MUON, *cycle).err
    assert cli(*SHORT, MUON, *cycle, "scheduler.lr.cycle_momentum=false").status == 0
