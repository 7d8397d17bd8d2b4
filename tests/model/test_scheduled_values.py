"""A number that a schedule sets in the model goes with the weights."""

import json
from pathlib import Path

import pytest
import torch

import runner
from runner.model.export_file import read_export, write_export
from runner.model.scheduled_values import ScheduledValues
from tests.resuming import SMALL, train
from tests.runs import assert_same_run, directory, history

CODE = """
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.gain, self.tensor_gain, self.saved_gain = 1.0, torch.ones(()), nn.Buffer(torch.ones(()))
    def forward(self, image):
        return super().forward(image.flatten(1)) * self.gain * self.tensor_gain * self.saved_gain

class Two(nn.Sequential):
    def __init__(self):
        super().__init__(Net(), nn.Identity())
        self[1].gain = 5.0

class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0
    def forward(self, x):
        return x * self.gain

class Scripted(nn.Sequential):
    def __init__(self):
        super().__init__(Net(), torch.jit.script(Gain()))

class Mixed(nn.Sequential):
    def __init__(self):
        super().__init__(Net(), Gain())
        self[0].gain = torch.ones(())

class RenamedDropout(nn.Dropout): ...

class Dropping(nn.Sequential):
    def __init__(self):
        super().__init__(Net(), RenamedDropout())

class AlwaysDropout(Net):
    p = 0.5

def set_gain(value, model):
    model.gain = value

class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(10))
    def forward(self, model, batch):
        output = model(batch["image"])
        if self.training:
            self.centre.lerp_(output.detach().mean(0), 0.1)
        return nn.functional.cross_entropy(output - self.centre, batch["target"])
"""
NET = ["model=custom", "model._target_=gains.Net", "train.batch_size=128", "train.epochs=3"]
NET += ["data.split.test=0.15", "optimizer.lr=0.02"]


@pytest.fixture(autouse=True)
def _code(project):
    Path("gains.py").write_text(CODE)


def fading(target="model.gain", event="before_step"):
    """The gain is 2 for two epochs, and then all but 0. So the best weights are those of step 20."""
    curve = "type:multistep,unit:epoch,initial_value:2.0,gamma:0.01,milestones:[2]"
    return [*NET, f"+scheduler.gain={{target:{target},event:{event},{curve}}}"]


def evaluated(cli, *arguments, notes=()):
    """`notes` has the beginning of each line that it must print to stderr."""
    done = cli("evaluate", *arguments, "--json")
    assert done.status == 0
    assert all(line.startswith(note) for line, note in zip(done.err.splitlines(), notes, strict=True))
    return json.loads(done.out)["loss"]


@pytest.mark.parametrize("event", ["before_step", "after_epoch"])
@pytest.mark.parametrize("name", ["gain", "tensor_gain", "saved_gain"])
def test_the_best_weights_are_tested_and_stored_with_their_own_value(cli, name, event):
    job = fading(f"model.{name}", event)
    run, until_best = train(*job), train(*job, "train.max_steps=20", "run.share=false")
    assert run["best_step"] == 20
    expected = pytest.approx(until_best["metrics"]["test/loss"], rel=1e-6)
    assert run["metrics"]["test/loss"] == expected
    assert float(getattr(runner.load(run["dir"]).model.module, name)) == 2
    assert cli("export", run["dir"], "--out", "a.safetensors").status == 0
    assert cli("export", "a.safetensors", "--out", "b.safetensors").status == 0
    assert evaluated(cli, run["dir"]) == expected
    assert evaluated(cli, "b.safetensors", "--trust-code") == expected


def test_a_resume_after_the_best_step_keeps_its_value():
    train(*fading(), "run.pause_at=25")
    assert_same_run(train(*fading()), train(*fading(), "run.root=unbroken"))


def test_any_step_has_its_value_and_so_has_a_run_that_was_never_validated(cli):
    job = [*SMALL, "model.activation=LeakyReLU"]
    job += ["+scheduler.slope={target:model.*.negative_slope,type:linear,initial_value:0.0,max_value:0.8}"]
    paused, run = train(*job, "run.root=paused", "run.pause_at=6"), train(*job)
    slope = next(line["schedule/slope"] for line in history(run) if line["step"] == 6)
    assert cli("export", run["dir"], "--step", 6, "--out", "early.safetensors").status == 0
    for path in (paused["dir"], "early.safetensors"):
        assert runner.load(path).model.module.layers.hidden[0].activation.negative_slope == slope > 0


def test_a_value_that_was_not_recorded_gets_a_warning(caplog):
    result = directory(train(*fading())) / "result.json"
    stored = json.loads(result.read_text())
    assert stored.pop("scheduled") == {"model.gain": 2.0}
    result.write_text(json.dumps(stored))
    assert runner.load(result.parent).model.module.gain == 1
    assert "a schedule of model.gain, which is not set here: the run has no record" in caplog.text


def test_a_checkpoint_without_the_record_is_tested_with_a_warning_and_gives_no_steps_to_a_new_run(monkeypatch, caplog):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("runner.experiment.build.scheduled_attributes", lambda *_: None)
        train(*fading(), "run.pause_at=25")
    longer = [*fading(), "train.epochs=4"]
    assert_same_run(train(*longer), train(*longer, "run.root=alone"))
    assert "tested with the last step's values" not in caplog.text
    train(*fading(), "run.share=false")
    assert "set in the model at step 20. The best weights are tested with the last step's values" in caplog.text


@pytest.mark.parametrize(
    ("parent", "child", "keeps_best"),
    [
        (fading(), fading(), True),
        (fading(), NET, False),
        (NET, fading(), False),
        (fading(), fading("model.tensor_gain"), False),
    ],
)
def test_a_branch_keeps_the_best_weights_only_under_schedules_of_the_same_numbers(cli, parent, child, keeps_best):
    branch = [f"init.source={train(*parent)['dir']}", "init.step=25", "init.parts=all"]
    run = train(*child, *branch, "optimizer.lr=3")
    assert run["best_step"] == (20 if keeps_best else 30)
    notes = ["No step of this run has done better than step 20"] * keeps_best
    assert evaluated(cli, run["dir"], notes=notes) == pytest.approx(run["metrics"]["test/loss"], rel=1e-5)


def test_before_the_first_step_each_layer_has_its_own_value(cli):
    run = train(*fading("model.*.gain"), "model._target_=gains.Two")
    assert cli("export", run["dir"], "--step", 0, "--out", "start").status == 0
    assert [layer.gain for layer in runner.load("start", trust_code=True).model.module] == [1, 5]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_an_attribute_of_a_scripted_module_is_recorded_too():
    assert train(*fading("model.1.gain"), "model._target_=gains.Scripted")["scheduled"] == {"model.1.gain": 2.0}


def test_a_users_own_dropout_may_act_in_evaluation_so_it_is_recorded():
    run = train(*fading("model.p"), "++scheduler.gain.initial_value=0.25", "model._target_=gains.AlwaysDropout")
    assert run["scheduled"].keys() == {"model.p"}


def test_a_target_that_is_a_float_in_one_layer_and_a_tensor_in_another_is_recorded(cli):
    run = train(*fading("model.*.gain"), "++scheduler.gain.initial_value=2.1", "model._target_=gains.Mixed")
    assert run["scheduled"] == {"model.*.gain": 2.1}
    assert evaluated(cli, run["dir"]) == pytest.approx(run["metrics"]["test/loss"], rel=1e-5)


def test_a_subclass_of_torchs_dropout_without_a_forward_of_its_own_is_not_recorded():
    job = [*fading("model.1.p"), "++scheduler.gain.initial_value=0.25", "model._target_=gains.Dropping"]
    assert "scheduled" not in train(*job)


def test_a_tasks_state_is_warned_of_at_any_step(cli):
    run = train(*NET, "task=custom", "task._target_=gains.Centred")
    assert "The task has state of its own" in cli("evaluate", run["dir"], "--step", run["step"]).err


@pytest.mark.parametrize(("state", "warns"), [("torch.zeros(3)", True), ("0", True), ("{}", False)])
def test_a_tasks_state_may_be_any_value(cli, state, warns):
    methods = f"    def state_dict(self): return {state}\n    def load_state_dict(self, state): ...\n"
    Path("stateful.py").write_text(f"import gains, torch\nclass Task(gains.Centred):\n{methods}")
    done = cli("evaluate", train(*NET, "task=custom", "task._target_=stateful.Task")["dir"])
    assert (done.status, "The task has state of its own" in done.err) == (0, warns)


def test_dropout_is_neither_recorded_nor_warned_of(caplog):
    run = train(*SMALL, "+scheduler.drop={target:model.*.p,type:linear,initial_value:0.0,max_value:0.5}")
    assert runner.load(run["dir"]).model.module.layers.hidden[0].dropout.p == 0.1
    assert "scheduled" not in run
    assert "schedule of" not in caplog.text


@pytest.mark.parametrize(
    ("job", "warning"),
    [
        (fading("{_target_:gains.set_gain}"), "called gains.set_gain. A stored model lacks whatever that has set"),
        (
            [*NET, "+scheduler.smooth={target:loss.label_smoothing,type:constant,initial_value:0.2}"],
            "A schedule set loss.label_smoothing in training",
        ),
        ([*NET, "task=custom", "task._target_=gains.Centred"], "The task has state of its own"),
    ],
)
def test_evaluate_warns_of_what_a_stored_model_lacks(cli, job, warning):
    run = train(*job)
    assert cli("export", run["dir"], "--out", "model.safetensors").status == 0
    assert warning in cli("evaluate", run["dir"]).err
    assert warning in cli("evaluate", "model.safetensors", "--trust-code").err


def test_an_export_cannot_set_a_number_outside_its_model(cli, caplog):
    assert cli("export", train(*SMALL)["dir"], "--out", "model.safetensors").status == 0
    outside = ScheduledValues({"model.layers.head.__class__.dump_patches": 1.0})
    write_export(Path("odd.safetensors"), *read_export("model.safetensors"), None, outside)
    runner.load("odd.safetensors")
    assert torch.nn.Linear.dump_patches is False
    assert "special attribute" in caplog.text


@pytest.mark.parametrize("result_file", ["lost", "behind the weights"])
def test_the_value_comes_from_the_checkpoint_if_the_result_may_not_have_it(caplog, result_file):
    run = train(*fading())
    file = directory(run) / "result.json"
    if result_file == "lost":
        file.unlink()
    else:
        earlier = {"status": "running", "step": 10, "best_step": 10, "scheduled": {"model.gain": 7.0}}
        file.write_text(json.dumps(json.loads(file.read_text()) | earlier))
    caplog.clear()
    assert runner.load(run["dir"]).model.module.gain == 2
    assert not caplog.text
