"""A script fills a registry, and the config names only the function that looks a model up."""

import importlib
import subprocess
import sys

import pytest

import runner
from runner.errors import UsageError
from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.resuming import train
from tests.runs import ENV, directory

REGISTRY = """
MODELS = {}

def build(in_features, out_features):
    return MODELS["net"](in_features, out_features)
"""
BY_NAME = [*JOB, "model._target_=registry.build"]


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    write({"registry.py": REGISTRY})


def register(activation, comment=""):
    forget_imports()
    write({"zoo.py": f"{NET.replace('ReLU', activation)}\nimport registry\nregistry.MODELS['net'] = Net{comment}"})
    importlib.import_module("zoo")


@pytest.mark.parametrize("first", [[], ["run.pause_at=2"]], ids=["finished", "paused"])
def test_an_edit_to_a_registered_class_is_warned_of(caplog, first):
    register("ReLU")
    train(*BY_NAME, *first)
    register("ReLU", " # A comment")
    train(*BY_NAME, "run.pause_at=3")
    assert "has changed" not in caplog.text
    register("Tanh")
    for _ in range(2):
        caplog.clear()
        train(*BY_NAME)
        assert "zoo has changed since" in caplog.text


def test_a_stored_model_warns_of_an_edit_to_its_registered_class(caplog):
    register("ReLU")
    run = train(*BY_NAME)["dir"]
    register("ReLU", " # A comment")
    runner.load(run)
    assert "has changed" not in caplog.text
    register("Tanh")
    runner.load(run)
    assert caplog.text.count(f"The code is not what trained {run}: zoo has changed") == 1


def test_stored_code_gets_no_advice_to_reload(caplog):
    layer = "import torch\nclass Act(torch.nn.Tanh): pass"
    net = "import sys\n" + NET.replace("nn.ReLU", "sys.modules['acts'].Act")
    write({"acts.py": layer, "net.py": net})
    importlib.import_module("acts")
    run = train(*JOB)["dir"]
    write({"net.py": net.replace("0.1", "0.2")})
    del sys.modules["net"]
    caplog.clear()
    runner.load(run, stored_code=True)
    assert "WARNING" not in caplog.text


def test_a_longer_run_takes_no_steps_that_an_earlier_class_has_trained():
    register("ReLU")
    train(*BY_NAME)
    register("ReLU() if False else nn.ReLU")  # The layers print as before.
    assert "shared_from" not in (directory(train(*BY_NAME, "train.epochs=3")) / "provenance.json").read_text()
    assert "shared_from" in (directory(train(*BY_NAME, "train.epochs=4")) / "provenance.json").read_text()


def test_the_advice_makes_the_module_count():
    register("ReLU")
    train(*BY_NAME, "++model.imports=[zoo]")
    register("Tanh")
    with pytest.raises(UsageError, match=r"zoo\.py has changed"):
        train(*BY_NAME, "++model.imports=[zoo]")


def test_a_run_without_a_record_of_that_code_still_gives_its_steps(monkeypatch):
    register("ReLU")
    with monkeypatch.context() as patch:
        patch.setattr("runner.experiment.hazard_checks.find_unnamed_code", lambda *_: {})
        train(*BY_NAME)
    assert "shared_from" in (directory(train(*BY_NAME, "train.epochs=3")) / "provenance.json").read_text()


SCRIPT = """
import runner
from torch import nn

SHAPES = []

@runner.register_layer
class Gate(nn.Module):
    def forward(self, x):
        SHAPES.append(x.shape)
        return x.{}()

for _ in range(2):
    runner.run(["model=layers", "model.layers=[Flatten,Gate,Linear]", "train.max_steps=2"])
"""


def test_so_is_an_edit_to_a_layer_that_the_script_itself_registers():
    for function, warns in ("tanh", False), ("neg", True):
        write({"script.py": SCRIPT.format(function)})
        done = subprocess.run([sys.executable, "script.py"], env=ENV, capture_output=True, text=True, check=True)
        assert ("__main__.Gate has changed since" in done.stderr, "SHAPES" in done.stderr) == (warns, False)
