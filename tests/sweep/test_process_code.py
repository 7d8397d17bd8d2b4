"""Code that exists only in the sweep's own process, and that a new process would import in another version."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest

import runner
from runner.spec.registry import REGISTERED
from tests.editing import JOB, NET, forget_imports, write, write_table

pytest.importorskip("joblib")
pytest.importorskip("submitit")

SWEEP = [*JOB, "seed=1,2"]
NETS = {
    "statement": "import settings\n" + NET.replace("8", "settings.WIDTH"),
    "name": "import importlib\n" + NET.replace("8", "importlib.import_module('settings').WIDTH"),
}


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    write({"settings.py": "WIDTH = 8", "net.py": NETS["statement"]})
    yield
    forget_imports()


def assert_refused(name, *overrides):
    with pytest.raises(runner.UsageError, match=f"a worker imports your files anew, and would not have {name} as"):
        runner.multirun(overrides)
    assert not list(Path().glob("outputs/*/fingerprints.json"))


@pytest.mark.parametrize("imported_by", NETS)
@pytest.mark.parametrize(
    "sweep",
    [
        ["hydra/launcher=joblib", "seed=1,2"],
        ["hydra/launcher=submitit_local", "seed=1,2"],
        ["hydra/launcher=joblib", "hydra/sweeper=search", "optimizer.lr=interval(0.01,0.1)"],
    ],
    ids=["joblib", "submitit", "search"],
)
def test_a_launcher_is_refused_while_a_constant_is_set(imported_by, sweep):
    write({"net.py": NETS[imported_by]})
    importlib.import_module("settings").WIDTH = 4
    assert_refused("settings.WIDTH", *JOB, *sweep)


def test_a_launcher_is_refused_for_a_module_that_was_edited_after_its_import():
    importlib.import_module("net")
    write({"net.py": NETS["statement"].replace("ReLU", "Tanh")})
    assert_refused("net.py", *SWEEP, "hydra/launcher=joblib")


def test_a_launcher_is_refused_for_a_class_of_the_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    exec(NET, vars(main))
    assert_refused("__main__.Net", *SWEEP, "model._target_=__main__.Net", "hydra/launcher=joblib")


def test_a_launcher_is_refused_for_a_layer_that_the_script_has_registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    exec("import torch\nclass Mine(torch.nn.Tanh): pass", vars(main))
    monkeypatch.setitem(REGISTERED, "Mine", main.Mine)
    write({"conf/model/mine.yaml": "layers: [{layer: Linear, out_features: 8}, Mine, Linear]"})
    assert_refused("__main__.Mine", "model=mine", "seed=1,2", "hydra/launcher=joblib")


def test_a_launcher_is_refused_although_the_constant_makes_the_build_fail():
    write({"net.py": NETS["name"] + "        assert self[0].out_features == 8\n"})
    importlib.import_module("settings").WIDTH = 6
    assert_refused("settings.WIDTH", *SWEEP, "hydra/launcher=joblib")


def test_trials_that_need_no_worker_are_not_refused():
    importlib.import_module("settings").WIDTH = 4
    trials = runner.multirun(SWEEP)
    assert [trial["status"] for trial in trials] == ["finished"] * 2
    assert runner.multirun([*SWEEP, "hydra/launcher=joblib"]) == trials


def test_after_a_cuda_error_no_new_process_trains_with_the_files_value():
    crash = "        if self.training: raise RuntimeError('CUDA error: device-side assert triggered')\n"
    write({"net.py": f"{NETS['statement']}    def forward(self, x):\n{crash}        return super().forward(x)\n"})
    importlib.import_module("settings").WIDTH = 4
    first, second = runner.multirun(SWEEP)
    assert "device-side assert" in first["error"]
    assert "a new process would not have settings.WIDTH" in second["error"]
