"""State that a branch must take whole, give to the right parameter, or leave out."""

import importlib
from pathlib import Path

import pytest
import torch

import runner
from runner.replay.retraining import state_at_step
from tests.resuming import SMALL, train
from tests.runs import directory, history, weights

MINE = """
import torch
from torch import nn

def decay(run):
    for group in run.optimizers["main"].param_groups:
        group["lr"] *= 0.1

class Centres(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.centres, self.bias = nn.Parameter(torch.randn(classes, 10)), nn.Parameter(torch.zeros(classes))
    def forward(self, output, target):
        return nn.functional.cross_entropy(output @ self.centres.T + self.bias, target)

class Scaled(nn.Module):
    def __init__(self, scale_path):
        super().__init__()
        self.register_buffer("scale", torch.tensor(float(open(scale_path).read())))
    def forward(self, output, target):
        return self.scale * nn.functional.cross_entropy(output, target)

class Two(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay):
        params = [param for group in params for param in group["params"]]
        self.inner = [torch.optim.AdamW(part, lr, weight_decay=weight_decay) for part in (params[:1], params[1:])]
        for inner in self.inner:
            inner.param_groups[0]["k"] = 0
        super().__init__([group for inner in self.inner for group in inner.param_groups], {})
    def step(self):
        for inner in self.inner:
            inner.step()
            inner.param_groups[0]["k"] += 1
    def state_dict(self):
        return {"inner": [inner.state_dict() for inner in self.inner]}
    def load_state_dict(self, state):
        for inner, inner_state in zip(self.inner, state["inner"]):
            inner.load_state_dict(inner_state)
        self.param_groups = [group for inner in self.inner for group in inner.param_groups]

class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "k": 0, "shrink": 1 - weight_decay})
    def step(self):
        for group in self.param_groups:
            group["k"] += 1

class Phases:
    def __init__(self, a, kind=None):
        self.a = a | ({"_target_": kind} if kind else {})
    def phases(self, model):
        from runner import Phase
        params = list(model.parameters())
        return [Phase("a", self.loss, params[:2], optimizer=self.a), Phase("b", self.loss, params[2:])]
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch), batch["target"])

def decay_phase(run):
    run.optimizers["b"].param_groups[0]["lr"] *= 0.1

class Versioned(nn.Sequential):
    _version = 2
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 10))
    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata.get("version") == 2  # torchvision's MNASNet has such a check.
        super()._load_from_state_dict(state, prefix, metadata, *rest)
"""
DECAYING = [*SMALL, "scheduler.lr=null", "callbacks=[{_target_:mine.decay,event:after_epoch}]"]
CENTRES = [*SMALL, "loss={_target_:mine.Centres}"]
TWO = ["optimizer._target_=mine.Two", "optimizer.weight_decay=0.01"]
PHASES = [*SMALL, "task=custom", "task._target_=mine.Phases", "+task.a={weight_decay:0.01}"]
VERSIONED = [*SMALL[2:], "model._target_=mine.Versioned"]


@pytest.fixture(autouse=True)
def _mine(project):
    Path("mine.py").write_text(MINE)


def branch(source, step):
    return [f"init.source={directory(source)}", "init.parts=all", f"init.step={step}"]


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def test_a_branch_says_that_it_does_not_take_a_learning_rate_that_a_callback_has_set(caplog):
    source = train(*DECAYING, "optimizer.lr=0.01")
    train(*DECAYING, "optimizer.lr=0.01", *branch(source, 5))
    train(*DECAYING, "optimizer.lr=0.0001", *branch(source, 25))
    assert "its learning rate" not in caplog.text
    train(*DECAYING, "optimizer.lr=0.01", *branch(source, 25))
    assert "its learning rate was 0.0001, and this run starts with the config's 0.01" in caplog.text


@pytest.mark.parametrize(("key", "value"), [("weight_decay", 5.0), ("lr", 1e-5)])
def test_a_wrappers_inner_optimizers_keep_their_state_and_get_the_branchs_hyperparameters(key, value):
    job = [*SMALL, *TWO, "scheduler.lr=null"]
    source = train(*job)
    assert_same_weights(train(*job, *branch(source, 10)), source)
    child = train(*job, f"optimizer.{key}={value}", *branch(source, 10))
    for inner in state_at_step(child["dir"], 10)["optimizer"]["main"]["rest"]["inner"]:
        (group,) = inner["param_groups"]
        assert (group[key], group["k"], inner["state"][0]["step"]) == (value, 10, 10)


def test_a_branch_also_says_so_of_the_learning_rate_of_a_phase(caplog):
    job = [
        *PHASES,
        "scheduler.lr=null",
        "optimizer.lr=0.01",
        "callbacks=[{_target_:mine.decay_phase,event:after_epoch}]",
    ]
    train(*job, *branch(train(*job), 15))
    assert caplog.text.count("its learning rate was 0.001, and this run starts with the config's 0.01") == 1


@pytest.mark.parametrize("change", ["optimizer.weight_decay=0.5", "optimizer.groups=[{name:h,match:head,lr:0.1}]"])
def test_counters_are_taken_under_other_arguments_and_derived_values_are_not(change):
    job = [*SMALL, "optimizer=custom", "optimizer._target_=mine.Counting", "optimizer.lr=0.1"]
    job += ["+optimizer.weight_decay=0.25"]
    child = train(*job, change, *branch(train(*job), 10))
    groups = state_at_step(child["dir"], 10)["optimizer"]["main"]["groups"]
    assert {(group["k"], group["shrink"]) for group in groups} == {(10, 0.5 if "decay" in change else 0.75)}


def test_a_value_that_is_derived_from_a_phases_argument_is_not_taken():
    job = [*PHASES, "optimizer=custom", "optimizer._target_=mine.Counting", "optimizer.lr=0.1"]
    job += ["+optimizer.weight_decay=0"]
    child = train(*job, "task.a.weight_decay=0.5", *branch(train(*job), 10))
    (group,) = state_at_step(child["dir"], 10)["optimizer"]["a"]["groups"]
    assert (group["k"], group["shrink"]) == (10, 0.5)


def test_a_checkpoint_that_does_not_name_its_counters_gets_a_warning(caplog, monkeypatch):
    job = [*SMALL, "optimizer=custom", "optimizer._target_=mine.Counting", "optimizer.lr=0.1"]
    with monkeypatch.context() as patch:
        patch.setattr("runner.train.optimizer_groups.counter_keys", lambda *_: None)
        source = train(*job, "+optimizer.weight_decay=0")
    train(*job, "+optimizer.weight_decay=0.0000001", *branch(source, 30), "train.epochs=4")
    assert "its optimizer's k, shrink cannot be taken" in caplog.text


def test_groups_are_compared_by_name_when_freezing_removes_one(caplog):
    job = [*DECAYING, "optimizer.lr=0.01", "optimizer.groups=[{name:h,match:head,lr:0.1}]"]
    train(*job, "init.freeze=[hidden]", *branch(train(*job), 5))
    assert "its learning rate" not in caplog.text


def test_a_wrapper_in_a_phase_gets_the_tasks_new_arguments():
    job = [*PHASES, *TWO, "scheduler.lr=null"]
    child = train(*job, "task.a.weight_decay=5", *branch(train(*job), 10))
    inner = state_at_step(child["dir"], 10)["optimizer"]["a"]["rest"]["inner"][0]
    assert (inner["param_groups"][0]["weight_decay"], inner["state"][0]["step"]) == (5, 10)


@pytest.mark.parametrize(
    ("job", "change", "note"),
    [
        (PHASES, "+task.kind=torch.optim.Adamax", "AdamW is left out, because this run has Adamax"),
        ([*SMALL, *TWO], "init.freeze=[hidden]", "Two is left out, because it had other"),
    ],
)
def test_an_optimizer_that_cannot_take_its_sources_state_starts_afresh(caplog, job, change, note):
    caplog.set_level("INFO", "runner")
    assert train(*job, change, *branch(train(*job), 10))["status"] == "finished"
    assert caplog.text.count(note) == 1


@pytest.mark.parametrize("frozen", ["hidden", "head.bias"])
def test_a_losss_parameters_keep_their_own_moments_when_freezing_moves_them(frozen):
    source = train(*CENTRES)
    child = train(*CENTRES, f"init.freeze=[{frozen}]", *branch(source, 10))
    saved = (state_at_step(run["dir"], 10)["optimizer"]["main"] for run in (source, child))
    before, after = ({name: state["state"][key] for key, name in state["aux_names"].items()} for state in saved)
    assert [*after] == ["loss.centres", "loss.bias"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_moments_of_another_shape_are_left_out(caplog):
    caplog.set_level("INFO", "runner")
    child = train(*SMALL, "loss={_target_:mine.Centres,classes:5000}", *branch(train(*CENTRES), 10))
    assert child["status"] == "finished"
    assert "The optimizer's state of loss.centres has another shape" in caplog.text


def test_a_losss_file_that_has_changed_counts_as_another_loss_also_for_torchs_plateau(caplog):
    job = [*SMALL, "loss={_target_:mine.Scaled,scale_path:scale.txt}", "scheduler=torch", "+scheduler.lr.patience=0"]
    job += ["scheduler.lr._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "optimizer.lr=0.01"]
    Path("scale.txt").write_text("1")
    source = train(*job)
    Path("scale.txt").write_text("3")
    child = train(*job, "train.epochs=6", *branch(source, 30))
    assert "its state of loss is left out, because scale.txt has changed" in caplog.text
    assert (state_at_step(child["dir"], 60)["loss"]["scale"], child["best_step"]) == (3, 60)
    assert {line["schedule/lr"] for line in history(child)} == {0.01}


@pytest.mark.parametrize("frozen", ["always", "once"])
def test_layers_find_their_versions_in_the_best_weights_and_in_a_source(frozen):
    source = train(*VERSIONED, f"run.checkpoint.frozen={frozen}")
    assert runner.load(source["dir"]).model.module[1].weight.equal(weights(source, "best")["1.weight"])
    assert_same_weights(train(*VERSIONED, *branch(source, 10)), source)
    assert train(*VERSIONED, f"init.source={directory(source)}")["status"] == "finished"


def test_a_file_that_was_once_loaded_by_assignment_does_not_replace_the_parameters():
    module = importlib.import_module("mine").Versioned()
    module.load_state_dict(state := module.state_dict(), assign=True)
    torch.save(state, "assigned.pt")
    assert not weights(train(*VERSIONED, "init.source=assigned.pt"))["1.weight"].equal(state["1.weight"])
