"""Modules that no import statement leads to before the code runs."""

import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.resuming import train
from tests.runs import directory

FORK = "run.resume=fork"


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    yield
    forget_imports()


def layer(name):
    return f"from torch.nn import {name} as Act"


def loading(module):
    return "import importlib\n" + NET.replace("nn.ReLU", f"importlib.import_module({module!r}).Act")


@pytest.mark.parametrize(
    ("helper", "header"),
    [
        (
            "third_party/blocks.py",
            "import os, sys\nsys.path.append(os.path.abspath('third_party'))\nfrom blocks import Act",
        ),
        ("blocks.py", "from hydra.utils import get_class\nAct = get_class('blocks.Act')"),
    ],
    ids=["sys.path", "hydra"],
)
def test_a_helper_that_an_earlier_run_has_imported_counts_for_another_model_too(helper, header):
    net = header + NET.replace("nn.ReLU", "Act")
    write({helper: layer("ReLU"), "net.py": net, "wide.py": net.replace("8", "9")})
    train(*JOB)
    wide = [*JOB, "model._target_=wide.Net", FORK]
    first = train(*wide)
    assert (directory(first) / "code/blocks.py").exists()
    forget_imports()
    write({helper: layer("Tanh")})
    assert train(*wide)["metrics"] == train(*wide, "run.root=fresh")["metrics"] != first["metrics"]


def test_a_module_is_compared_in_the_checkout_that_its_package_now_comes_from(project, monkeypatch):
    job, runs = [*JOB, "model._target_=proj.net.Net", FORK], []
    for checkout, name in [("v1", "ReLU"), ("v2", "Tanh")] * 2:
        files = {"__init__.py": "", "net.py": loading("proj.act"), "act.py": layer(name)}
        write({f"{checkout}/proj/{file}": text for file, text in files.items()})
        forget_imports()
        monkeypatch.setattr(sys, "path", [str(project / checkout), *sys.path])
        runs.append(train(*job))
        assert name in (directory(runs[-1]) / "code/proj/act.py").read_text()
    assert runs[0] == runs[2] != runs[1] == runs[3]


def test_a_module_that_has_become_a_package_is_a_change():
    write({"net.py": loading("acts.a"), "acts/a.py": layer("ReLU")})
    first = train(*JOB)
    shutil.rmtree("acts")
    forget_imports()
    write({"acts/a/__init__.py": layer("Tanh")})
    assert train(*JOB, FORK)["metrics"] == train(*JOB, "run.root=fresh")["metrics"] != first["metrics"]


def test_a_module_from_a_folder_that_the_code_adds_is_not_taken_for_its_namesake(caplog):
    net = "import sys\nsys.path.insert(0, 'third_party')\n" + loading("acts")
    write({"net.py": net, "third_party/acts.py": layer("Tanh"), "acts.py": "raise SystemExit"})
    paused = train(*JOB, "run.pause_at=2")
    del sys.modules["acts"], sys.modules["net"], sys.path[0]
    assert (train(*JOB, FORK)["dir"], "WARNING" in caplog.text) == (paused["dir"], False)
    del sys.modules["acts"]


@pytest.mark.parametrize(
    ("target", "first"),
    [
        ('f"blocks.{act}"', []),
        ('"blocks." + act', []),
        ('f"blocks.{act}"', ["model._target_=direct.Net"]),
    ],
    ids=["f-string", "sum", "imported by a statement"],
)
def test_a_computed_target_counts_although_another_model_has_imported_its_module(target, first):
    header = (
        f"from hydra.utils import instantiate\nact = 'Act'\ndef make(): return instantiate({{'_target_': {target}}})"
    )
    net = header + NET.replace("nn.ReLU", "make")
    write({"blocks.py": layer("ReLU"), "net.py": net, "wide.py": net.replace("8", "9")})
    write({"direct.py": f"import blocks\n{NET}"})
    train(*JOB, *first)
    wide = [*JOB, "model._target_=wide.Net", FORK]
    before = train(*wide)
    forget_imports()
    write({"blocks.py": layer("Tanh")})
    assert train(*wide)["metrics"] == train(*wide, "run.root=fresh")["metrics"] != before["metrics"]


@pytest.mark.parametrize("function", ["instantiate", "call"])
@pytest.mark.parametrize("module", ["net", "__main__"])
def test_so_it_does_in_a_script_and_under_hydras_other_name(monkeypatch, module, function):
    def define():
        forget_imports()
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        main.__file__ = os.path.abspath("script.py")
        exec(compile(Path("script.py").read_text(), main.__file__, "exec"), vars(main))

    make = (
        f"from hydra.utils import {function}\ndef make(act='Act'): return {function}({{'_target_': 'blocks.' + act}})"
    )
    net = make + NET.replace("nn.ReLU", "make")
    wide = net.replace("8", "9").replace("class Net", "class Wide")
    write({"blocks.py": layer("ReLU"), "net.py": net, "wide.py": wide, "script.py": net + wide[len(make) :]})
    define()
    train(*JOB, f"model._target_={module}.Net")
    job = [*JOB, f"model._target_={module.replace('net', 'wide')}.Wide", FORK]
    before = train(*job)
    write({"blocks.py": layer("Tanh")})
    define()
    assert train(*job)["metrics"] == train(*job, "run.root=fresh")["metrics"] != before["metrics"]


def test_instantiate_does_not_tie_a_model_to_the_other_models_of_a_sweep():
    write({"net.py": f"from hydra.utils import instantiate\n{NET}", "other.py": NET})
    train(*JOB, "model._target_=other.Net")
    first = train(*JOB)
    forget_imports()
    write({"other.py": NET.replace("ReLU", "Tanh")})
    assert train(*JOB) == first
