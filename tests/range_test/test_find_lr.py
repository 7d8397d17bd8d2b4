"""`runner find-lr`."""

import math
import os
import random
import shlex
import tempfile
from pathlib import Path

import pytest

import runner
from runner.cli.composing import Composer
from runner.cli.inspection import dry_run
from runner.range_test.curve import LossCurve
from runner.range_test.plots import text_plot
from tests.editing import write

SMALL = ["model.width=16", "model.depth=1", "train.epochs=5"]
QUICK = ["--steps", "50", "--min-lr", "1e-4"]
SCHEDULERS = "torch.optim.lr_scheduler"
TORCH = "scheduler=torch scheduler.lr._target_=torch.optim.lr_scheduler."
MINE = """
import os, torch, runner
from torch.nn.functional import cross_entropy

def curve(n, peak): return peak * min(1, (n + 1) / 10)

class TwoPhases:
    def phases(self, model):
        *body, weight, bias = model.parameters()
        return [runner.Phase("body", self, body), runner.Phase("head", self, [weight, bias], {"lr": 1e-5})]
    def __call__(self, model, batch): return cross_entropy(model(batch), batch["target"])

def flat(model, batch): return model(batch).sum() * 0 + 1
def nan(model, batch): return model(batch).sum() * float("nan")
def interrupt(model, batch): os.kill(os.getpid(), 15)

class Stream(torch.utils.data.IterableDataset):
    def __init__(self): self.n = 0
    def state_dict(self): return {"n": self.n}
    def load_state_dict(self, state): self.n = state["n"]
    def __iter__(self):
        while True:
            self.n += 1
            yield {"x": torch.eye(3)[self.n % 3], "y": torch.tensor(self.n % 3)}

def on_stream(model, batch): return cross_entropy(model(batch["x"]), batch["y"])
"""


@pytest.fixture
def find(cli, monkeypatch):
    """find-lr without matplotlib. It must leave nothing behind, whatever happens."""
    write({"mine.py": MINE})
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("tmp"))
    monkeypatch.setattr("runner.cli.find_lr.find_spec", lambda name: None)

    def call(*overrides):
        before = sorted(Path().rglob("*"))
        done = cli("find-lr", *QUICK, *overrides)
        assert [path for path in sorted(Path().rglob("*")) if "torchinductor" not in str(path)] == [
            path for path in before if "torchinductor" not in str(path)
        ]
        if done.status == 0:
            done.overrides = shlex.split(done.out.splitlines()[-1])
            done.rate = float(done.out.partition("suggested rate is ")[2].partition(",")[0])
        return done

    return call


def peak_rates(overrides):
    """The highest rate that each group has in a real run's schedule."""
    built = dry_run(Composer().job(overrides).with_code())
    groups = [group for phase in built.phases.values() for group in phase.optimizer.param_groups]
    seen = []
    for step in range(built.progress.steps):
        built.scheduler.apply("before_step", step, step // built.progress.steps_per_epoch)
        seen.append([group["lr"] for group in groups])
    return [max(rates) for rates in zip(*seen, strict=True)]


def curve_of(loss_at):
    curve = LossCurve.between(1e-7, 10, 100)
    curve.control = [loss_at(-20) for _ in curve.rates]
    for rate in curve.rates:
        if not curve.ended_by:
            curve.add(loss_at(math.log10(rate)))
    return curve


@pytest.mark.parametrize("offset", [0, -1.5, -100])
def test_the_suggestion_is_within_the_fall_whatever_the_sign_of_the_loss(offset):
    curve = curve_of(lambda x: offset + (2 if x < -4 else 2 - (x + 4) / 2 if x < -1 else math.inf))
    assert 1e-4 < curve.suggestion() < 1e-2
    assert curve.ended_by == "the loss was no longer finite"
    assert max(map(len, text_plot(curve, 40).splitlines())) <= 40


def test_noise_alone_suggests_nothing():
    generator = random.Random(0)
    assert sum(curve_of(lambda _: generator.gauss(2, 0.2)).suggestion() is not None for _ in range(100)) <= 5
    assert curve_of(lambda x: 10**x).suggestion() is None


def test_a_fall_that_is_smaller_than_the_batches_differ_is_found():
    generator, curve = random.Random(0), LossCurve.between(1e-7, 10, 100)
    curve.control = [generator.gauss(2, 0.3) for _ in curve.rates]
    for step, loss in enumerate(curve.control):
        curve.add(loss - step / 1000)
    assert curve.suggestion()


def test_it_draws_the_curve_and_leaves_only_the_image(cli):
    pytest.importorskip("matplotlib")
    done = cli("find-lr", *SMALL)
    assert (done.status, os.listdir(), done.out.count("*") > 30) == (0, ["find-lr.png"], True)
    assert Path("find-lr.png").read_bytes().startswith(b"\x89PNG")
    assert runner.run([*SMALL, done.out.splitlines()[-1]])["metrics"]["val/accuracy"] > 0.8


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "overrides",
    [
        "scheduler=cosine scheduler.lr.final_value=1e-4 optimizer=sgd",
        "scheduler=multistep scheduler.lr.initial_value=0.5",
        "scheduler=linear scheduler.lr.initial_value=1e-6 scheduler.lr.step_max_value=9 scheduler.lr.max_value=0.1",
        "scheduler.lr=null optimizer.groups=[{name:a,match:'*.bias',lr:0.02,_target_:torch.optim.SGD}]",
        "optimizer.groups=[{name:a,match:'*.bias',lr:0.02}] +scheduler.a={target:optimizer.a.lr,type:constant,"
        "initial_value:0.004}",
        f"{TORCH}OneCycleLR scheduler.lr.max_lr=0.7",
        f"{TORCH}SequentialLR scheduler.lr.milestones=[5] scheduler.lr.schedulers=[{{_target_:{SCHEDULERS}.LinearLR}},"
        f"{{_target_:{SCHEDULERS}.CyclicLR,base_lr:0.002,max_lr:0.05,step_size_up:4,cycle_momentum:false}}]",
        f"{TORCH}SequentialLR scheduler.lr.milestones=[5] scheduler.lr.schedulers=[{{_target_:{SCHEDULERS}.ConstantLR,"
        f"factor:1}},{{_target_:{SCHEDULERS}.CyclicLR,base_lr:1e-5,max_lr:1e-4,cycle_momentum:false}}]",
        f"{TORCH}LinearLR scheduler.lr.start_factor=0.01",
        "scheduler.lr=null +scheduler.own={target:optimizer.lr,type:mine.curve,peak:${optimizer.lr}}",
    ],
)
def test_the_pasted_overrides_give_the_suggested_peak_and_keep_the_groups_ratios(find, overrides):
    config = [*SMALL, *overrides.split()]
    done = find(*config)
    assert "'plot' extra" in done.err
    assert "is never used" not in done.err
    before, after = peak_rates(config), peak_rates([*config, *done.overrides])
    assert after == pytest.approx([rate / before[0] * done.rate for rate in before], rel=2e-3)


def test_a_rate_that_the_config_cannot_reach_is_held_or_refused(find):
    config = [*SMALL, "task=custom", "task._target_=mine.TwoPhases"]
    done = find(*config)
    assert "head.default does not follow" in done.err
    assert peak_rates([*config, *done.overrides]) == pytest.approx([done.rate, 1e-5])
    done = find(*SMALL, "scheduler.lr=null", "+scheduler.own={target:optimizer.lr,type:mine.curve,peak:0.1}")
    assert (done.status, "no rate of this run follows" in done.err) == (2, True)


def test_it_starts_from_the_sources_weights(find):
    def top_of_plot(done):
        return float(done.out.splitlines()[1].split()[0])

    source = runner.run([*SMALL, "optimizer.lr=0.02"])["dir"]
    assert top_of_plot(find(*SMALL, f"init.source={source}")) < 1 < top_of_plot(find(*SMALL))


def test_a_tiny_set_and_a_stream_last_for_the_whole_test(find):
    write({"tiny.csv": "x,y\n" + "".join(f"{row},{'ab'[row > 5]}\n" for row in range(12))})
    assert find(*SMALL, "data=table", "data.path=tiny.csv", "data.target=y").status == 0
    stream = ["data=custom", "data.train._target_=mine.Stream", "train.max_steps=5", "train.monitor=null"]
    own = ["model=custom", "model._target_=torch.nn.Linear", "+model.in_features=3", "+model.out_features=3"]
    done = find(*stream, *own, "task=custom", "task._target_=mine.on_stream")
    assert (done.status, "still falling" in done.err) == (0, True), done.err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("task=custom task._target_=mine.flat", 1, "did not fall"),
        ("task=custom task._target_=mine.nan", 1, "not finite even before"),
        ("task=custom task._target_=mine.interrupt", 143, "SIGTERM"),
        ("optimizer=sgd --min-lr 1e20 --max-lr 1e30", 1, "did not fall"),
        ("optimizer.lr=0", 2, "needs a rate to scale"),
        ("--min-lr 1 --max-lr 1", 2, "must rise"),
        ("--out nowhere/a.png", 2, "a folder that exists"),
        ("-m seed=0,1", 2, "one config"),
    ],
)
def test_a_test_without_a_suggestion_says_why(find, arguments, status, message):
    done = find(*SMALL, *arguments.split())
    assert (done.status, message in done.err) == (status, True), done.err


def test_a_suggestion_that_is_rounded_beyond_a_narrow_range_is_not_drawn(cli):
    done = cli("find-lr", *SMALL, "--min-lr", 0.00126, "--max-lr", 0.00129)
    assert (done.status, done.out.splitlines()[-1]) == (0, "optimizer.lr=0.0013")
