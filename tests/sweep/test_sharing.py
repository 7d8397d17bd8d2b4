"""Runs that share their first steps have the bits that each would have alone."""

import json
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runner
from runner.rundir.provenance import read_attempts
from runner.train.step import TrainStep
from tests.resuming import kill_at
from tests.runs import assert_same_run, history
from tests.sweep.sweep_helpers import assert_same_runs, exit_code, kill_before_write, runs

SMALL = ["model.width=8", "model.depth=1", "train.batch_size=256", "run.log_every=3"]
"""Five steps an epoch, with dropout."""
DECAYS = [
    *SMALL,
    "train.epochs=6",
    "scheduler=multistep",
    "scheduler.lr.milestones=[4]",
    "scheduler.lr.gamma=0.1,0.2,0.5",
]
CODE = """
import torch

def plain(run):
    run.log({"mine": run.step})

def willing(run):
    run.log({"mine": run.step})
willing.shares_steps = True

def late(n, at):
    return 0.01 if n < at else 0.001

def pure(n, at):
    return late(n, at)
pure.shares_steps = True

class Net(torch.nn.Linear):
    def __init__(self, folder=None):
        super().__init__(1, 2)

class Loaded(Net):
    def __init__(self):
        super().__init__()
        self.bias.data.fill_(float(open(".bias").read()))

class Noise:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
    def __call__(self, examples):
        x, y = torch.utils.data.default_collate(examples)
        return x + torch.randn(x.shape, generator=self.generator), y

class Rows(torch.utils.data.TensorDataset):
    def __init__(self):
        x = torch.tensor([[float(word)] for word in open(".unnamed").read().split()])
        super().__init__(x, (x[:, 0] > 9).long())
"""
OWN = ["data=custom", "data.train._target_=mine.Rows", "model._target_=mine.Net", "train.batch_size=3"]

STREAM = [
    "data=custom",
    "data.train._target_=tests.distributed.subjects.Stream",
    "+data.train.rows=30",
    "train.epochs=1",
]


@pytest.fixture(autouse=True)
def mine(project):
    Path("mine.py").write_text(CODE)
    Path(".unnamed").write_text(" ".join(map(str, range(21))))


@pytest.fixture
def trained(monkeypatch):
    """Returns the steps that this process has really taken since it was last called."""
    steps, step = [], TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", lambda *arguments: steps.append(1) or step(*arguments))
    return lambda: len([steps.pop() for _ in range(len(steps))])


def assert_as_alone(cli, *sweep):
    assert cli("-m", *sweep, "run.share=false", "run.root=alone").status == 0
    assert_same_runs("outputs", "alone")


def taken(run):
    return next((attempt["shared_from"]["step"] for attempt in read_attempts(run) if "shared_from" in attempt), 0)


def random_grid(rng):
    def some(values):
        return ",".join(map(str, rng.sample(values, 2)))

    budget = rng.choice([f"train.epochs={some([2, 3, 5])}", f"train.max_steps={some([7, 13, 15, 22])}"])
    dropout = "+scheduler.drop={target:model.*.p,type:multistep,initial_value:0.3,milestones:[6],gamma:0.5,event:%s}"
    schedules = rng.choice(
        [
            ["scheduler=multistep", f"scheduler.lr.milestones={some(['[1]', '[2]', '[1,2]'])}"],
            ["scheduler=multistep", "scheduler.lr.unit=step,epoch", "scheduler.lr.milestones=[5]"],
            ["scheduler=wsd", "scheduler.lr.warmup=2", f"scheduler.lr.decay={some([0.2, 0.5, 3])}"],
            ["scheduler=cosine", "scheduler.lr.warmup=4"],
            ["scheduler=plateau", "scheduler.lr.patience=0", "scheduler.lr.threshold=0.5"],
            [dropout % rng.choice(["before_step", "after_step", "after_epoch"]), "scheduler.drop.gamma=0.1,0.9"],
        ]
    )
    extras = ["train.ema=0.9", "train.eval_every=4", "train.accumulate=2", "model.batch_norm=true", "train.patience=1"]
    return [*SMALL, budget, *schedules, *rng.sample(extras, 2), f"optimizer.lr={rng.choice([0.01, 0.5])}"]


@pytest.mark.parametrize("seed", range(12))
def test_every_trial_of_a_random_grid_is_as_it_would_be_alone(cli, trained, seed):
    grid = random_grid(random.Random(seed))
    done = cli("-m", *grid)
    shared = trained()
    assert_as_alone(cli, *grid)
    assert shared < trained()
    assert "train.patience=1" in grid or f"will train {shared} steps" in done.err
    assert not list(Path().glob("outputs/*/checkpoints/branch-*"))


@pytest.mark.parametrize("seed", [20, 21, 22])
def test_a_random_grid_is_as_it_would_be_alone_after_sigkills(cli, spawn, seed):
    rng = random.Random(seed)
    grid = [*random_grid(rng), "run.checkpoint.every_steps=3"]
    for _ in range(3):
        assert exit_code(spawn("-m", *grid, first=kill_before_write(rng.randrange(8, 18)))) == -signal.SIGKILL
    assert cli("-m", *grid).status == 0
    assert_as_alone(cli, *grid)
    assert any(map(taken, runs().values()))


def test_sigkills_change_nothing(cli, spawn):
    rng, grid = random.Random(0), [*DECAYS, "train.epochs=6,8", "run.checkpoint.every_steps=7"]
    for _ in range(7):
        assert exit_code(spawn("-m", *grid, first=kill_before_write(rng.randrange(6, 22)))) == -signal.SIGKILL
    assert cli("-m", *grid).status == 0
    assert_as_alone(cli, *grid)
    assert sorted(map(taken, runs().values())) == [0, 20, 20, 30, 30, 30]
    assert not list(Path().glob("outputs/*/checkpoints/branch-*"))


def test_a_trial_is_an_ordinary_run_that_needs_no_sibling(cli, trained):
    assert "will train 50 steps, and saves 40" in cli("-m", *DECAYS).err
    assert trained() == 50
    last = max(runs().values(), key=lambda run: (run / "provenance.json").stat().st_mtime_ns)
    (attempt,) = read_attempts(last)
    assert attempt["shared_from"]["run"] in runs().keys() - {last.name}
    for run in set(runs().values()) - {last}:
        shutil.rmtree(run)
    points = EventAccumulator(str(last / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.step for point in points] == [line["step"] for line in history(last)]
    replayed = json.loads(cli("evaluate", last, "--step", "10", "--json").out)
    assert replayed["rows"] == 270


def test_a_longer_budget_and_a_widened_grid_train_only_what_is_new(cli, trained):
    cli("-m", *DECAYS)
    trained()
    wider = [*DECAYS, "scheduler.lr.gamma=0.1,0.2,0.5,0.7", "train.epochs=6,7"]
    assert "will train 30 steps" in cli("-m", *wider).err
    assert trained() == 10 + 4 * 5
    assert_as_alone(cli, *wider)
    trained()
    assert runner.run([*DECAYS[:-1], "scheduler.lr.gamma=0.1", "train.epochs=9"])["step"] == 45
    assert trained() == 10


def test_a_branch_point_is_kept_until_every_trial_has_begun(cli, trained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("runner.sharing.shared_steps.Sharing._read", lambda *_: 1 / 0)
        assert cli("-m", *DECAYS, "run.checkpoint.keep=1").status == 1
    assert [path.name for path in Path().glob("outputs/*/checkpoints/branch-*")] == ["branch-000000020"]
    trained()
    assert cli("-m", *DECAYS, "run.checkpoint.keep=1").status == 0
    assert (trained(), list(Path().glob("outputs/*/checkpoints/branch-*"))) == (20, [])


def test_trials_that_paused_before_their_branch_point_still_share_the_rest(cli, trained):
    cli("-m", *DECAYS, "run.pause_at=7")
    trained()
    assert "will train 43 steps" in cli("-m", *DECAYS).err
    assert trained() == 43
    assert_as_alone(cli, *DECAYS)
    for run in runs().values():
        points = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
        assert [point.step for point in points] == [line["step"] for line in history(run)]


def test_a_line_says_why_a_longer_run_cannot_go_on_from_a_shorter_one(cli):
    cli(*SMALL, "train.max_steps=12")
    assert "not shared, because it has not kept that step" in cli(*SMALL, "train.max_steps=20").err
    Path(".bias").write_text("1")  # A hidden file is not watched, so only the weights can show its change.
    cli(*OWN, "model._target_=mine.Loaded", "train.epochs=2")
    Path(".bias").write_text("2")
    assert "in its initial model" in cli(*OWN, "model._target_=mine.Loaded", "train.epochs=3").err


def test_a_restart_takes_nothing_from_earlier_runs_but_its_trials_share(cli, trained):
    cli("-m", *DECAYS)
    trained()
    cli("-m", *DECAYS, "run.resume=restart")
    assert trained() == 50
    runner.run([*DECAYS[:-1], "scheduler.lr.gamma=0.1", "train.epochs=7", "run.resume=restart"])
    assert trained() == 35


def test_a_run_that_stopped_early_gives_its_whole_course(trained):
    job = [*SMALL, "optimizer.lr=0", "train.patience=2"]
    for epochs, steps in (3, 15), (8, 0), (9, 0):  # The first ends at the step at which the others lose patience.
        result = runner.run([*job, f"train.epochs={epochs}"])
        assert trained() == steps
        assert_same_run(result, runner.run([*job, f"train.epochs={epochs}", "run.share=false", "run.root=alone"]))
        trained()


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_parallel_trials_wait_for_their_branch_point(cli, launcher):
    pytest.importorskip("joblib" if launcher == "joblib" else "submitit")
    grid = [*DECAYS[:-1], "scheduler.lr.gamma=0.1,0.5"]
    assert cli("-m", *grid, f"hydra/launcher={launcher}").status == 0
    assert sorted(map(taken, runs().values())) == [0, 20]
    assert_as_alone(cli, *grid)


def test_two_processes_on_one_root_train_the_trunk_once(cli, spawn):
    processes = [spawn("-m", *DECAYS, name=name) for name in "ab"]
    assert list(map(exit_code, processes)) == [0, 0]
    assert sorted(map(taken, runs().values())) == [0, 20, 20]
    assert_as_alone(cli, *DECAYS)


@pytest.mark.parametrize(
    ("more", "steps", "reason"),
    [
        (["callbacks=[{_target_:mine.plain}]"], 25, "mine.plain is handed the run"),
        (["callbacks=[{_target_:mine.willing}]"], 16, None),
        (["run.checkpoint.keep_best=1"], 25, "run.checkpoint.keep_best"),
        (["run.checkpoint.keep_every=4"], 21, "run.checkpoint.keep_every"),
        (["scheduler=torch"], 25, "scheduler.lr differs"),
        (OWN, 15, None),
        ([*OWN, "+model.folder=${hydra:runtime.output_dir}"], 25, "output_dir"),
        (["+epochs=2,3", "train.epochs=${epochs}"], 15, None),
        (["seed=0,1", "train.epochs=2"], 20, None),
        (["+repeat=0,1", "train.epochs=2"], 20, None),
        ([*OWN, "+data.collate._target_=mine.Noise", "run.workers=0", "train.epochs=2"], 10, None),
        ([*STREAM, "train.max_steps=10,15"], 25, "train.eval_every"),
        ([*STREAM, "train.max_steps=10,15", "train.eval_every=5"], 15, None),
        (["train.epochs=2", "scheduler.lr.event=before_step,after_step"], 20, "target or event"),
    ],
)
def test_what_shares_and_one_line_for_what_does_not(cli, trained, more, steps, reason):
    base = [] if more[0] == "data=custom" else SMALL
    done = cli("-m", *base, "train.epochs=2,3", *more)
    assert (done.status, trained()) == (0, steps), done.err
    lines = [line for line in done.err.splitlines() if "could share" in line]
    assert [reason in line for line in lines] == [True] * bool(reason)
    assert_as_alone(cli, *base, "train.epochs=2,3", *more)


@pytest.mark.parametrize(("curve", "steps"), [("late", 20), ("pure", 14)])
def test_a_curve_of_the_users_is_compared_only_if_it_allows_that(cli, trained, curve, steps):
    grid = [
        *SMALL,
        "train.epochs=2",
        "scheduler.lr=null",
        f"+scheduler.own={{target:optimizer.lr,type:mine.{curve},at:6}}",
    ]
    assert cli("-m", *grid, "scheduler.own.at=6,8").status == 0
    assert trained() == steps
    assert_as_alone(cli, *grid, "scheduler.own.at=6,8")


def resume_with(*overrides, **options):
    def spoil(job):
        runner.run([*job, "run.pause_at=4"])
        runner.run([*job, *overrides], **options)

    return spoil


def edit(path, old, new):
    def spoil(job):
        runner.run(job)
        Path(path).write_text(Path(path).read_text().replace(old, new))
        sys.modules.pop("mine", None)

    return spoil


def damage(pattern):
    def spoil(job):
        for path in Path(runner.run(job)["dir"]).glob(pattern):
            path.write_bytes(path.read_bytes()[:-9])

    return spoil


def as_release_1(job):
    path = Path(runner.run(job)["dir"]) / "provenance.json"
    path.write_text(json.dumps({"attempts": [*read_attempts(path.parent), {"step": 4}]}))


SPOILERS = {
    "a callback from Python": lambda job: runner.run(job, callbacks=[lambda run: None]),
    "resumed with one": resume_with(callbacks=[lambda run: None]),
    "begun with one": lambda job: (kill_at(4, *job, "run.checkpoint.every_steps=2"), runner.run(job)),
    "forced": resume_with("run.resume=force"),
    "resumed with other threads": resume_with("run.threads=2"),
    "another log_every": lambda job: runner.run([*job, "run.log_every=2"]),
    "another evaluation batch": lambda job: runner.run([*job, "run.eval_batch_size=1"]),
    "edited code": edit("mine.py", "> 9", "> 8"),
    "a file that the config does not name": edit(".unnamed", "1", "2"),
    "a damaged checkpoint": damage("checkpoints/*/tensors*"),
    "a damaged history": damage("metrics.jsonl"),
    "no provenance": damage("provenance.json"),
    "resumed by release 1": as_release_1,
}


@pytest.mark.parametrize("name", [None, *SPOILERS])
def test_only_an_untouched_run_is_a_donor(trained, name):
    SPOILERS.get(name, runner.run)([*OWN, "train.epochs=2"])
    trained()
    runner.run([*OWN, "train.epochs=3"])
    assert trained() == (15 if name else 5)


def test_replaced_data_is_not_shared_and_a_line_says_so(cli, trained):
    job = ["data=table", "data.path=t.csv", "data.target=y", "train.batch_size=7"]
    for epochs, last in (2, "a"), (3, "b"):
        Path("t.csv").write_text("x,y\n" + "1.5,a\n2.5,b\n" * 9 + f"1.5,b\n2.5,{last}\n")
        done = cli(*job, f"train.epochs={epochs}")
        assert trained() == 2 * epochs
    assert "not shared, because t.csv has changed" in done.err


def test_trials_that_store_frozen_tensors_once_and_start_from_another_run_share(cli, trained):
    source = runner.run([*SMALL, "train.epochs=1", "run.root=source"])["dir"]
    grid = [*DECAYS, f"init.source={source}", "init.freeze=[layers.hidden]", "run.checkpoint.frozen=once"]
    trained()
    done = cli("-m", *grid)
    assert (done.status, trained()) == (0, 50), done.err
    assert_as_alone(cli, *grid)
    first, *others = sorted(runs().values(), key=taken)
    shutil.rmtree(first)
    shutil.rmtree(source)
    assert cli("evaluate", others[0]).status == 0
