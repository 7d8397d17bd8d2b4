"""Sweeps of models that import modules by name."""

import shutil
import sys
from pathlib import Path

import pytest

import runner
from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.runs import ENV
from tests.sweep.test_version_columns import seed_counts

BY_NAME = "import importlib\n" + NET.replace("out_features)", "out_features, block='a')", 1).replace(
    "nn.ReLU", "importlib.import_module(f'block_{block}').Act"
)
LAZY = f"""import importlib\n{NET}
    def forward(self, x):
        return super().forward(importlib.import_module("block_a").Act()(x - 3) if self.training else x)
"""
EDIT = """
from pathlib import Path
from hydra.experimental.callback import Callback

class Edit(Callback):
    def on_job_start(self, **_):
        Path("block_a.py").write_text("from torch.nn import Tanh as Act")
"""
EDIT_BETWEEN_TRIALS = """
import os, pathlib, time

class Edit:
    '''The first trial to start makes the edit after its first step, and the other waits for that.'''

    def on_start(self, run):
        try:
            os.mkdir("first")
        except FileExistsError:
            deadline = time.monotonic() + 120
            while not os.path.exists("edited") and time.monotonic() < deadline:
                time.sleep(0.05)

    def on_after_step(self, run):
        if not os.path.exists("edited"):
            pathlib.Path("block_a.py").write_text("from torch.nn import Tanh as Act")
            os.mkdir("edited")
"""
SEARCH = [*JOB, "hydra/sweeper=search", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.01,0.1)"]


def write_blocks(activation="ReLU"):
    forget_imports()
    write({"block_a.py": f"from torch.nn import {activation} as Act", "block_b.py": "from torch.nn import GELU as Act"})


@pytest.fixture(autouse=True)
def _files(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENV["PYTHONPATH"])
    write_table()
    write_blocks()
    write({"net.py": BY_NAME, "hook.py": EDIT})
    yield
    forget_imports()


def scores(*overrides):
    return [trial["metrics"]["val/loss"] for trial in runner.multirun(overrides)]


def test_seeds_that_a_later_start_of_the_sweep_trains_are_averaged_with_the_others():
    runner.multirun([*JOB, "+model.block=a,b", "seed=0,1,2"])
    shutil.rmtree(runner.run([*JOB, "+model.block=b", "seed=2"])["dir"])
    forget_imports()
    runner.multirun([*JOB, "+model.block=a,b", "seed=0,1,2"])
    assert seed_counts() == [3, 3]


def test_so_are_those_of_a_config_whose_other_seeds_have_only_begun():
    pytest.importorskip("joblib")
    sweep = [*JOB, "+model.block=a,b", "seed=0,1"]
    runner.multirun([*sweep, "run.pause_at=2"])
    runner.multirun([*JOB, "+model.block=a", "seed=0,1"])
    shutil.rmtree(runner.run([*JOB, "+model.block=b", "seed=1", "run.pause_at=3"])["dir"])
    forget_imports()
    runner.multirun([*sweep, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"])
    assert seed_counts() == [2, 2]


def test_so_are_seeds_that_a_worker_trains_before_and_after_another_model():
    pytest.importorskip("joblib")
    write({"wide.py": BY_NAME.replace("8", "9").replace("'a'", "'b'")})
    sweep = [*JOB[:1], *JOB[2:], "seed=0,1,2", "model._target_=net.Net,wide.Net"]
    runner.multirun([*sweep, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"])
    assert seed_counts() == [3, 3]


@pytest.mark.parametrize("first_folder", ["a", "."], ids=["added", "on the path"])
def test_a_new_trial_does_not_get_a_finished_ones_module_in_place_of_its_own(monkeypatch, first_folder):
    add = "sys.path.insert(0, os.path.abspath(block)) or importlib.import_module('impl').Act"
    net = BY_NAME.replace("importlib.import_module(f'block_{block}').Act", f"({add})")
    write({"net.py": f"import os, sys\n{net}"})
    write(
        {f"{first_folder}/impl.py": "from torch.nn import ReLU as Act", "b/impl.py": "from torch.nn import Tanh as Act"}
    )
    path, found = sys.path, []
    for overrides in ["+model.block=a"], ["+model.block=a,b"], ["+model.block=b", "run.root=fresh"]:
        forget_imports()
        monkeypatch.setattr(sys, "path", list(path))
        found.append(scores(*JOB, *overrides)[-1])
    assert found[0] != found[1] == found[2]


def test_a_job_with_a_process_of_its_own_is_not_tied_to_the_later_models_of_its_grid():
    pytest.importorskip("submitit")
    write({"wide.py": BY_NAME.replace("8", "9")})
    first, _ = runner.multirun([*JOB[:1], *JOB[2:], "model._target_=net.Net,wide.Net", "hydra/launcher=submitit_local"])
    assert sorted(path.name for path in Path(first["dir"], "code").iterdir()) == ["block_a.py", "net.py"]


def test_seeds_are_kept_apart_by_a_new_file_in_a_package_that_imports_all_of_its_files():
    every = "for found in pkgutil.iter_modules(__path__): importlib.import_module(f'zoo.{found.name}')"
    write({"net.py": f"import zoo\n{NET}", "zoo/__init__.py": f"import importlib, pkgutil\n{every}", "zoo/a.py": ""})
    runner.multirun([*JOB, "seed=0,1"])
    forget_imports()
    write({"zoo/b.py": ""})
    runner.multirun([*JOB, "seed=0,1,2,3,4"])
    assert seed_counts() == [2, 3]


def test_seeds_are_kept_apart_by_an_edit_or_a_constant_in_a_late_file():
    write({"block_a.py": "from torch.nn import ReLU as Act\nGAIN = 1"})
    runner.multirun([*JOB, "seed=0,1"])
    forget_imports()
    __import__("block_a").GAIN = 2
    runner.multirun([*JOB, "seed=2,3,4"])
    write_blocks("Tanh")
    runner.run([*JOB, "seed=5"])
    assert seed_counts() == [1, 2, 3]


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_module_that_one_trial_imports_in_training_is_the_one_that_was_read_for_another(launcher):
    pytest.importorskip({"basic": "hydra"}.get(launcher, launcher))
    write({"net.py": LAZY, "plain.py": "import block_a\n" + NET.replace("nn.ReLU", "block_a.Act")})
    sweep = [*JOB, "model._target_=net.Net,plain.Net"]
    undisturbed = scores(*sweep, "run.root=undisturbed")
    forget_imports()
    workers = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"] * (launcher == "joblib")
    assert scores(*sweep, *workers, "+hydra.callbacks.edit._target_=hook.Edit") == undisturbed


def test_an_edit_to_a_late_file_during_a_sweep_gets_no_warning(caplog):
    runner.multirun([*JOB, "+model.block=a,b", "seed=0,1", "+hydra.callbacks.edit._target_=hook.Edit"])
    assert "Tanh" in Path("block_a.py").read_text()
    assert "WARNING" not in caplog.text


def test_a_search_knows_its_late_files_after_its_runs_are_deleted(caplog):
    def search(activation, *more):
        write_blocks(activation)
        for run in Path("outputs").glob("[!.]*"):
            shutil.rmtree(run)
        caplog.clear()
        runner.multirun([*SEARCH, *more])
        return len(list(Path("outputs").glob(".sweeps/search-*"))), "block_a.py has changed" in caplog.text

    assert search("ReLU") == search("ReLU", "run.resume=fork") == (1, False)
    assert search("Tanh", "run.resume=fork") == search("Tanh") == (2, False)
    assert search("ELU", "run.resume=fork") == search("ReLU", "run.resume=fork") == (3, False)
    assert search("SiLU") == (3, True)


def test_a_paused_trial_without_a_score_ties_its_search_to_no_version(caplog):
    shutil.rmtree(runner.multirun([*SEARCH, "run.pause_at=1", "train.eval_every=3"])[0]["dir"])
    write_blocks("Tanh")
    for resume in "auto", "fork":
        runner.multirun([*SEARCH, "train.eval_every=3", f"run.resume={resume}"])
    assert (len(list(Path("outputs").glob(".sweeps/search-*"))), "WARNING" in caplog.text) == (1, False)


def test_a_search_warns_if_its_trials_have_imported_two_versions_of_a_file(caplog):
    """Each of its jobs is a new process, and only training imports the file."""
    pytest.importorskip("submitit")
    write({"net.py": LAZY, "edit.py": EDIT_BETWEEN_TRIALS})
    runner.multirun([*SEARCH, "hydra/launcher=submitit_local", "callbacks=[{_target_:edit.Edit}]"])
    assert caplog.text.count("block_a.py has changed during the search") == 1
