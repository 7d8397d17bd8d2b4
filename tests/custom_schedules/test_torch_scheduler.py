from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import runner
from runner.overrides import as_override
from tests.runs import assert_same_run, history

SMALL = ["train.max_steps=12", "train.batch_size=320", "model.width=8", "run.log_every=1", "scheduler=torch"]
PREFIX = "torch.optim.lr_scheduler."
WARM_UP_THEN_DECAY = [
    {"_target_": f"{PREFIX}LinearLR", "start_factor": 0.1, "total_iters": 3},
    {"_target_": f"{PREFIX}CosineAnnealingLR"},
]


def overrides(name, **arguments):
    keys = {"_target_": PREFIX + name} | arguments
    return [*SMALL, *(as_override(f"scheduler.lr.{key}", value) for key, value in keys.items())]


def rates(result):
    return [line["schedule/lr"] for line in history(result)]


def rates_in_torch(make, steps=12):
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], lr=0.002)
    scheduler, values = make(optimizer), []
    for _ in range(steps):
        values.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return values


def sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize(
    ("name", "arguments", "make"),
    [
        ("MultiStepLR", {"milestones": [3, 8], "_partial_": True}, lambda o: lr_scheduler.MultiStepLR(o, [3, 8])),
        ("CosineAnnealingLR", {}, lambda o: lr_scheduler.CosineAnnealingLR(o, 12)),
        ("OneCycleLR", {"max_lr": 0.01}, lambda o: lr_scheduler.OneCycleLR(o, 0.01, 12)),
        ("SequentialLR", {"schedulers": WARM_UP_THEN_DECAY, "milestones": [3]}, sequential),
    ],
)
def test_it_gives_torchs_rates_and_resumes_to_the_bit(project, name, arguments, make):
    command = overrides(name, **arguments)
    for step in (2, 7):
        runner.run([*command, f"run.pause_at={step}"])
    resumed = runner.run(command)
    assert rates(resumed) == rates_in_torch(make)
    assert_same_run(resumed, runner.run([*command, "run.root=unbroken"]))


@pytest.mark.cuda
def test_a_captured_step_follows_the_rate_and_the_cycled_momentum(project):
    for name, arguments in ("ExponentialLR", {"gamma": 0.8}), ("OneCycleLR", {"max_lr": 0.01}):
        command = [*overrides(name, **arguments), "train.batch_size=32", "train.clip_norm=1", "run.device=cuda"]
        assert_same_run(
            runner.run([*command, "run.graph=true"]), runner.run([*command, "run.root=eager", "run.graph=false"])
        )


def test_by_epoch_it_is_stepped_once_an_epoch(project):
    result = runner.run(overrides("ExponentialLR", gamma=0.5, unit="epoch"))
    assert rates(result) == [0.002] * 4 + [0.001] * 4 + [0.0005] * 4


def test_reduce_on_plateau_is_stepped_with_the_monitored_metric(project):
    command = [*overrides("ReduceLROnPlateau", patience=0, factor=0.5), "train.monitor=val/baseline_accuracy"]
    runner.run([*command, "train.eval_every=2", "run.pause_at=5"])
    result = runner.run([*command, "train.eval_every=2"])
    assert rates(result)[::2] == [0.002, 0.002, 0.001, 0.0005, 0.00025, 0.000125]


@pytest.mark.parametrize(
    ("more", "warns"),
    [
        (["train.monitor=val/accuracy"], True),
        (["train.monitor=val/accuracy", "scheduler.lr.mode=max"], False),
        ([], False),
    ],
)
def test_a_subclass_of_reduce_on_plateau_that_watches_the_wrong_way_gets_a_warning(project, caplog, more, warns):
    Path("plateau.py").write_text("import torch\nclass Mine(torch.optim.lr_scheduler.ReduceLROnPlateau): pass\n")
    runner.run([*SMALL, "scheduler.lr._target_=plateau.Mine", *more])
    assert ("its mode is min, but that of val/accuracy is max" in caplog.text) == warns


@pytest.mark.parametrize("share", [0, 0.1])
def test_a_subclass_of_reduce_on_plateau_without_validation_rows_gets_a_warning(project, caplog, share):
    Path("plateau.py").write_text("import torch\nclass Mine(torch.optim.lr_scheduler.ReduceLROnPlateau): pass\n")
    runner.run([*SMALL, "scheduler.lr._target_=plateau.Mine", f"data.split.val={share}"])
    assert ("scheduler.lr: without validation rows, this plateau never decays" in caplog.text) == (share == 0)


def test_a_function_that_makes_a_scheduler_gets_the_optimizer_and_the_length(project):
    Path("decay.py").write_text(
        "from torch.optim.lr_scheduler import LambdaLR\n"
        "def linear(optimizer, num_training_steps):\n"
        "    return LambdaLR(optimizer, lambda n: 1 - n / num_training_steps)\n"
    )
    command = [*SMALL, "scheduler.lr._target_=decay.linear"]
    runner.run([*command, "run.pause_at=5"])
    assert rates(runner.run(command)) == [0.002 * (1 - n / 12) for n in range(12)]


def test_a_warm_start_goes_on_from_its_step_under_the_new_arguments(project):
    def exponential(gamma):
        return rates_in_torch(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, gamma))

    source = f"init.source={runner.run([*overrides('ExponentialLR', gamma=0.9), 'run.pause_at=5'])['dir']}"
    for gamma in (0.9, 0.5):
        result = runner.run([*overrides("ExponentialLR", gamma=gamma), source, "init.parts=all"])
        assert rates(result) == exponential(gamma)[5:]
    from_zero = runner.run([*overrides("ExponentialLR", gamma=0.9), source, "init.parts=[model,scheduler]"])
    assert rates(from_zero) == exponential(0.9)


def test_inspect_draws_it(cli):
    shown = cli("inspect", *overrides("StepLR", step_size=6, gamma=0.5)).out
    assert "StepLR by step 0.002 0.002 0.001" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*SMALL, "scheduler.lr._target_=StepLR"], "scheduler.lr._target_: expected a dotted name"),
        (overrides("StepLR"), "scheduler.lr.step_size: StepLR needs this argument"),
        (overrides("StepLR", step_size=1, gama=1), "Did you mean 'gamma'?"),
        (overrides("LinearLR", start_factor=5), "cannot be built"),
        (overrides("OneCycleLR", max_lr=0.1, total_steps=5), "OneCycleLR ends after 5 steps, but the run has 12"),
        ([*overrides("ReduceLROnPlateau"), "data.split.val=0"], "this needs validation rows"),
        ([f"scheduler.lr._target_={PREFIX}StepLR"], "choose scheduler=torch"),
        ([f"+scheduler._target_={PREFIX}StepLR"], "scheduler=torch"),
        ([*overrides("LinearLR"), "+scheduler.b={target:optimizer.default.lr,type:constant,initial_value:1}"], "sets"),
    ],
)
def test_a_mistake_is_named_before_step_1(cli, command, message):
    refused = cli(*command)
    assert refused.status == 2
    assert message in refused.err
    assert not list(Path().glob("outputs/*"))
