import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from runner.errors import UsageError
from runner.experiment.schedule_setup import build_scheduler
from runner.schedule.options import parse_schedules

ROOT = Path(__file__).parents[2]
LR = {"target": "optimizer.lr", "initial_value": 1.0}


def build(raw, steps=10):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())
    return build_scheduler(
        parse_schedules(raw),
        optimizers={"main": torch.optim.SGD(model.parameters(), lr=1.0)},
        base={"lr": 1.0},
        roots={"model": model},
        steps=steps,
        steps_per_epoch=4,
        monitor="val/accuracy",
        mode="max",
    )


def values(node, steps=10):
    return list(build({"x": node}, steps).preview(steps, 4)["x"].values())


@pytest.mark.parametrize("steps", [1, 5, 120])
@pytest.mark.parametrize("name", ["constant", "linear", "exponential", "step", "multistep", "cosine", "wsd", "plateau"])
def test_every_option_gives_a_usable_lr_under_any_budget(name, steps):
    config = OmegaConf.create({"optimizer": {"lr": 0.002}, "s": OmegaConf.load(ROOT / f"conf/scheduler/{name}.yaml")})
    raw = OmegaConf.to_container(config.s, resolve=True)
    assert (list(raw), raw["lr"]["type"]) == (["lr"], name)
    assert dict(build(raw, steps))["lr"].sets_lr
    lrs = values(raw["lr"], steps)
    assert 0 < min(lrs) <= max(lrs) <= 0.002
    if steps == 120:
        assert max(lrs) == 0.002
        assert (lrs[-1] < 0.001) == (name not in ("constant", "plateau"))


def test_a_null_length_is_the_budget_in_the_schedules_unit():
    line = {**LR, "type": "linear", "max_value": 0, "step_max_value": None}
    assert values(line, steps=4) == [1, 0.75, 0.5, 0.25]
    assert values(line | {"unit": "epoch"}, steps=5) == [1, 0.5]
    assert values(line | {"step_constant": 100}, steps=2) == [1, 1]
    assert values({**LR, "type": "cosine"}, steps=2) == pytest.approx([1, 0.5])


def test_a_null_length_in_a_chain_is_the_segments_span():
    up, down = ({"type": "linear", "initial_value": start, "max_value": 1 - start} for start in (0, 1))
    node = {"target": "model.*.p", "type": "chain", "curves": [up, down], "boundaries": [2]}
    assert values(node, steps=6) == [0, 0.5, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("given", "monitor"),
    [
        ({"metric": None, "mode": None}, ("val/accuracy", "max")),
        ({"metric": "val/accuracy"}, ("val/accuracy", "max")),
        ({"metric": "val/loss"}, ("val/loss", "min")),
        ({"metric": "val/auc", "mode": "max"}, ("val/auc", "max")),
    ],
)
def test_plateau_follows_the_monitored_metric_unless_given_its_own(given, monitor):
    curve = dict(build({"lr": {**LR, "type": "plateau", **given}}))["lr"].curve
    assert (curve.metric, curve.mode) == monitor


def test_a_null_entry_turns_a_schedule_off():
    assert build({"lr": None}).values() == {}


def test_a_users_curve_is_imported_only_when_it_is_built(tmp_path, monkeypatch):
    node = {"target": "optimizer.lr", "type": "own_curves.ramp", "top": 2, "length": None}
    assert parse_schedules({"lr": node})["lr"].code == ["own_curves.ramp"]
    (tmp_path / "own_curves.py").write_text("def ramp(n, top, length): return top * n / length")
    monkeypatch.syspath_prepend(tmp_path)
    assert values(node, steps=4) == [0, 0.5, 1, 1.5]
    with pytest.raises(UsageError, match=r"scheduler\.x\.tpo: .*Did you mean 'top'"):
        values(node | {"tpo": 1})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (0.5, "x: expected a schedule"),
        ({"type": "constant", "initial_value": 1}, "x.target: this key needs a value"),
        (LR, "x.type: this key needs a value"),
        ({**LR, "typ": "constant"}, "x.typ: .*Did you mean 'type'"),
        ({**LR, "type": "constant", "units": "step"}, "x.units: .*Did you mean 'unit'"),
        ({**LR, "type": "constant", "unit": "epochs"}, "x.unit: .*Did you mean 'epoch'"),
        ({**LR, "type": "constant", "event": "later"}, "x.event: expected before_step or"),
        ({**LR, "type": "constant", "gamma": 1}, "x.gamma: constant has no argument"),
        ({**LR, "type": "constant", "gama": None}, "x.gama: constant has no argument"),
        ({**LR, "type": "constant", "initial_value": -1}, "x.initial_value: must be at least 0"),
        ({**LR, "type": "constant", "target": "optimiser.lr"}, "x.target: .*Did you mean 'optimizer'"),
        ({**LR, "type": "constant", "target": "optimizer"}, "x.target: .*does not name a value"),
        ({**LR, "type": "constant", "target": {"name": 1}}, "x.target._target_: expected"),
        ({**LR, "type": "cosin"}, "x.type: .*Did you mean 'cosine'"),
        ({**LR, "type": "cosine", "warmup": "long"}, "x.warmup: expected a whole number"),
        ({"target": "task.a", "type": "chain", "curves": [], "boundaries": []}, "x.boundaries: a chain needs"),
        ({"target": "task.a", "type": "chain", "curves": [3], "boundaries": []}, r"x.curves\[0\]: expected"),
        ({"target": "task.a", "type": "chain", "curves": [{"type": "step"}], "boundaries": []}, r"x.curves\[0\]\."),
    ],
)
def test_a_mistake_is_found_before_any_work_and_names_its_key(node, message):
    with pytest.raises(UsageError, match=rf"^scheduler\.{message}"):
        parse_schedules({"x": node})


def test_two_schedules_on_one_target_are_found_before_any_work():
    with pytest.raises(UsageError, match=r"scheduler\.a=null"):
        parse_schedules({name: {**LR, "type": "constant"} for name in "ab"})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"target": "model.1.p", "type": "linear", "initial_value": 0, "max_value": 2}, "between 0 and 1"),
        ({**LR, "type": "plateau", "metric": "val/auc"}, "min or max"),
    ],
)
def test_a_mistake_that_depends_on_the_run_is_found_before_the_first_step(node, message):
    with pytest.raises(UsageError, match=message):
        build({"x": node})


def test_checking_the_config_does_not_import_torch():
    code = (
        "import sys; from runner.schedule.options import parse_schedules;"
        f"parse_schedules({ {'lr': {**LR, 'type': 'plateau'}} }); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_linear_curve_that_has_inherited_epochs_for_its_steps_gets_a_warning(cli):
    linear = ["scheduler.lr.type=linear", "+scheduler.lr.step_max_value=10", "+scheduler.lr.max_value=0"]
    warned = cli("inspect", *linear, "train.max_steps=30").err
    assert "Warning: scheduler.lr: it counts epochs, and the run has only 1, so the value never moves" in warned
    assert "add scheduler.lr.unit=step" in warned
    assert not cli("inspect", *linear, "train.max_steps=30", "scheduler.lr.unit=step").err
    assert not cli("inspect", *linear).err
