"""The filters of `list`, the record of a sweep's runs, and tables in a narrow terminal."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from rich.cells import cell_len

import runner
from runner.sweep.membership import SweepRecord
from tests.sweep.test_leaderboard import make_run

SMALL = ["model.width=4", "model.depth=1", "train.batch_size=512", "train.epochs=1"]
ODD = "a,b=<i>'c'</i>/../é: \"d\""


@pytest.fixture
def losses(cli):
    for loss, tags, values in [
        (0.1, ["base"], {"lr": 0.01}),
        (0.2, ["base", ODD], {"lr": 0.001, "target": ODD}),
        (0.3, [], {"lr": 0.01, "model": "cnn"}),
        (0.4, ["a"], {"lr": 1.0, "target": "a"}),
    ]:
        run = make_run(loss, root="outputs", **values)
        run.write_config(run.read_config() | {"tags": tags})
    return lambda *flags: [row["metrics"]["val/loss"] for row in json.loads(cli("list", "--json", *flags).out)]


def test_a_key_that_is_left_out_of_the_id_matches_its_default(losses):
    for where in "init.step=null", "data.split.fold=null", "sampler.kind=shuffle", "sampler=shuffle":
        assert losses("--where", where) == [0.1, 0.2, 0.3, 0.4]
    run = make_run(0.5, root="outputs", lr=0.5)
    run.write_config(run.read_config() | {"init": {"step": 3}, "sampler": {"_target_": "mine.Order"}})
    assert losses("--where", "sampler.kind=shuffle") == [0.1, 0.2, 0.3, 0.4]
    assert (losses("--where", "init.step=null"), losses("--where", "init.step=3")) == ([0.1, 0.2, 0.3, 0.4], [0.5])


def test_filters_by_tag_value_and_rank_combine(losses):
    assert losses("--tag", "base") == [0.1, 0.2]
    assert losses("--tag", "base", "--tag", ODD) == losses("--where", f"data.target={ODD}") == [0.2]
    assert losses("--where", "optimizer.lr=1e-2") == losses("--where", "lr=0.01") == [0.1, 0.3]
    assert losses("--where", "lr=1", "--where", "lr=0.001") == [0.2, 0.4]
    assert losses("--where", "lr=0.01", "--where", "model=cnn") == losses("--where", "layers=[]") == [0.3]
    assert losses("--where", "lr=0.01", "--best", "1", "--s", "val/accuracy") == [0.3]
    assert losses("--where", "state=running") == []
    chosen = runner.list_runs(tags=["base"], where={"lr": {0.001, 1}, "seed": 0}, best=3)
    assert [row["metrics"]["val/loss"] for row in chosen] == [0.2]


@pytest.mark.parametrize("command", ["list", "board"])
def test_a_mistake_in_a_filter_is_explained(losses, cli, command):
    for flags, message in [
        (["--where", "optimiser.lr=1"], "Did you mean 'optimizer.lr'"),
        (["--where", "lr"], "expected KEY=VALUE"),
        (["--best", "0"], "at least 1"),
        (["--last-sweep"], "Run the sweep's command again"),
    ]:
        done = cli(command, *flags)
        assert (done.status, message in done.err) == (2, True), done.err


def test_a_sweep_ends_with_a_command_that_selects_its_runs(cli):
    def sweep(*overrides):
        done = cli("-m", *SMALL, 'run.root="-my runs\'"', *overrides)
        command = shlex.split(done.err.splitlines()[-1])
        assert (command[:4], "board" in done.out) == (["python", "-m", "runner", "board"], False)
        return command[4:]

    def listed(*arguments):
        return {Path(row["dir"]).name for row in json.loads(cli("list", "--json", *arguments).out)}

    first, second = sweep("seed=0,1"), sweep("seed=1,2")
    assert (len(listed(*first)), len(listed(*second)), len(listed(*first) & listed(*second))) == (2, 2, 1)
    assert listed(".", "--last-sweep") == listed(*second)
    assert sweep("seed=1,2") == second
    assert sweep("seed=0,1") != first
    assert listed(".", "--last-sweep") == listed(*first)
    assert "no sweep '../x'" in cli("list", ".", "--sweep", "../x").err
    pytest.importorskip("optuna")
    searched = sweep("hydra/sweeper=search", "hydra.sweeper.n_trials=1", "optimizer.lr=interval(0.01,0.1)")
    assert listed(*searched) == listed(".") - listed(*first) - listed(*second) != set()


def test_a_record_spans_roots_and_is_done_without_where_it_cannot_be_written(project):
    record = SweepRecord(["runs/a/one", "runs/b/two"])
    assert record.board_arguments() == [str(project / "runs"), "--sweep", record.id]
    Path("other").mkdir()
    Path("other/.sweeps").touch()
    assert SweepRecord(["other/one"]).board_arguments() == ["other"]


@pytest.mark.parametrize("width", [30, 50, 80, 120])
def test_tables_fit_a_terminal_and_a_pipe_loses_nothing(cli, monkeypatch, width):
    runs = [
        make_run(seed + lr, "outputs", lr=lr, seed=seed, target="数据" * lr * 9) for lr in (1, 2) for seed in (0, 1)
    ]
    whole = cli("list").out, cli("list", "--csv").out
    monkeypatch.setenv("COLUMNS", str(width))
    assert cli("list").out == whole[0]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    tables, _, commands = cli("list").out.partition("Run the best config")
    assert max(map(cell_len, tables.splitlines())) <= width
    assert all(run.id in tables for run in runs)
    assert "3.0000" in tables
    assert ("No room for" in tables) == (width < 120)
    assert whole[0].endswith(commands)
    assert cli("list", "--csv").out == whole[1]


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_narrow_table_still_marks_a_run_that_is_unfinished_or_spans_a_change(cli, monkeypatch, seeds):
    mixed = {"status": "paused", "changes": [{"kind": "code", "step": 5, "what": "net.py has changed"}]}
    for seed in range(seeds):
        make_run(seed + 1, "outputs", None if seed else mixed, lr=seed, seed=seed, target="a long name " * seed)
    monkeypatch.setenv("COLUMNS", "52")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    header, first = cli("list").out.splitlines()[1:3]
    assert header.split() == ["#", "val/loss", "changes", "state", "dir"]
    assert first.split()[2] == "code"
    assert first.split()[-2] == "paused"


def test_narrow_means_lose_an_empty_column_of_changes_before_a_key(cli, monkeypatch):
    make_run(9, "outputs", {"status": "paused", "changes": [{"kind": "code", "step": 5}]}, seed=2)
    for lr, seed in (1, 0), (1, 1), (2, 0), (2, 1):
        make_run(lr + seed, "outputs", lr=lr, seed=seed)
    monkeypatch.setenv("COLUMNS", "36")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    means = cli("list").out.partition("of finished runs:\n")[2]
    assert means.splitlines()[0].split() == ["#", "val/loss", "lr", "seeds"]


def test_a_narrow_table_loses_a_key_that_follows_from_another_before_one_that_tells_runs_apart(cli, monkeypatch):
    for loss, target, seed in (1, "a", 0), (2, "b", 1), (3, "a", 0):
        make_run(loss, "outputs", target=target, seed=seed, lr=0.2 if loss == 3 else 0.1)
    monkeypatch.setenv("COLUMNS", "38")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("list").out.splitlines()[1].split() == ["#", "val/loss", "seed", "lr", "dir"]
