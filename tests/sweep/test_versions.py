"""Sweeps while code and data change."""

import json
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from torch import nn

import runner
from runner.cli.composing import Composer
from runner.cli.shorthands import FileCache
from runner.experiment.launch import launch
from tests.editing import JOB, NET, OWN_NET, OWN_TABLE, forget_imports, write, write_net, write_table
from tests.resuming import Killed
from tests.runs import ENV

SAVE_DURING_TRIAL = """
from pathlib import Path
from hydra.experimental.callback import Callback

def save(runner):
    if Path("edit").exists():
        Path("edit").unlink()
        Path("net.py").write_text(Path("net.py").read_text().replace("Dropout(0.1)", "Dropout(0.9)"))
        Path("layers.py").write_text("raise SystemExit")
        for config in Path("conf/experiment").glob("*.yaml"):
            config.write_text("train: {epochs: [")
"""
SEARCH = ["hydra/sweeper=search", "hydra.sweeper.n_trials=3", "hydra.sweeper.prune_at=[0.5]"]


@pytest.fixture(autouse=True)
def _files(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENV["PYTHONPATH"])
    write_net()
    write_table()


def scores(root):
    results = [json.loads(path.read_text()) for path in Path(root).glob("*/result.json")]
    return sorted(result["metrics"]["val/loss"] for result in results)


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
def test_queued_trials_run_the_code_as_it_was_submitted(cli, launcher):
    pytest.importorskip({"basic": "hydra"}.get(launcher, launcher.removesuffix("_local")))
    net = "import importlib\n" + NET.replace("nn.ReLU", "importlib.import_module('layers').ReLU")
    write({"net.py": net, "layers.py": "from torch.nn import ReLU"})
    write({"conf/experiment/e.yaml": "# @package _global_\nname: e"})
    sweep = ["-m", "experiment=e", *JOB, "seed=0,1"]
    assert cli(*sweep, "run.root=undisturbed").status == 0
    forget_imports()
    # This edit comes after the trials are planned, and before any worker has imported anything.
    write(
        {
            "hook.py": SAVE_DURING_TRIAL + "class Hook(Callback):\n    def on_job_start(self, **_): save(None)",
            "edit": "",
        }
    )
    hook = "+hydra.callbacks.edit._target_=hook.Hook"
    assert cli(*sweep, f"hydra/launcher={launcher}", hook).status == 0
    assert scores("outputs") == scores("undisturbed")
    assert [path.read_text() for path in Path("outputs").glob("*/code/net.py")] == [net] * 2
    forget_imports()
    alone = cli(*JOB, "seed=1")
    assert (alone.status, "net.py has changed" in alone.err) == (2, True)


def test_a_launchers_worker_need_not_find_a_structured_configs_class_by_name(monkeypatch):
    script = types.ModuleType("a_script")
    monkeypatch.setitem(sys.modules, "a_script", script)
    exec("import dataclasses\n@dataclasses.dataclass\nclass Extra:\n    width: int = 3", vars(script))
    monkeypatch.setitem(ConfigStore.instance().repo, "extra", {})
    ConfigStore.instance().store(group="extra", name="a", node=script.Extra)
    composer, files = Composer(), FileCache()
    with composer.loader.reusing_files(files):
        config = composer.compose(["+extra=a"])
    del script.Extra  # A worker has another `__main__`.
    assert composer.loader.with_files(files).load_sweep_config(config, ["+extra=a"]).extra.width == 3


def test_a_file_that_is_saved_during_the_first_trial_is_not_recorded_for_the_second(cli):
    write({"editor.py": SAVE_DURING_TRIAL, "edit": ""})
    assert cli("-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH, "callbacks=[{_target_:editor.save}]").status == 0
    assert [path.read_text() for path in Path("outputs").glob("*/code/net.py")] == [NET] * 3


@pytest.mark.parametrize(
    ("space", "edit"),
    [(["seed=0,1"], lambda: write_table(1)), (["optimizer.lr=interval(0.01,0.1)", *SEARCH], lambda: write_net("Tanh"))],
    ids=["grid", "search"],
)
def test_a_sweep_forks_and_undoing_the_edit_finds_the_first_again(cli, space, edit):
    sweep = ["-m", *JOB, *space]
    first = cli(*sweep, "run.resume=fork")
    edit()
    assert cli(*sweep).status == 2
    forked = cli(*sweep, "run.resume=fork")
    assert (forked.status, cli(*sweep, "run.root=fresh").status) == (0, 0)
    assert set(scores("fresh")) < set(scores("outputs"))
    assert not {word for word in forked.out.split() if word.startswith("outputs/")} & set(first.out.split())
    before = scores("outputs")
    assert cli(*sweep).out == forked.out
    write_net()
    write_table()
    assert cli(*sweep, "run.resume=fork").out == cli(*sweep).out == first.out
    assert scores("outputs") == before


def test_a_grid_does_not_take_an_initializer_in_another_order_for_the_same_trial(cli):
    for name, keys in ("a", "'*': zeros, weight: ones"), ("b", "weight: ones, '*': zeros"):
        layers = f"[Flatten, {{layer: Linear, initializer: {{{keys}}}}}]"
        write({f"conf/experiment/{name}.yaml": f"# @package _global_\nmodel: {{layers: {layers}}}"})
    swept = cli("-m", "experiment=a,b", "train.max_steps=2")
    assert (swept.status, "initializer has the order" in swept.err) == (2, True)
    assert cli("-m", "experiment=a,b", "train.max_steps=2", "run.resume=fork").status == 0
    assert len(scores("outputs")) == 2


def test_a_search_has_a_study_for_each_version_of_a_module_that_is_loaded_by_name(cli):
    write({"net.py": "import importlib\n" + NET.replace("nn.ReLU", "importlib.import_module('act').Layer")})
    shown = {}
    for layer in ("ReLU", "Tanh", "ELU") * 2:
        forget_imports()
        write({"act.py": f"from torch.nn import {layer} as Layer"})
        done = cli("-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH, "run.resume=fork")
        assert (done.status, done.out) == (0, shown.setdefault(layer, done.out))
        study = next(line for line in done.err.splitlines() if "search is kept" in line)
        assert study in cli("-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH).err  # `auto` finds it too.
    studies = [json.loads(path.read_text())["trials"] for path in Path("outputs").glob(".sweeps/*/study.json")]
    assert len({trials[0]["cost"] for trials in studies}) == len(studies) == 3


REPLACE_AFTER_TRIAL = """
from pathlib import Path

def replace(run, old, new):
    if Path(new).exists():
        Path(new).replace(old)
"""


def replacing(old, new):
    """A callback that moves `new` over `old` at the end of the first trial, without making either an input."""
    write({"swap.py": REPLACE_AFTER_TRIAL.replace("old, new):", f"old={old!r}, new={new!r}):")})
    return "callbacks=[{_target_:swap.replace,event:end}]"


@pytest.mark.parametrize("group", [[], ["sampler=shuffle"]])
def test_a_search_keeps_the_config_files_as_they_were_submitted(cli, group):
    experiment = "# @package _global_\ntrain: {{epochs: {}, batch_size: 14}}"
    write({"conf/experiment/e.yaml": experiment.format(2), "edited": experiment.format(1)})
    search = ["-m", "experiment=e", *OWN_NET, *OWN_TABLE, "optimizer.lr=interval(0.01,0.1)", *SEARCH, *group]
    assert cli(*search, replacing("conf/experiment/e.yaml", "edited")).status == 0
    assert not Path("edited").exists()
    assert [json.loads(path.read_text())["steps"] for path in Path("outputs").glob("*/result.json")] == [6] * 3


def test_a_search_warns_when_it_prunes_across_versions_of_its_data(cli):
    search = ["-m", *JOB, "optimizer.lr=interval(0.1,0.2)", *SEARCH, replacing("d.csv", "noise.csv")]
    write({"noise.csv": "x,y\n" + "".join(f"{row % 2},{row // 2 % 2}\n" for row in range(60))})
    assert "d.csv has changed during the search" in cli(*search).err
    write_table()
    again = cli(*search)
    assert (again.status, "pruned under another version: d.csv has changed" in again.err) == (0, True)
    for _ in range(2):
        forked = cli(*search, "run.resume=fork")
        assert (forked.status, "d.csv has changed" in forked.err) == (0, False)


ROWS = """
import functools, numpy, torch

@functools.cache
def read(path):
    return torch.tensor(numpy.loadtxt(path, delimiter=",", skiprows=1), dtype=torch.float32)

def rows(path):
    return torch.utils.data.TensorDataset(read(path)[:, :1], read(path)[:, 1].long())
"""


def test_a_datasets_cache_is_emptied_when_its_file_is_replaced_and_only_then(cli):
    write({"rows.py": ROWS, "new.csv": "x,y\n" + "".join(f"{row},{row % 2}\n" for row in range(60))})
    job = ["data=custom", "data.train._target_=rows.rows", "+data.train.path=d.csv", replacing("d.csv", "new.csv")]
    assert cli("-m", *job, "train.max_steps=2", "seed=0,1,2").status == 0
    assert sys.modules["rows"].read.cache_info().hits == 3
    forget_imports()
    assert cli("-m", *job, "train.max_steps=2", "seed=1,2", "run.root=fresh").status == 0
    assert set(scores("fresh")) < set(scores("outputs"))


def test_a_search_does_not_take_a_datasets_own_new_file_for_other_data(cli):
    writing = "    open(f'{path}/cache-{scale}', 'w').close()\n    return rows(f'{path}/d.csv')"
    write({"rows.py": f"{ROWS}\ndef cached(path, scale):\n{writing}", "raw/d.csv": Path("d.csv").read_text()})
    job = ["data=custom", "data.train._target_=rows.cached", "+data.train.path=raw", "train.max_steps=2"]
    done = cli("-m", *job, "+data.train.scale=interval(1,5)", *SEARCH)
    assert (done.status, "during the search" in done.err) == (0, False)


def test_the_best_runs_command_gives_that_run_after_a_config_file_was_edited(cli):
    for epochs in 9, 1:
        write({"conf/experiment/e.yaml": f"# @package _global_\ntrain: {{epochs: {epochs}}}"})
        assert cli("experiment=e", *OWN_NET, *OWN_TABLE).status == 0
    command = shlex.split(cli("list").out.partition("Run the best config:")[2].splitlines()[1])
    best = json.loads(cli("list", "--json").out)[0]
    assert best["epoch"] == 9
    assert Path(best["dir"]).name in cli(*command[3:]).out


@pytest.mark.parametrize("flags", [["--config-name", "main"], ["--config-dir", "alt", "experiment=e"], ["-cp", "alt"]])
def test_so_it_does_if_a_flag_chose_the_config_files(cli, flags):
    own = "train: {epochs: 2}\nmodel: {width: 4}"
    write(
        {"conf/main.yaml": f"defaults: [config, _self_]\n{own}", "alt/experiment/e.yaml": f"# @package _global_\n{own}"}
    )
    write({"alt/project_defaults.yaml": own})
    assert cli("-m", *flags, "optimizer.lr=0.01,0.02").status == 0
    command = shlex.split(cli("list").out.partition("Run the best config:")[2].splitlines()[1])
    assert "already finished" in cli(*command[3:]).err
    assert "a run's config.yaml has none" in cli(*command[3:], "scheduler=cosine").err


def test_or_if_a_search_path_did(cli):
    write({"alt/experiment/e.yaml": "# @package _global_\ntrain: {epochs: 1}"})
    assert cli("-m", "hydra.searchpath=[file://alt]", "experiment=e", "seed=0,1").status == 0
    command = shlex.split(cli("list").out.partition("Run the best config:")[2].splitlines()[1])
    assert "already finished" in cli(*command[3:]).err


def test_a_python_call_keeps_its_search_path(cli):
    write({"alt/experiment/e.yaml": "# @package _global_\ntrain: {epochs: 1}"})
    overrides = ["hydra.searchpath=[file://alt]", "experiment=e"]
    runner.run(overrides, model=nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    assert "runner.run(['hydra.searchpath=[file://alt]', " in (board := cli("list").out)
    assert "'experiment=e'], model=...)" in board


def test_only_other_code_puts_stored_code_in_the_best_runs_command(cli):
    for rule in 0, 1:
        write_table(rule=rule)
        cli(*JOB, "run.resume=fork")
    board = cli("list").out
    assert ("run.resume=fork" in board, "--stored-code" in board) == (True, False)


def test_the_best_runs_command_names_its_version_if_a_filter_hides_another(cli):
    for activation in "ReLU", "Tanh":
        write_net(activation)
        cli("-m", *JOB, "seed=0,1", "run.resume=fork")
    board = cli("list", "--last-sweep").out
    assert ("The best score belongs to code_version" in board, "--stored-code" in board) == (True, True)


def studies(root="outputs"):
    return [json.loads(path.read_text())["trials"] for path in Path(root).glob(".sweeps/*/study.json")]


def test_a_search_knows_its_version_after_its_runs_are_deleted(cli):
    search, warning = ["-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH], "Your code has changed since"
    assert cli(*search).status == 0
    for run in Path("outputs").glob("d-*"):
        shutil.rmtree(run)
    for root, activation in ("same", "ReLU"), ("edited", "Tanh"):
        write_net(activation, comment="# This is no change.\n")
        shutil.copytree("outputs", root)
        assert (warning in cli(*search, f"run.root={root}").err) == (root == "edited")
    assert warning not in cli(*search, "run.resume=fork").err
    assert cli(*search, "run.root=fresh").status == 0
    assert (len(studies()), studies("fresh")[0] in studies()) == (2, True)


def test_a_search_that_failed_before_any_score_goes_on_under_the_fixed_code(cli):
    search = ["-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH]
    write({"net.py": f"{NET}\nraise KeyError"})
    assert cli(*search).status == 1
    write_net()
    for _ in range(2):
        fixed = cli(*search)
        assert (fixed.status, "has changed" in fixed.err) == (0, False)


def test_a_search_that_pauses_in_a_forked_trial_keeps_its_study(cli):
    assert cli(*JOB).status == 0
    write_net("Tanh")
    search = ["-m", *(key for key in JOB if "lr=" not in key), "optimizer.lr=0.03,0.01", *SEARCH, "run.resume=fork"]
    for pause_at in (2, 4, "null"):
        cli(*search, "hydra.sweeper.n_trials=1", f"run.pause_at={pause_at}")
    assert [trial["values"] for trials in studies() for trial in trials] == [{"optimizer.lr": "0.03"}]


def test_a_cache_that_a_dataset_writes_among_its_data_is_no_change_to_a_search(cli):
    rows = """
import pathlib, torch
def rows(path):
    pathlib.Path(path, "cache.bin").write_text("made")
    return torch.utils.data.TensorDataset(torch.arange(120.0).view(60, 2), torch.arange(60) % 2)
"""
    write({"rows.py": rows, "folder/raw.txt": ""})
    own = ["data=custom", "data.train._target_=rows.rows", "+data.train.path=folder", "train.epochs=2"]
    for _ in range(2):
        done = cli("-m", *own, "optimizer.lr=interval(0.01,0.1)", *SEARCH, "run.resume=fork")
        assert (done.status, "has changed" in done.err, len(studies())) == (0, False, 1)


def test_a_paused_search_forks_after_an_edit_to_a_module_that_is_loaded_by_name(cli):
    write({"net.py": "import importlib\n" + NET.replace("nn.ReLU", "importlib.import_module('act').Layer")})
    for layer in "ReLU", "Tanh":
        forget_imports()
        write({"act.py": f"from torch.nn import {layer} as Layer"})
        cli("-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH, "run.resume=fork", "run.pause_at=4")
    assert len({trials[0]["rungs"]["0.5"]["cost"] for trials in studies()}) == 2


def test_so_does_one_that_is_itself_a_fork(cli):
    for rate, layer in (0.1, "ReLU"), (0.2, "ReLU"), (0.2, "Tanh"):
        forget_imports()
        net = NET.replace("nn.ReLU", "importlib.import_module('act').Layer").replace("(0.1)", f"({rate})")
        write({"net.py": "import importlib\n" + net, "act.py": f"from torch.nn import {layer} as Layer"})
        cli("-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH, "run.resume=fork", "run.pause_at=4")
    assert len({trials[0]["rungs"]["0.5"]["cost"] for trials in studies()}) == 3
    shutil.rmtree(max(Path("outputs").glob("*/provenance.json"), key=lambda path: path.stat().st_mtime_ns).parent)
    cli("-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH, "run.resume=fork", "run.pause_at=4")
    assert len(studies()) == 3


TAKE_SECOND_TRIAL = """
import shutil

def take(run):
    if run.config.seed == 0:
        shutil.copytree("other", "outputs", dirs_exist_ok=True)
"""


@pytest.mark.parametrize("pause_at", ["null", 3])
def test_a_queued_trial_forks_if_another_version_has_taken_its_directory(cli, pause_at):
    write({"intruder.py": TAKE_SECOND_TRIAL})
    job = [*JOB, "callbacks=[{_target_:intruder.take,event:end}]"]
    write_net("Tanh")
    assert cli(*job, "seed=1", "run.root=other", f"run.pause_at={pause_at}").status == 0
    write_net()
    swept = cli("-m", *job, "seed=0,1")
    assert (swept.status, "has changed" in swept.err) == (0, False)
    assert cli(*job, "seed=1", "run.root=fresh").status == 0
    assert len(scores("outputs")) == 3
    assert {*scores("fresh"), *scores("other")} < set(scores("outputs"))


KILL_SECOND_TRIAL = """
from pathlib import Path
from tests.resuming import Killed

def kill(run):
    if Path("kill").exists() and run.step == 5 and len(list(Path("outputs").glob("d-*"))) == 2:
        raise Killed
"""


def test_a_search_keeps_its_study_when_an_edit_took_the_directory_of_a_killed_trial_and_is_undone(cli):
    write({"killer.py": KILL_SECOND_TRIAL, "kill": ""})
    search = ["-m", *JOB[:-1], "callbacks=[{_target_:killer.kill}]", "optimizer.lr=interval(0.01,0.1)", *SEARCH]
    search += ["run.resume=fork", "hydra.sweeper.keep=0.9"]
    with pytest.raises(Killed):
        cli(*search)
    Path("kill").unlink()
    for activation in "Tanh", "ReLU":
        write_net(activation)
        assert cli(*search).status == 0
    assert cli(*search, "run.root=fresh").status == 0
    costs = [[trial["cost"] for trial in trials] for trials in (*studies("fresh"), *studies())]
    assert (len(costs), costs.count(costs[0])) == (3, 2)


@pytest.mark.parametrize("repeats", [[], ["seed=0,1", "hydra.sweeper.mean_over=seed"]], ids=["single", "repeated"])
def test_a_search_forks_the_trials_whose_values_another_versions_search_has_tried_first(cli, repeats):
    search = ["-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH, *repeats]
    assert cli(*search, "hydra.sweeper.n_trials=1").status == 0
    write_net("Tanh")
    assert cli(*search, "run.resume=fork").status == 0
    for activation in "ReLU", "Tanh":
        write_net(activation)
        done = cli(*search)
        assert (done.status, "Warning" in done.err) == (0, False)
        assert cli(*search, f"run.root={activation}").status == 0
    costs = [[trial["cost"] for trial in trials] for trials in (*studies(), *studies("ReLU"), *studies("Tanh"))]
    assert sorted(costs[:2]) == sorted(costs[2:])


def test_so_does_a_forked_search_that_was_paused_before_its_first_score(cli):
    search = ["-m", *JOB, "optimizer.lr=interval(0.01,0.1)", *SEARCH]
    assert cli(*search).status == 0
    write_net("Tanh")
    assert cli(*search, "run.resume=fork", "run.pause_at=1").status == 0
    for activation in "Tanh", "ReLU":
        write_net(activation)
        done = cli(*search)
        assert (done.status, "Warning" in done.err) == (0, False)


def test_a_queued_branch_replays_its_source_with_the_imports_as_they_were_submitted():
    source = launch(Composer().job(JOB))
    queued = Composer().job([*JOB, f"init.source={source['dir']}", "init.step=1", "init.parts=all"]).with_code()
    forget_imports()
    write({"net.py": f"import helper\n{NET}", "helper.py": "SCALE = 2"})
    assert launch(queued)["metrics"] == source["metrics"]
