"""Constants that the program sets in a module which the run imports only by name."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import pytest

import runner
from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.runs import directory

FORK = "run.resume=fork"
FORWARD = """
    def forward(self, x):
        module = importlib.import_module("gain")
        return super().forward(x) * module.GAIN * module.CFG.scale
"""
GAIN = "GAIN = 1.0\nCALLS = 0\nclass CFG:\n    scale = 1.0\n"


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    write({"net.py": f"import importlib\n{NET}{FORWARD}", "gain.py": GAIN})
    yield
    forget_imports()


def execute(line):
    exec(line, vars(importlib.import_module("gain")))


@pytest.mark.parametrize("name", ["GAIN", "CFG.scale"])
@pytest.mark.parametrize("values", [(1.0, -3.0), (-3.0, 1.0), (2.0, 3.0)])
def test_each_value_gets_a_run_of_its_own(cli, name, values):
    runs = []
    for number, value in enumerate(values * 2):
        execute(f"{name} = {value}")
        runs.append(runner.run([*JOB, FORK]))
        assert runs[-1]["metrics"] == runner.run([*JOB, f"run.root=fresh{number}"])["metrics"]
    assert runs[0] == runs[2] != runs[1] == runs[3]
    assert len({run["code_version"] for run in runner.list_runs("outputs")}) == 2
    assert f"gain.{name} was set" in cli("diff", runs[0]["dir"], runs[1]["dir"]).out


def test_a_module_that_an_earlier_run_has_imported_can_be_set():
    first = runner.run(JOB)
    execute("GAIN = -3.0")
    assert runner.run([*JOB, FORK])["metrics"] == runner.run([*JOB, "run.root=fresh"])["metrics"] != first["metrics"]


def test_a_module_that_only_another_late_module_imports_counts():
    write({"act.py": "import gain\ndef value(): return gain.GAIN"})
    # A library looks the module up, so nothing in net.py says that it imports by name.
    write({"net.py": "import pydoc\n" + NET.replace("0.1", "pydoc.locate('act').value() / 10")})
    execute("GAIN = 3.0")
    first = runner.run(JOB)
    assert [*json.loads((directory(first) / "fingerprints.json").read_text())["extra_hashes"]] == ["gain.GAIN"]
    forget_imports()
    assert runner.run([*JOB, FORK])["metrics"] == runner.run([*JOB, "run.root=fresh"])["metrics"] != first["metrics"]


def test_without_fork_another_value_gets_a_warning_and_a_resume_across_it_is_on_record(caplog):
    finished, _ = runner.run(JOB), runner.run([*JOB, "seed=1", "run.pause_at=3"])
    execute("GAIN = 3.0")
    assert (runner.run(JOB), "gain.GAIN has changed" in caplog.text) == (finished, True)
    runner.run([*JOB, "seed=1", "run.pause_at=4"])
    assert runner.run([*JOB, "seed=1"])["changes"] == [{"step": 3, "kind": "setting", "what": "gain.GAIN has changed"}]


@pytest.mark.parametrize("is_imported", [False, True])
def test_what_a_run_writes_there_does_not_count(caplog, is_imported):
    write({"net.py": f"import importlib\n{NET}{FORWARD}".replace("return", "module.CALLS += 1; return")})
    if is_imported:
        execute("pass")
    paused = runner.run([*JOB, "run.pause_at=3"])
    assert runner.run([*JOB, FORK])["dir"] == runner.run([*JOB, FORK])["dir"] == paused["dir"]
    assert json.loads((directory(paused) / "fingerprints.json").read_text())["extra_hashes"] == {}
    assert "WARNING" not in caplog.text


def test_what_a_run_writes_to_an_imported_module_that_it_finds_late_does_not_count(caplog):
    act = "import gain, torch\nclass Act(torch.nn.ReLU):\n    def forward(self, x): gain.CALLS += 1; return x.relu()"
    write({"act.py": act, "net.py": "import pydoc\n" + NET.replace("nn.ReLU", "pydoc.locate('act').Act")})
    execute("pass")
    runs = [runner.run([*JOB, FORK, f"seed={seed}"]) for seed in (0, 1, 0, 1)]
    assert (runs[:2], "WARNING" in caplog.text) == (runs[2:], False)


@pytest.mark.parametrize("name", ["GAIN", "CFG.scale"])
def test_a_stored_model_warns_unless_the_constant_is_as_in_training(cli, name):
    execute(f"{name} = 3.0")
    run = runner.run(JOB)["dir"]
    assert "The code is not what trained" not in cli("evaluate", run).err
    execute(f"{name} = 2.0")
    assert f"gain.{name} has changed" in cli("evaluate", run).err
    forget_imports()
    assert f"gain.{name} had another value in training" in cli("evaluate", run).err


def test_steps_are_replayed_and_shared_only_under_the_value_that_trained_them():
    execute("GAIN = 3.0")
    source = runner.run(JOB)
    branch = [*JOB, f"init.source={source['dir']}", "init.step=1", "init.parts=all"]
    assert runner.run(branch)["metrics"] == source["metrics"]
    execute("GAIN = 2.0")
    with pytest.raises(runner.UsageError, match=r"gain\.GAIN has changed"):
        runner.run([*branch, "init.step=3"])
    longer = [*JOB, "train.epochs=3"]
    assert runner.run(longer)["metrics"] == runner.run([*longer, "run.root=fresh"])["metrics"]


LOOKUPS = {
    "import_module": "import importlib\ndef p(): return importlib.import_module('gain').GAIN / 10",
    "instantiate": "import hydra.utils\ndef p(): return hydra.utils.instantiate({'_target_': 'gain.get'}) / 10",
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("caller", ["the model's file", "the script", "a late file"])
def test_the_module_is_found_wherever_it_is_looked_up(monkeypatch, caller, lookup):
    job, net = [*JOB, FORK], f"{LOOKUPS[lookup]}\n{NET.replace('0.1', 'p()')}"
    write({"gain.py": f"{GAIN}def get(): return GAIN", "net.py": net})
    if caller == "the script":
        write({"script.py": net})
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        main.__file__ = path = str(Path("script.py").resolve())
        exec(compile(net, path, "exec"), vars(main))
        job.append("model._target_=__main__.Net")
    elif caller == "a late file":
        write({"net.py": "import pydoc\n" + NET.replace("0.1", "pydoc.locate('late').p()"), "late.py": LOOKUPS[lookup]})
    execute("pass")
    first = runner.run(job)
    execute("GAIN = 5.0")
    assert runner.run(job)["metrics"] == runner.run([*job, "run.root=fresh"])["metrics"] != first["metrics"]
