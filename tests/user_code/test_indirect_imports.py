"""Modules that neither a `_target_` nor a plain import statement leads to still belong to a run's version."""

import sys

import pytest

import runner
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from tests.editing import forget_imports, write

pytestmark = pytest.mark.usefixtures("project")

NET = """
import importlib, sys, hydra, torch
{}
def net():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
"""
HELPER = """
import torch
def loss(output, target):
    return {0} * torch.nn.functional.cross_entropy(output, target)
def factor(n):
    return {0}
Layer = torch.nn.Flatten
"""
OWN_NET = ["model=custom", "model._target_=net.net"]
LAMBDA = ["scheduler=torch", "scheduler.lr._target_=torch.optim.lr_scheduler.LambdaLR"]
FATE = "layers: [{layer: CustModel, module_name: helper.py, class_name: Layer}, {layer: Linear}]"
RETRY = "try:\n    import helper\nexcept ImportError:\n    sys.path.append('lib')\n    import helper"
NESTED = "sys.path.append('tools')\nimportlib.import_module('src.models.helper')"
CASES = {
    "CustLoss": (["++loss={loss_fn:CustLoss,loss_module_name:helper,class_name:loss}"], {}, "helper.py"),
    "CustModel": (["model=fate"], {"conf/model/fate.yaml": FATE}, "helper.py"),
    "get_method": (
        [*LAMBDA, "+scheduler.lr.lr_lambda={_target_:hydra.utils.get_method,path:helper.factor}"],
        {},
        "helper.py",
    ),
    "a second try": (OWN_NET, {"net.py": NET.format(RETRY)}, "lib/helper.py"),
    "a namespace package with a folder's name": (
        ["model=custom", "model._target_=src.models.net.net"],
        {"src/models/net.py": NET.format(NESTED), "models/weights.txt": ""},
        "src/models/helper.py",
    ),
    "get_object": (
        OWN_NET,
        {"net.py": NET.format("sys.path.append('.lib')\nhydra.utils.get_object('helper.factor')")},
        ".lib/helper.py",
    ),
}


@pytest.mark.parametrize(("job", "files", "helper"), CASES.values(), ids=CASES)
def test_an_edit_is_refused_and_forks_and_an_undo_finds_the_first_run(cli, job, files, helper):
    def run(value, *more):
        forget_imports()
        for name in ("helper", "src", "src.models"):
            sys.modules.pop(name, None)
        write(files | {helper: HELPER.format(value)})
        return cli(*job, "train.max_steps=2", *more)

    first = run(1)
    assert (first.status, "Warning" in first.err) == (0, False)
    refused = run(0.5)
    assert (refused.status, "helper.py has changed" in refused.err) == (2, True)
    assert "This is a fork" in run(0.5, "run.resume=fork").err
    again = run(1)
    assert (again.out, "Warning" in again.err) == (first.out, False)


def test_each_run_of_a_process_records_what_a_cust_loss_imports_from_the_folder_that_it_adds():
    imports = "import importlib, sys\nsys.path.insert(0, 'vendor')\nimport twin\nimportlib.import_module('extra')"
    write({"helper.py": imports + HELPER.format(1), "twin.py": "1 / 0", "vendor/twin.py": "", "extra.py": ""})
    for seed in 0, 1:
        run = RunDirectory(runner.run([*CASES["CustLoss"][0], "train.max_steps=1", f"seed={seed}"])["dir"])
        expected = {"helper.py": "helper.py", "twin.py": "vendor/twin.py", "extra.py": "extra.py"}
        assert Fingerprints.read(run).late_files == expected


def test_a_custloss_that_is_already_imported_is_recorded_beside_a_target_of_the_users():
    write({"helper.py": "import extra\n" + HELPER.format(1), "extra.py": "", "net.py": NET.format("")})
    for more in [], OWN_NET:
        run = RunDirectory(runner.run([*CASES["CustLoss"][0], *more, "train.max_steps=1"])["dir"])
        assert Fingerprints.read(run).late_files == {"helper.py": "helper.py", "extra.py": "extra.py"}


def test_a_module_that_a_later_folder_would_shadow_gets_a_warning(cli):
    write(
        {"net.py": NET.format("sys.path.insert(0, 'vendor')\nimport helper"), "helper.py": "", "vendor/helper.py": ""}
    )
    assert "although sys.path now leads to" in cli(*OWN_NET, "train.max_steps=1").err
