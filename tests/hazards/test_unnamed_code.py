"""A script fills a registry, and the config names only the function that looks a model up."""

import importlib

import pytest

from runner.errors import UsageError
from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.resuming import train
from tests.runs import directory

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


def register(activation):
    forget_imports()
    write({"zoo.py": f"{NET.replace('ReLU', activation)}\nimport registry\nregistry.MODELS['net'] = Net"})
    importlib.import_module("zoo")


def test_the_file_of_a_registered_class_is_part_of_the_code():
    register("ReLU")
    first = train(*BY_NAME)
    assert (directory(first) / "code/zoo.py").exists()
    register("Tanh")
    with pytest.raises(UsageError, match=r"zoo\.py has changed"):
        train(*BY_NAME)
    assert train(*BY_NAME, "run.resume=fork")["metrics"] == train(*BY_NAME, "run.root=fresh")["metrics"]
    register("ReLU")
    assert train(*BY_NAME, "run.resume=fork") == first


def test_a_class_that_the_script_itself_registers_is_warned_of(caplog):
    register("ReLU")
    importlib.import_module("zoo").Net.__module__ = "__main__"
    train(*BY_NAME)
    assert "The config does not lead to Net in this script" in caplog.text
