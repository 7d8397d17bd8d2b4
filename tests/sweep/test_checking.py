"""What happens before a sweep's first trial: the limits on its size, and the work and progress of its checks."""

import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from hydra.types import RunMode

from runner.cli import config_files, inspection, multirun
from runner.cli.composing import Composer
from runner.cli.shorthands import FileCache
from runner.datasets import cache
from runner.sweep import progress_bar, space

CUBE = "seed=range(1000) model.width=range(1,1001) train.epochs=range(1,1001)"
SEARCH = "hydra/sweeper=search optimizer.lr=0.1,0.2"


def make_plan(*overrides):
    composer = Composer()
    return multirun._make_plan(composer, composer.compose(overrides, RunMode.MULTIRUN), overrides, FileCache())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=range(1000000000)", "1,000,000,000 combinations (1,000,000,000 of seed), and the limit is 100,000"),
        ("seed=shuffle(range(1000000000))", "the limit is 100,000"),
        ("optimizer.lr=range(0,1,1e-12)", "the limit is 100,000"),
        ("optimizer.lr=range(0,inf,0.5)", "this range never ends"),
        ("seed=range(0,5,0)", "this range never ends"),
        (CUBE, "(1,000 of seed x 1,000 of model.width x 1,000 of train.epochs), and the limit is 100,000"),
        (f"{SEARCH} model.width=range(1,1000000000)", "the limit in a search is 1,000,000"),
        (f"{SEARCH} {CUBE} hydra.sweeper.mean_over=[seed,model.width,train.epochs]", "the limit is 100,000"),
    ],
)
def test_a_huge_sweep_is_refused_before_its_values_are_listed(cli, overrides, message):
    done = cli("-m", *overrides.split())
    assert done.status == 2
    assert message in done.err


def test_a_search_never_lists_its_space(project, monkeypatch):
    pytest.importorskip("optuna")
    trial = next(iter(make_plan("hydra/sweeper=search", *CUBE.split())))
    assert list(trial.values) == ["seed", "model.width", "train.epochs"]
    monkeypatch.setattr(space, "_MAX_DRAWS", 0)  # As if every draw had been tried before.
    tried = [{"values": {"a": "0"}, "state": "open"}]
    assert space.propose({"a": space.Interval(0, 10**12, whole=True)}, tried, 0) == {"a": "1"}


def nested(reference, anchor=""):
    lines = [f"k{n}: {anchor.format(n)} [{', '.join([reference.format(n - 1) if n else '1'] * 10)}]" for n in range(10)]
    return "# @package _global_\n" + "\n".join(lines)


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("conf/experiment/big.yaml", "experiment=big"),
        ("conf/experiment/big.yaml", "-m experiment=big seed=0,1"),
        ("conf/experiment/big.yaml", "--cfg job experiment=big"),
        ("conf/sampler/big.yaml", "inspect sampler=big"),
        ("conf/big.yaml", "--config-name big"),
        ("shared/experiment/big.yaml", "hydra.searchpath=[file://shared] experiment=big"),
        ("shared/experiment/big.yaml", "hydra.searchpath=[pkg://shared] experiment=big"),
    ],
)
def test_nested_aliases_are_refused_in_any_config_file(cli, file, arguments):
    Path(file).parent.mkdir(parents=True)
    Path(file).parents[1].joinpath("__init__.py").touch()
    Path(file).write_text(nested("*k{}", "&k{}"))
    done = cli(*arguments.split())
    assert done.status == 2
    assert "big.yaml: its YAML aliases (*name) add 12,345,678,990 values, and the limit is 10,000" in done.err


@pytest.mark.parametrize("reference", ["'${{k{}}}'", "'${{..k{}}}'"])
def test_nested_interpolations_are_refused_and_ordinary_aliases_are_not(cli, reference):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/big.yaml").write_text(nested(reference))
    assert "the limit is 100,000" in cli("experiment=big").err
    Path("conf/experiment/big.yaml").write_text("# @package _global_\nseed: &n 3\ntrain: {epochs: *n}")
    assert Composer().job(["experiment=big"]).config.train.epochs == 3


def test_a_grid_reads_each_file_builds_each_config_and_loads_each_data_set_once(project, monkeypatch):
    calls = Counter()

    def count(owner, name, key):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kw: calls.update([key(*args)]) or real(*args, **kw))

    overrides = ["train.epochs=1,2", "data.split.folds=3", "data.split.fold=range(3)", "seed=0,1"]
    composer = Composer()
    config = composer.compose(overrides, RunMode.MULTIRUN)
    count(config_files, "_parse", lambda _, path: path.removesuffix(".yaml"))
    count(inspection, "dry_run", lambda *_: "builds")
    count(cache, "load_data", lambda *_: "loads")
    plan = multirun._make_plan(composer, config, overrides, FileCache())
    assert (calls.pop("builds"), calls.pop("loads"), set(calls.values())) == (6, 3, {1})
    assert [trial.course.steps for trial in plan.items] == [32] * 6 + [64] * 6


def test_trials_composed_from_reused_files_equal_those_composed_alone(project):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/a.yaml").write_text("# @package _global_\ntrain: {epochs: 2}\nmodel: {width: 8}")
    Path("conf/experiment/b.yaml").write_text("# @package _global_\ntrain: {batch_size: 9}\nscheduler: {lr: null}")
    plan = make_plan("experiment=b,a", "scheduler=step,wsd", "optimizer.lr=0.1,0.2")
    assert plan.size == 6  # Without its schedule, b is the same under both schedulers.
    assert [trial.job.raw for trial in plan.items] == [Composer().job(trial.job.overrides).raw for trial in plan.items]


def test_seeds_share_no_dry_run_under_a_sampler_whose_epoch_may_depend_on_them(project):
    Path("own.py").write_text("def rows(seed): return list(range(32 * (1 + seed % 50)))")
    plan = make_plan("sampler=custom", "sampler._target_=own.rows", "seed=0,1")
    assert plan.items[0].course.steps != plan.items[1].course.steps


@pytest.mark.parametrize("terminal", [False, True])
def test_a_large_sweep_shows_the_progress_of_its_checks(cli, monkeypatch, terminal):
    monkeypatch.setattr(progress_bar, "MIN_ITEMS", 3)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    done = cli("-m", "train.max_steps=1", "model.width=4,5,6")
    for activity in ("Composing configs", "Checking configs"):
        assert re.search(rf"{activity} .*━.*3/3" if terminal else rf"{activity}: 0/3\n{activity}: 3/3", done.err)
