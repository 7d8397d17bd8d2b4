"""Constants of an imported module that the program sets."""

import importlib
import json

import pytest
import torch

import runner
from runner.user_code.import_hook import importing_from
from runner.user_code.snapshot import CodeReader
from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.runs import directory

SETTINGS = """
import argparse, dataclasses, enum, time, typing
import torch
from torch import nn

WIDTH = 8
HIDDEN = (32,)
SIZES = [1, 2]
TAGS = {"a", "b"}
SHIFT = -1.0
AREA = 4 * 8
CLAMP = 0.1
ACT = nn.ReLU
DTYPE = torch.float32
OPTIONS = {"lr": 0.1, "device": torch.device("cpu"), "acts": [nn.Tanh]}
MORE = dict(depth=2)
args = argparse.Namespace(heads=4)
class CFG:
    gain = 1.0
@dataclasses.dataclass
class Config:
    scale: float = 1.0
    bias: bool = True
    sizes: list = dataclasses.field(default_factory=list)
cfg = Config(bias=False)
class Net:
    def __init__(self):
        gain = self.gain = CFG.gain

# None of what follows has the value that its first assignment shows, and yet no program has set it.
BEGAN = time.time()
REGISTRY, LAYERS, TABLE = {}, [1], {"a": 1}
PLUGINS = []
STAGES = [1]
STAGES.append(2)
LIMITS = {"a": 1}
LIMITS["a"] = 2
MODE = (1,)
if True:
    MODE = (2,)
COPY = WIDTH
class Late:
    rate = 1
Late.rate = 2
class Kind(enum.IntEnum):
    A = 1
class Pair(typing.NamedTuple):
    a: int = 1
@dataclasses.dataclass(slots=True)
class Derived:
    size: int = 1
    def __post_init__(self):
        self.size *= 2
derived = Derived()
def load():
    return Config(scale=3.0)
loaded = load()
"""
CHANGES = {
    "HIDDEN": ("HIDDEN = (64, 64)", "HIDDEN = (64,)"),
    "SIZES": ("SIZES.append(3)", "SIZES = [2]"),
    "TAGS": ("TAGS = {'a'}", "TAGS = {'b'}"),
    "SHIFT": ("SHIFT = 0.0", "SHIFT = 2.0"),
    "AREA": ("AREA = 64", "AREA = 16"),
    "CLAMP": ("CLAMP = None", "CLAMP = (0, 1)"),
    "ACT": ("ACT = nn.Sigmoid", "ACT = nn.functional.gelu"),
    "DTYPE": ("DTYPE = torch.bfloat16", "DTYPE = torch.float16"),
    "OPTIONS.lr": ("OPTIONS['lr'] = 0.2", "OPTIONS = {'lr': 0.3}"),
    "OPTIONS.acts": ("OPTIONS['acts'][0] = nn.ELU", "OPTIONS['acts'] = []"),
    "MORE.depth": ("MORE.update(depth=3)", "MORE['depth'] = 4"),
    "args.heads": ("args.heads = 2", "args.heads = 1"),
    "CFG.gain": ("CFG.gain = 3.0", "CFG.gain = None"),
    "cfg.scale": ("cfg.scale = 5.0", "cfg = Config(scale=2.0, bias=False)"),
    "cfg.bias": ("cfg.bias = True", "cfg.bias = None"),
}


@pytest.fixture(autouse=True)
def _files(project):
    write({"settings.py": SETTINGS, "net.py": f"import settings\nsettings.PLUGINS.append(1)\n{NET}"})
    yield
    forget_imports()


def snapshot():
    return CodeReader().snapshot(["net.Net"])


def execute(line):
    importlib.import_module("net")
    exec(line, vars(importlib.import_module("settings")))


def test_a_module_that_is_only_imported_has_the_hashes_of_its_file():
    written = snapshot()
    execute("Net()")
    assert (snapshot(), written.values) == (written, {})


@pytest.mark.parametrize("name", CHANGES)
def test_each_kind_of_constant_counts_with_its_value_and_leaves_the_ids_of_forks_alone(name):
    written, found = snapshot(), []
    for line in CHANGES[name] * 2:
        forget_imports()
        execute(line)
        found.append(snapshot().values)
        assert (list(found[-1]), snapshot().hashes) == ([f"settings.{name}"], written.hashes)
    assert found[0] == found[2] != found[1] == found[3]


@pytest.mark.parametrize("is_imported", [False, True])
def test_what_a_run_sets_does_not_count(is_imported):
    if is_imported:
        execute("CFG.gain = 2.0")
    before = snapshot()
    for lines in zip(*CHANGES.values(), strict=True):
        with importing_from(snapshot()):
            execute("\n".join(lines))
        assert snapshot() == before


def test_a_value_that_is_too_large_or_not_plain_is_passed_over():
    execute("HIDDEN = tuple(range(10**5)); SIZES.append(SIZES); CLAMP = torch.ones(1); AREA = 10**5000")
    assert snapshot().values == {}


def test_a_scripts_own_function_counts_by_its_code():
    found = []
    for body in "x", "2 * x", "x":
        execute("pass")
        importlib.import_module("settings").ACT = eval(f"lambda x: {body}", {"__name__": "__main__"})
        found.append(snapshot().values)
    assert found[0] == found[2] != found[1]


@pytest.mark.parametrize(("name", "values"), [("ACT", [torch.nn.Tanh, torch.nn.ReLU]), ("WIDTH", [4, 8])])
def test_a_loop_over_a_constant_gives_each_value_a_run_also_where_the_first_is_not_the_files(cli, name, values):
    write_table()
    write({"net.py": "import settings\n" + NET.replace("nn.ReLU", "settings.ACT").replace("8", "settings.WIDTH")})
    settings, runs = importlib.import_module("settings"), []
    for number, value in enumerate(values * 2):
        setattr(settings, name, value)
        runs.append(runner.run([*JOB, "run.resume=fork"]))
        assert runs[-1]["metrics"] == runner.run([*JOB, f"run.root=fresh{number}"])["metrics"]
    assert runs[0] == runs[2] != runs[1] == runs[3]
    assert len({run["code_version"] for run in runner.list_runs("outputs")}) == 2
    assert f"settings.{name} was set by A's program" in cli("diff", runs[0]["dir"], runs[1]["dir"]).out
    assert cli("export", runs[0]["dir"], "--out", "model.safetensors").status == 0
    forget_imports()
    for model in [runs[0]["dir"]], ["model.safetensors", "d.csv", "--trust-code"]:
        assert f"settings.{name} had another value in training" in cli("evaluate", *model).err


def test_a_run_of_an_earlier_release_goes_on_with_a_warning_and_shares_no_steps(caplog):
    write_table()
    execute("CFG.gain = 3.0")
    paused = runner.run([*JOB, "run.pause_at=3"])
    stored = json.loads((file := directory(paused) / "fingerprints.json").read_text())
    del stored["values"]
    file.write_text(json.dumps(stored))
    resumed = runner.run([*JOB, "run.resume=fork"])
    assert (resumed["dir"], resumed["status"], resumed.get("changes", [])) == (paused["dir"], "finished", [])
    assert "This program sets settings.CFG.gain" in caplog.text
    runner.run([*JOB, "train.epochs=3"])
    assert "not shared, because it is of an earlier release" in caplog.text
