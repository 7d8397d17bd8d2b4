"""What a callback can read from its run, and what it may not do to the model."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import runner
from tests.runs import assert_same_run, history

SHORT = ["train.max_steps=4", "train.eval_every=2", "model.width=8", "run.log_every=1"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def test_a_callback_gets_the_runs_directory_id_config_and_device(project):
    runs = []
    result = runner.run([*SHORT, "+own={a:[1]}"], callbacks=[SimpleNamespace(on_start=runs.append)])
    (run,) = runs
    assert (run.dir, run.id, run.device) == (Path(result["dir"]).resolve(), result["id"], torch.device("cpu"))
    assert run.config["train"]["max_steps"] == run.config.train.max_steps == 4
    assert run.config.own == {"a": [1]}
    for change in (
        lambda: run.config.update(seed=1),
        lambda: run.config["train"].__setitem__("epochs", 1),
        lambda: setattr(run.config.train, "epochs", 1),
    ):
        with pytest.raises(TypeError, match="read-only"):
            change()
    copy.deepcopy(run.config).train.epochs = 1
    assert run.config.train.epochs == 30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [[], ["train.accumulate=3"], ["run.graph=true"]])
def test_the_steps_loss_is_a_tensor_on_the_device_and_is_what_gets_logged(project, device, options):
    before, after = [], []
    watch = SimpleNamespace(
        on_before_step=lambda run: before.append(run.loss), on_after_step=lambda run: after.append(run.loss)
    )
    result = runner.run([*SHORT, "train.max_steps=7", f"run.device={device}", *options], callbacks=[watch])
    assert before == [None] * 7
    assert {(loss.device.type, loss.ndim, loss.requires_grad) for loss in after} == {(device, 0, False)}
    assert list(map(float, after)) == pytest.approx([line["train/loss"] for line in history(result)], rel=1e-6)


def first_linear(run):
    return next(layer for layer in run.model.modules() if isinstance(layer, nn.Linear))


@pytest.mark.parametrize("event", ["after_validation", "after_step"])
@pytest.mark.parametrize("change", [lambda layer: prune.identity(layer, "weight"), parametrizations.weight_norm])
def test_a_callback_that_changes_the_parameters_stops_the_run_before_it_is_saved(project, event, change):
    callback = SimpleNamespace(**{f"on_{event}": lambda run: run.step == 2 and change(first_linear(run))})
    with pytest.raises(runner.UsageError, match=r"parameters were added, removed or resized.*weight.*constructor"):
        runner.run([*SHORT, "run.checkpoint.every_steps=1"], callbacks=[callback])
    assert_same_run(runner.run(SHORT), runner.run([*SHORT, "run.root=unbroken"]))


def test_pruning_as_the_message_advises_resumes_and_loads(project):
    Path("pruned.py").write_text("""
from torch import nn
from torch.nn.utils import prune

def net():
    return nn.Sequential(nn.Flatten(), prune.identity(nn.Linear(64, 10), "weight"))

def cut(run):
    layer = run.model[1]
    layer.weight_mask.copy_(layer.weight_orig.abs() > layer.weight_orig.abs().median())
""")
    overrides = ["train.max_steps=4", "model._target_=pruned.net", "callbacks=[{_target_:pruned.cut}]"]
    runner.run([*overrides, "run.pause_at=2"])
    result = runner.run(overrides)
    assert_same_run(result, runner.run([*overrides, "run.root=unbroken"]))
    assert runner.load(result["dir"]).model.module[1].weight_mask.mean() == 0.5


def test_a_callback_may_add_only_a_buffer_that_is_not_saved(project):
    def adding(persistent):
        add = lambda run: run.model.register_buffer("extra", torch.ones(1), persistent)  # noqa: E731
        return [SimpleNamespace(on_after_validation=add)]

    with pytest.raises(runner.UsageError, match=r"buffers were added during the run \(extra\)"):
        runner.run(SHORT, callbacks=adding(persistent=True))
    assert runner.run(SHORT, callbacks=adding(persistent=False))["status"] == "finished"


def test_a_value_that_is_logged_as_step_does_not_replace_the_lines_own(project, caplog):
    result = runner.run(SHORT, callbacks=[lambda run: run.log({"step": 32 * run.step, "other": 1})])
    assert [(line["step"], line["other"]) for line in history(result)] == [(1, 1), (2, 1), (3, 1), (4, 1)]
    assert caplog.text.count("Log it under another name") == 1


@pytest.mark.parametrize("reason", ["", None])
@pytest.mark.parametrize(("request_", "ending"), [("stop", "stopped"), ("pause", "paused")])
def test_a_stop_or_a_pause_with_an_empty_reason_takes_effect(project, request_, ending, reason):
    result = runner.run(SHORT, callbacks=[lambda run: getattr(run, request_)(reason)])
    assert (result["step"], result["reason"]) == (1, ending)


@pytest.mark.parametrize("pause_at", [1, 3])
def test_what_each_start_logs_alike_has_one_point_and_what_it_logs_anew_has_another(project, pause_at):
    job = [*SHORT, "run.log_every=2"]
    alike = SimpleNamespace(on_start=lambda run: run.log({"size": np.array([7]), 0: 0.5}))
    runner.run([*job, f"run.pause_at={pause_at}"], callbacks=[alike])
    resumed = runner.run(job, callbacks=[alike])
    assert_same_run(resumed, runner.run([*job, "run.root=unbroken"], callbacks=[alike]))
    assert [(line.get("size"), line.get("0")) for line in history(resumed)] == [(7, 0.5), (None, None)]

    anew = SimpleNamespace(on_start=lambda run: run.log({"began": run.step}))
    runner.run([*job, "run.root=anew", f"run.pause_at={pause_at}"], callbacks=[anew])
    lines = history(runner.run([*job, "run.root=anew"], callbacks=[anew]))
    assert [line.get("began") for line in lines] == ([1, None] if pause_at == 1 else [0, 3])


@pytest.mark.parametrize(
    ("value", "kind"), [("text", "str"), (None, "NoneType"), (torch.ones(3), r"Tensor of shape \[3\]"), ({}, "dict")]
)
def test_logging_what_is_no_number_names_it(project, value, kind):
    with pytest.raises(runner.UsageError, match=f"'mine' is a {kind}. Log a text"):
        runner.run(SHORT, callbacks=[lambda run: run.log({"mine": value})])
