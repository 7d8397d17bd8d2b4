"""Constants of an imported module that the program sets."""

import importlib
import json
import os
import sys
from types import ModuleType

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
ROWS, COLUMNS = 2, 3
ACT = nn.ReLU
DTYPE = torch.float32
OPTIONS = {"lr": 0.1, "device": torch.device("cpu"), "acts": [nn.Tanh]}
MORE = dict(depth=2)
args = argparse.Namespace(heads=4)
WEIGHTS = {0: 1.0, 1: 1.0}
class CFG:
    gain = 1.0
    layers = []
    log_file = "train.log"
print(CFG.gain, HIDDEN, OPTIONS.get("lr"))
OPTIONS["device"] = "cpu"
@dataclasses.dataclass
class Config:
    scale: float = 1.0
    bias: bool = True
    sizes: list = dataclasses.field(default_factory=list)
cfg = Config(bias=False)
class Net:
    def __init__(self):
        self.head = argparse.Namespace()
        gain = self.gain = self.head.gain = CFG.gain
        layers = self.layers = []
        layers.append(1), self.layers.append(1)

# None of what follows has the value that its first assignment shows, and yet no program has set it.
BEGAN = time.time()
REGISTRY, LAYERS, TABLE = {}, [1], {"a": 1}
PLUGINS = ["built in"]
ORDER = [1, 2]
ORDER.reverse()
MERGED = {"a": 1}
def merge(into, more):
    into.update(more)
merge(MERGED, {"a": 2})
class Loaded:
    rate = 1
for key in ["rate"]:
    setattr(Loaded, key, 2)
class Rewriting(type):
    def __new__(meta, name, bases, members):
        return super().__new__(meta, name, bases, members | {"fields": (1, 2)})
class Node(metaclass=Rewriting):
    fields = (1,)
class Base:
    seen = []
    built = 0
    def __init_subclass__(cls):
        Base.built += 1
        cls.seen.append(1)
class Child(Base): pass
class Proxy:
    __class__ = property(lambda self: 1 / 0)
lazy = Proxy()
odd = argparse.Namespace()
vars(odd)[0] = "no text"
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
    "COLUMNS": ("COLUMNS = 4", "COLUMNS = 5"),
    "CLAMP": ("CLAMP = None", "CLAMP = (0, 1)"),
    "ACT": ("ACT = nn.Sigmoid", "ACT = nn.functional.gelu"),
    "DTYPE": ("DTYPE = torch.bfloat16", "DTYPE = torch.float16"),
    "OPTIONS.lr": ("OPTIONS['lr'] = 0.2", "OPTIONS = {'lr': 0.3}"),
    "OPTIONS.acts": ("OPTIONS['acts'][0] = nn.ELU", "OPTIONS['acts'] = []"),
    "MORE.depth": ("MORE.update(depth=3)", "MORE['depth'] = 4"),
    "args.heads": ("args.heads = 2", "args.heads = 1"),
    "WEIGHTS": ("WEIGHTS[1] = 5.0", "WEIGHTS = {2: 1.0}"),
    "WIDTH": ("import numpy; WIDTH = numpy.int64(4)", "import numpy; WIDTH = numpy.logspace(0, 1, 2)[1]"),
    "CFG.layers": ("CFG.layers = [64]", "CFG.layers = [64, 64]"),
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
    assert (snapshot(), written.extra_hashes) == (written, {})


@pytest.mark.parametrize("name", CHANGES)
def test_each_kind_of_constant_counts_with_its_value_and_leaves_the_ids_of_forks_alone(name):
    written, found = snapshot(), []
    for line in CHANGES[name] * 2:
        forget_imports()
        execute(line)
        found.append(snapshot().extra_hashes)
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
    assert snapshot().extra_hashes == {}


def test_a_scripts_own_function_counts_by_its_code():
    found = []
    for body in "x", "2 * x", "x":
        execute("pass")
        importlib.import_module("settings").ACT = eval(f"lambda x: {body}", {"__name__": "__main__"})
        found.append(snapshot().extra_hashes)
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


def test_without_fork_another_value_gets_a_warning_and_a_resume_across_it_is_on_record(caplog):
    write_table()
    finished, _ = runner.run(JOB), runner.run([*JOB, "seed=1", "run.pause_at=3"])
    execute("CFG.gain = 3.0")
    assert (runner.run(JOB), "settings.CFG.gain has changed" in caplog.text) == (finished, True)
    runner.run([*JOB, "seed=1", "run.pause_at=4"])
    expected = {"step": 3, "kind": "setting", "what": "settings.CFG.gain has changed"}
    assert runner.run([*JOB, "seed=1"])["changes"] == [expected]


def test_a_value_from_the_clock_does_not_count(project, monkeypatch):
    script = """
import net, settings, time
def main():
    stamp = time.time()
    settings.CFG.log_file = f"{stamp}.log"
    settings.CFG.gain = 2.0
main()
"""
    write({"train.py": script})
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    main.__file__ = str(project / "train.py")
    exec(script, vars(main))
    assert list(snapshot().extra_hashes) == ["settings.CFG.gain"]


def test_a_run_of_an_earlier_release_goes_on_with_a_warning_and_shares_no_steps(caplog):
    write_table()
    execute("CFG.gain = 3.0")
    paused = runner.run([*JOB, "run.pause_at=3"])
    stored = json.loads((file := directory(paused) / "fingerprints.json").read_text())
    del stored["extra_hashes"]
    file.write_text(json.dumps(stored))
    resumed = runner.run([*JOB, "run.resume=fork"])
    assert (resumed["dir"], resumed["status"], resumed.get("changes", [])) == (paused["dir"], "finished", [])
    assert "This program sets settings.CFG.gain" in caplog.text
    runner.run([*JOB, "train.epochs=3"])
    assert "not shared, because it is of an earlier release" in caplog.text


def test_a_copy_that_from_has_made_counts_once_it_differs_and_a_stale_one_is_warned_of(caplog):
    write({"net.py": f"from settings import WIDTH as SIZE, SIZES, REGISTRY, BEGAN\n{NET}"})
    written = snapshot()
    execute("REGISTRY = {'a': 1}; SIZES.append(3)")
    assert [*snapshot().extra_hashes] == ["settings.SIZES"]
    execute("SIZES.pop()")
    sys.modules["net"].SIZE = 4
    assert ([*snapshot().extra_hashes], snapshot().hashes) == (["net.SIZE"], written.hashes)
    assert "WARNING" not in caplog.text
    execute("WIDTH = 64")
    stale = snapshot()
    assert "settings.WIDTH is 64, but net.py imported it with `from` when it was 4" in caplog.text
    del sys.modules["net"]
    assert (snapshot().hashes, snapshot().extra_hashes) == (stale.hashes, {}) != (stale.hashes, stale.extra_hashes)


@pytest.mark.parametrize("place", ["load", "Net.__init__"])
def test_a_definition_that_the_script_has_replaced_counts(place):
    found = []
    for body in "1", "2", "1":
        execute("")
        exec(
            f"def own(self): return {body}\nsettings.{place} = own",
            {"__name__": "__main__", "settings": sys.modules["settings"]},
        )
        found.append(snapshot().extra_hashes)
    assert ([*found[0]], found[0] == found[2] != found[1]) == ([f"settings.{place}"], True)


def test_a_fork_for_a_constant_has_its_score_although_an_earlier_run_has_imported_another_value(caplog):
    write({"sizes.py": "WIDTH = 8", "net.py": "from sizes import WIDTH\n" + NET.replace("8", "WIDTH")})
    write_table()

    def metrics(width, *more):
        importlib.import_module("sizes").WIDTH = width
        return runner.run([*JOB, "run.resume=fork", *more])["metrics"]

    assert metrics(2) == metrics(5)
    assert "sizes.WIDTH is 5, but net.py imported it with `from` when it was 2" in caplog.text
    forget_imports()
    assert metrics(5) == metrics(5, "run.root=fresh")


def test_a_copy_that_is_still_the_original_does_not_count_whatever_has_changed_that():
    write({"sizes.py": "LOG, WIDTH = [], 8\nSEEN = []\nglobals().update(WIDTH=9)"})
    write({"net.py": f"from sizes import SEEN, WIDTH\nfill = SEEN\n{NET}"})
    with importing_from(written := snapshot()):
        importlib.import_module("net").fill.append(1)
    assert snapshot() == written


def test_a_timestamp_in_an_unrelated_item_does_not_hide_a_constant(monkeypatch):
    write({"script.py": "meta['t'] = time.time()\nrow['gain'] = meta['t']\n"})
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    main.__file__ = os.path.abspath("script.py")
    execute("CFG.gain = 3.0")
    assert [*snapshot().extra_hashes] == ["settings.CFG.gain"]


def test_what_a_later_star_import_has_overridden_is_the_files_value():
    own = "from base import *\nWIDTH, DEPTH = 8, 2\nSIZE = 8\n_HIDDEN = 1\nclass CFG:\n    lr = 1\n"
    override = "try:\n    from local import *\n    from absent import *\nexcept ImportError:\n    pass\n"
    local = "WIDTH = SIZE = 4\n_HIDDEN = 2\nclass CFG:\n    lr = 2\n"
    write({"settings.py": own + override, "local.py": local, "base.py": "DEPTH = 3", "net.py": "import settings"})
    written = snapshot()
    execute("pass")
    assert snapshot() == written
    execute("SIZE = 8; DEPTH = 3; _HIDDEN = 2; CFG.lr = 1")
    found = {*snapshot().runtime_changes, *snapshot().extra_hashes}
    assert found == {"settings.SIZE", "settings.DEPTH", "settings._HIDDEN", "local.CFG.lr"}
