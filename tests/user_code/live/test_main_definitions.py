import ast
import importlib
import itertools
import linecache
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch

import runner
from runner.model.stored_modules import StoredModules
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.version import code_changes
from runner.rundir.version_recorder import code_fingerprints
from runner.user_code.import_hook import importing_from
from runner.user_code.snapshot import CodeReader
from tests.editing import JOB, forget_imports, write, write_table

CELL = """
import argparse, dataclasses, enum, functools, typing
import numpy as np
import torch
from torch import nn
from helper import scale

WIDTH = 8
args = argparse.Namespace(depth=1, unrelated=1)
offsets = np.zeros(2)
calls = []
activation = lambda x: torch.relu(x)
class Kind(enum.Enum):
    PLAIN = 1
class Pair(typing.NamedTuple):
    a: int = 1
@dataclasses.dataclass
class Options:
    bias: bool = True
    sizes: list = dataclasses.field(default_factory=lambda: [1])
@functools.cache
def make(rate):
    return lambda: nn.Dropout(rate)
dropout = make(0.25)
def unused():
    return 1
class Base(nn.Module):
    gain = 1.0
    @property
    def factor(self):
        return self.gain * Pair().a * Kind.PLAIN.value
class Net(Base):
    def __init__(self, in_features, out_features, shift=0):
        super().__init__()
        self.a, self.b = nn.Linear(in_features, WIDTH * args.depth, Options().bias), nn.Linear(WIDTH, out_features)
        self.dropout = dropout()
    @torch.enable_grad()
    def forward(self, x):
        calls.append(f"{len(x):>{WIDTH}}")
        return scale(self.b(self.dropout(activation(self.a(x))))) * self.factor + offsets.sum()
"""
IN_MAIN = [*JOB, "model._target_=__main__.Net"]
NUMBERS = itertools.count()


@pytest.fixture(params=["notebook", "script", "prompt"])
def execute(request, project, monkeypatch):
    """Runs code in a new `__main__`, whose source is kept as IPython keeps a cell's, is in a file, or is lost."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    write({"helper.py": "def scale(x): return x"})
    write_table()

    def run(text):
        name = f"<cell {next(NUMBERS)}>"
        if request.param == "notebook":
            monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
            for statement in ast.parse(text).body:
                exec(compile(ast.Module([statement], []), name, "exec"), vars(main))
            return
        if request.param == "script":
            Path(name := str(project / f"script{next(NUMBERS)}.py")).write_text(text)
            main.__file__ = name
        exec(compile(text, name, "exec"), vars(main))

    run.kind = request.param
    return run


def hashes():
    return CodeReader().snapshot(["__main__.Net"]).hashes


def test_each_definition_and_value_that_the_model_uses_counts(execute):
    execute(CELL)
    before = hashes()
    assert "helper.py" in before
    edits = {
        "WIDTH": ("WIDTH = 8", "WIDTH = 9"),
        "args.depth": ("depth=1", "depth=2"),
        "offsets": ("zeros", "ones"),
        "activation": ("relu", "tanh"),
        "Kind": ("PLAIN = 1", "PLAIN = 2"),
        "Pair": ("int = 1", "int = 2"),
        "Options": ("[1]", "[2]"),
        "dropout": ("0.25", "0.5"),
    }
    in_class = [
        ("gain = 1.0", "gain = 2.0"),
        ("self.gain *", "self.gain /"),
        ("shift=0", "shift=1"),
        ("+ off", "- off"),
    ]
    for name, edit in [*edits.items(), *(("Net", edit) for edit in in_class)]:
        execute(CELL.replace(*edit))
        assert [key for key, value in hashes().items() if before[key] != value] == [f"__main__.{name}"]


def test_other_definitions_comments_and_docstrings_do_not_count(execute):
    execute(CELL)
    before = hashes()
    edited = CELL.replace("return 1", "return 2").replace("unrelated=1", "unrelated=2")
    execute("# A comment.\n" + edited.replace("(self, x):", '(self, x):\n        "A docstring."\n'))
    assert hashes() == before


@pytest.mark.parametrize("execute", ["notebook", "script"], indirect=True)
def test_the_hashes_are_the_same_on_every_python(execute):
    execute(CELL)
    assert digest(hashes()) == "d2067d8796b8"


def test_a_redefined_class_is_a_change_and_what_the_run_did_to_a_global_is_not(execute):
    execute(CELL)
    runner.run([*IN_MAIN, "run.pause_at=3"])
    first = runner.run(IN_MAIN)
    assert ("changes" in first, runner.run(IN_MAIN)) == (False, first)
    execute(CELL.replace("relu", "tanh"))
    with pytest.raises(runner.UsageError, match=r"__main__\.activation has changed"):
        runner.run(IN_MAIN)
    assert runner.run([*IN_MAIN, "run.resume=fork"])["metrics"] != first["metrics"]


@pytest.mark.parametrize("execute", ["notebook", "script"], indirect=True)
def test_the_stored_copy_defines_the_model_and_runs_nothing_else(execute):
    cell = CELL.replace("offsets.sum()", "0").replace("dropout()", "make(0.25)()")
    execute(cell + "open('ran', 'x').close()\n")
    run, original = RunDirectory(runner.run(IN_MAIN)["dir"]), sys.modules["__main__"]
    assert "unused" not in (run.code / "__main__.py").read_text()
    with StoredModules(run):
        stored = sys.modules["__main__"].Net
        assert (stored is not original.Net, stored(1, 2)(torch.ones(3, 1)).shape) == (True, (3, 2))
    assert sys.modules["__main__"] is original


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_a_script_that_is_edited_while_it_runs_is_not_recorded_as_what_ran(execute):
    edited = CELL.replace("+ off", "- off")
    execute(CELL)
    Path(sys.modules["__main__"].__file__).write_text(edited)
    stale = hashes()
    execute(edited)
    assert stale != hashes()


@pytest.mark.parametrize("execute", ["notebook"], indirect=True)
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("torch.float16", "torch.bfloat16"),
        ("torch.ones(2, dtype=torch.bfloat16)", "torch.zeros(2, dtype=torch.bfloat16)"),
        ("nn.Sequential(nn.Dropout(0.1))", "nn.Sequential(nn.Dropout(0.2))"),
        ("functools.partial(nn.Linear, bias=True)", "functools.partial(nn.Linear, bias=False)"),
        ("nn.functional.relu", "nn.functional.gelu"),
        ("helper.scaled(1)", "helper.scaled(5)"),
        ("helper.Gain(1)", "helper.Gain(5)"),
        ("np.random.default_rng(1)", "np.random.default_rng(2)"),
        ("torch.Generator().manual_seed(1)", "torch.Generator().manual_seed(2)"),
        ("{'began': time.time(), 'rate': 1}", "{'began': time.time(), 'rate': 2}"),
        ("{'a': [{1, 2}]}", "{'a': [{1, 3}]}"),
        ("[torch.eye(2).to_sparse(), threading.Lock(), logging.getLogger(), 1]", "[2]"),
    ],
)
def test_a_global_of_any_kind_counts_by_its_value(execute, one, other):
    write({"helper.py": "def scaled(k): return lambda: k\nclass Gain:\n    def __init__(self, k): self._k = k"})

    def with_value(value):
        execute("import functools, helper, logging, numpy as np, threading, time, torch\nfrom torch import nn")
        execute(f"x = {value}\ndef Net(): return x")
        return hashes()

    assert with_value(one) == with_value(one) != with_value(other)


HELD = """
import dataclasses, enum, typing
class Act(enum.Enum):
    A = "a"
    B = "b"
    def build(self):
        from helper import scale
        return GAIN * 1
class Level(enum.IntEnum):
    LOW = 0
    def double(self): return 2 * self
class Shape(typing.NamedTuple):
    base: int = 8
    @property
    def width(self): return self.base * 4
@dataclasses.dataclass(slots=True)
class Node:
    scale: float = 1.0
    post: object = lambda x: x
    left: object = None
    right: object = None
GAIN, act, level, shape, tricks, node = 1, Act.A, Level.LOW, Shape(), {Act.A}, Node(scale=0.5)
node.left = node.right = node
def Net(): return act, level, shape, tricks, node
"""


@pytest.mark.parametrize(
    "edit",
    [
        ("GAIN * 1", "GAIN * 2"),
        ("= 1, Act", "= 2, Act"),
        ("2 * self", "3 * self"),
        ("base * 4", "base * 5"),
        ("{Act.A}", "{Act.A, Act.B}"),
        ("scale=0.5", "scale=0.1"),
    ],
)
def test_the_class_of_an_enum_or_a_tuple_counts_and_so_do_slots_and_a_sets_members(execute, edit):
    def taken(cell):
        execute(cell)
        return CodeReader().snapshot(["__main__.Net"])

    before, again, edited = taken(HELD), taken(HELD), taken(HELD.replace(*edit))
    assert before.extra_hashes == again.extra_hashes != edited.extra_hashes
    assert (before.hashes, list(before.late_files)) == (edited.hashes, ["helper.py"])


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_these_hashes_too_are_the_same_on_every_python_and_leave_the_ids_of_forks_alone(execute):
    execute(HELD)
    taken = CodeReader().snapshot(["__main__.Net"])
    assert (digest(taken.hashes), digest(taken.extra_hashes)) == ("68f01bff8495", "994a6658ce30")


@pytest.mark.parametrize("execute", ["notebook"], indirect=True)
def test_what_a_run_writes_to_a_slot_does_not_count(execute):
    execute(HELD)
    with importing_from(before := CodeReader().snapshot(["__main__.Net"])):
        execute("node.scale = 9")
    assert CodeReader().snapshot(["__main__.Net"]).extra_hashes == before.extra_hashes


@pytest.mark.parametrize("execute", ["notebook", "script"], indirect=True)
def test_a_timer_does_not_count_but_a_decorators_argument_and_a_local_import_do(execute):
    cell = """
import time, torch
START = time.time()
LABEL = f"run {START}"
AMP = False
@torch.autocast("cpu", enabled=AMP)
def Net():
    from helper import scale
    print(LABEL, time.time() - START)
"""
    execute(cell)
    before = hashes()
    execute(cell)
    assert (hashes(), "helper.py" in before) == (before, True)
    execute(cell.replace("False", "True"))
    assert hashes() != before


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_stored_code_has_a_table_of_classes_and_names_a_global_that_it_lacks(execute):
    script = """
import torch
from torch import nn
ACTIVATIONS = {"relu": nn.ReLU}
sizes = torch.tensor([2])
def Net(in_features):
    return nn.Sequential(ACTIVATIONS["relu"](), nn.Linear(in_features, 2))
"""
    execute(script)
    assert runner.load(runner.run(IN_MAIN)["dir"], stored_code=True).predict([{"x": 1}])
    execute(script.replace(", 2)", ", int(sizes))"))
    with pytest.raises(runner.UsageError, match="the global 'sizes'"):
        runner.load(runner.run([*IN_MAIN, "seed=1"])["dir"], stored_code=True)


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_stored_code_postpones_annotations_if_the_script_did(execute):
    execute("""
from __future__ import annotations
from torch import nn
def Net(in_features: OnlyForTypeCheckers):
    return nn.Linear(in_features, 2)
""")
    assert runner.load(runner.run(IN_MAIN)["dir"], stored_code=True).predict([{"x": 1}])


DETAILED = """
import dataclasses, functools, time, uuid, numpy as np, torch
tqdm = list
GAIN, SIZES = 2, [1, 2]
@dataclasses.dataclass
class Config:
    name: str
    width: int = 8
    layers: dict = dataclasses.field(default_factory=lambda: {"depth": 1})
    def __post_init__(self):
        self.folder = f"runs/{self.name}"
@dataclasses.dataclass
class Noise:
    @torch.no_grad()
    def __call__(self, x): return x * GAIN
    @functools.lru_cache
    def __getitem__(self, index): return index + 1
def size(self): return 3
Noise.__len__ = size
cfg = Config(name=uuid.uuid4().hex)
cfg.width = 16
cfg.layers["depth"] = 2
options = {"began": time.time(), "rate": 1}
options["rate"] = 5
options["until"] = time.time() + 60
rows = np.array([number for number in tqdm(SIZES)])
rows += 4
each = np.vectorize(lambda x: x + 7)
@dataclasses.dataclass
class Derived:
    started: float
    rate: float = 0.25
    out: str = ""
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    def __post_init__(self):
        object.__setattr__(self, "out", str(self.started)[::-1])
class Timer:
    def __init__(self, start): self.t0 = start
def make(name): return {"out": name[::-1]}
derived = Derived(started=time.time())
derived.rate = 0.5
timer = Timer(start=time.time())
made = make(name=uuid.uuid4().hex)
options["act"] = "relu"
options["out"] = f"runs/{options['began']}"
for number in range(2):
    number = time.time()
options["job"] = cfg.layers["job"] = 1234
tick: float = time.time()
options["tick"], options["spent"] = 0, 0
options["tick"] = tick
options["spent"] += time.time()
options.update(again=time.time())
class Net:
    def __init__(self):
        self.rate = options["rate"]
        self.more = options["act"], options["out"], options["until"], options["began"]
        self.times = options["again"], options["tick"], options["spent"]
        self.width = cfg.width
        self.parts = cfg.layers["depth"], cfg.folder, derived.rate, derived.out, derived.token
        self.others = Noise, rows, each, timer.t0, made["out"]
"""


def changes_between(execute, one, other):
    execute(one)
    stored = code_fingerprints(Fingerprints({}, {}), CodeReader().snapshot(["__main__.Net"]))
    execute(other)
    return [
        change.name.removeprefix("__main__.")
        for change in code_changes(stored, CodeReader().snapshot(["__main__.Net"]))
    ]


@pytest.mark.parametrize("execute", ["notebook", "script"], indirect=True)
@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("", "", []),
        ("class Net", "cfg.width = 16\noptions['rate'] = 5\nclass Net", []),
        ("1234", "1235", []),
        ("x * GAIN", "x / GAIN", ["Noise"]),
        ("= 2, [", "= 3, [", ["GAIN"]),
        ("index + 1", "index + 2", ["Noise"]),
        ("return 3", "return 4", ["Noise"]),
        ("cfg.width = 16", "", ["cfg"]),
        ('["depth"] = 2', '["depth"] = 3', ["cfg"]),
        ('["rate"] = 5', '["rate"] = 6', ["options"]),
        ("rows += 4", "rows += 5", ["rows"]),
        ("x + 7", "x + 8", ["each"]),
        ('"relu"', '"gelu"', ["options"]),
        ("rate = 0.5", "rate = 0.75", ["derived"]),
    ],
)
def test_wrapped_methods_count_and_so_does_what_is_read_beside_a_timestamp(execute, old, new, changed):
    assert changes_between(execute, DETAILED, DETAILED.replace(old, new)) == changed


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_a_run_that_was_stored_without_those_details_has_not_changed(execute):
    execute(DETAILED)
    code = CodeReader().snapshot(["__main__.Net"])
    assert code.extra_hashes
    assert code_changes(replace(code_fingerprints(Fingerprints({}, {}), code), extra_hashes={}), code) == []


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_what_a_run_writes_beside_a_timestamp_does_not_count(execute):
    execute(DETAILED)
    with importing_from(before := CodeReader().snapshot(["__main__.Net"])):
        sys.modules["__main__"].options["rate"] = 9
    assert CodeReader().snapshot(["__main__.Net"]).extra_hashes == before.extra_hashes


GROUPED = """
import time
cfg = {"name": time.time(), "conv": {"kernel_size": 3, "bias": True}}
cfg["conv"]["kernel_size"] = 5
class Net:
    def __init__(self):
        self.layer = dict(ARGUMENT)
        self.zeroed = self.layer.bias
"""


@pytest.mark.parametrize("execute", ["script"], indirect=True)
@pytest.mark.parametrize("argument", ['**cfg["conv"]', 'cfg["conv"]', 'options=cfg["conv"]'])
@pytest.mark.parametrize(("size", "changed"), [("= 5", []), ("= 7", ["cfg"])])
def test_a_group_beside_a_timestamp_counts_whole_if_it_is_handed_to_a_call(execute, argument, size, changed):
    script = GROUPED.replace("ARGUMENT", argument)
    assert changes_between(execute, script, script.replace("= 5", size)) == changed


@pytest.fixture
def percent_run(project, monkeypatch):
    """Saves a file and does what IPython's %run does with it. Returns the notebook's `__main__`."""
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    write({"helper.py": "def scale(x): return x"})
    write_table()

    def run(text, during=lambda: None, relative=False):
        (path := project / "defs.py").write_text(text)
        os.utime(path, (0, next(NUMBERS)))
        sys.modules["__main__"] = script = ModuleType("__main__")
        script.__file__ = path.name if relative else str(path)  # It is relative under `%run -i`.
        exec(compile(text, path, "exec"), vars(script))
        during()
        sys.modules["__main__"] = notebook
        del script.__name__
        vars(notebook).update({name: value for name, value in vars(script).items() if name != "__file__"})
        return notebook

    return run


def test_definitions_from_percent_run_count_as_they_do_in_the_script(percent_run):
    in_script = {}
    percent_run(CELL, lambda: in_script.update(hashes()))
    assert hashes() == in_script
    percent_run(CELL.replace("self.gain *", "self.gain /"))
    edited = hashes()
    linecache.clearcache()
    assert in_script != edited == hashes()
    percent_run(CELL)
    assert hashes() == in_script


def test_the_stored_source_follows_an_edit_between_two_percent_runs_that_leaves_the_functions_alone(percent_run):
    for gain in "gain = 1.0", "gain = 2.0":
        percent_run(CELL.replace("gain = 1.0", gain))
        assert gain in CodeReader().snapshot(["__main__.Net"]).main_source.decode()


def test_a_script_under_percent_run_counts_a_timestamp_by_its_latest_assignment(percent_run):
    found = []
    for stamp in "time.time()", "time.time()", "1", "2":
        percent_run(f"import time\nSTAMP = {stamp}\ndef Net(): return STAMP", lambda: found.append(hashes()))
    assert [found.index(one) for one in found] == [0, 0, 2, 3]


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_a_script_with_two_functions_of_one_name_keeps_its_source_through_an_edit(execute):
    script = CELL.replace("class Net(Base):", "    @factor.setter\n    def factor(self, value): pass\nclass Net(Base):")
    execute(script)
    before = CodeReader().snapshot(["__main__.Net"])
    Path(sys.modules["__main__"].__file__).write_text(script.replace("+ off", "- 2 * off"))
    assert CodeReader().snapshot(["__main__.Net"]) == before


TAKES_ITS_COPY = """from runner.user_code.snapshot import CodeReader
import helper
class Net: gain = {}
helper.scale(__file__)
copy = CodeReader().snapshot(['__main__.Net']).main_source.decode()
"""


@pytest.mark.parametrize("relative", [False, True])
def test_a_script_that_trains_under_percent_run_is_read_again_though_no_function_shows_the_edit(percent_run, relative):
    for gain in 1, 3:
        assert f"gain = {gain}" in percent_run(TAKES_ITS_COPY.format(gain), relative=relative).copy


def test_a_script_that_is_saved_while_it_runs_again_keeps_the_text_that_was_executed(percent_run, monkeypatch):
    before = percent_run(TAKES_ITS_COPY.format(1)).copy
    monkeypatch.setattr("helper.scale", lambda file: Path(file).write_text("\n" + TAKES_ITS_COPY.format(3)))
    assert percent_run(TAKES_ITS_COPY.format(1)).copy == before


def test_a_function_from_percent_run_reads_its_own_files_globals_and_not_the_notebooks(percent_run):
    found = []
    for width in "WIDTH = 8", "WIDTH = 9":
        percent_run(CELL.replace("WIDTH = 8", width)).WIDTH = 100
        found.append(hashes())
    assert found[0] != found[1]
    assert "WIDTH = 9" in CodeReader().snapshot(["__main__.Net"]).main_source.decode()
    percent_run(CELL.replace("WIDTH = 8", "WIDTH = 9"))
    assert hashes() == found[1]


def test_commands_say_that_a_run_needs_its_script_and_the_step_that_it_saves_can_be_scored(percent_run, cli):
    notebook = percent_run(
        CELL.replace(" + offsets.sum()", "").replace("dropout = make(0.25)", "dropout = nn.Identity")
    )
    job = [*IN_MAIN, "run.checkpoint.keep=1"]
    run = runner.run(job)["dir"]
    sys.modules["__main__"] = ModuleType("__main__")
    assert "Run the best config:\n  runner.run([" in cli("list").out
    assert "only in the script or notebook that defines it" in cli("evaluate", run).err
    refusal = cli("evaluate", run, "--step", "1", "--stored-code").err
    assert "a script or notebook has trained it" in refusal
    sys.modules["__main__"] = notebook
    saved = runner.run([*job, *re.search("Its command with (.*) gives", refusal)[1].split()])["dir"]
    sys.modules["__main__"] = ModuleType("__main__")
    assert cli("evaluate", saved, "--step", "1", "--stored-code").status == 0


STORABLE = CELL.replace("offsets.sum()", "0").replace("dropout()", "make(0.25)()")


@pytest.mark.parametrize("execute", ["notebook", "script"], indirect=True)
@pytest.mark.parametrize(
    "later",
    [
        "",
        "Base.gain = 5.0",
        "Net.forward = lambda self, x: self.b(self.a(x))",
        "Net.__call__ = lambda self, x: self.a(x)[:, :2]",
    ],
)
def test_stored_code_warns_if_a_class_was_changed_after_its_statement(execute, cli, later):
    execute(STORABLE + later)
    shown = cli("evaluate", runner.run(IN_MAIN)["dir"], "--stored-code")
    assert shown.status == 0
    assert "__main__.Net had other members or defaults" in shown.err if later else not shown.err


@pytest.mark.parametrize("execute", ["prompt"], indirect=True)
def test_stored_code_is_not_advised_for_a_model_that_could_not_be_stored(execute, cli):
    execute(CELL)
    run = runner.run(IN_MAIN)["dir"]
    execute(CELL.replace("relu", "tanh"))
    assert "the run has no intact copy for --stored-code" in cli("evaluate", run).err


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_a_relative_import_in_a_method_counts_and_works_in_the_stored_copy(execute, cli):
    def start(factor):
        write({"pkg/__init__.py": "", "pkg/layers.py": f"def scale(x): return {factor} * x"})
        forget_imports()
        importlib.import_module("pkg.layers")
        sys.modules["__main__"].__package__ = "pkg"
        execute(STORABLE.replace("        return scale(", "        from .layers import scale\n        return scale("))
        return runner.run([*IN_MAIN, "run.resume=fork"])

    first = start(1)
    assert start(20)["metrics"] != first["metrics"]
    shown = cli("evaluate", first["dir"], "--stored-code")
    assert (shown.status, shown.err) == (0, "")


WITH_OPTIONS = """
import argparse, torch, typing
from pathlib import Path
args, T = argparse.Namespace(width=4), typing.TypeVar("T")
ACTS = {"a": torch.relu}
def note(run, out=Path(__file__).parent): pass
class Net(torch.nn.Linear):
    def __init__(self, in_features, out_features, options=args): super().__init__(in_features, out_features)
    def forward(self, x): return ACTS["a"](super().forward(x))
"""


@pytest.mark.parametrize("execute", ["script"], indirect=True)
@pytest.mark.parametrize(
    ("script", "said"),
    [
        (WITH_OPTIONS, ""),
        (WITH_OPTIONS + "ACTS['a'] = torch.tanh", "__main__.ACTS had other members"),
        (WITH_OPTIONS.replace("options=args", "options=T"), "the global 'T' of the script"),
        (WITH_OPTIONS.replace("self, x", "self, x: T"), "the global 'T' of the script"),
    ],
)
def test_stored_code_is_doubted_only_for_what_the_model_leads_to(execute, cli, script, said):
    execute(script)
    shown = cli("evaluate", runner.run([*IN_MAIN, "callbacks=[{_target_:__main__.note}]"])["dir"], "--stored-code")
    is_lazy = "x: T" in script and sys.version_info >= (3, 14)  # An annotation is then not evaluated.
    assert said in shown.err if said and not is_lazy else not shown.err


@pytest.mark.parametrize("execute", ["script"], indirect=True)
def test_a_traceback_does_not_bring_an_edit_into_a_running_script(execute):
    execute(CELL)
    before = CodeReader().snapshot(["__main__.Net"])
    Path(sys.modules["__main__"].__file__).write_text(CELL.replace("+ off", "- 2 * off"))
    linecache.checkcache()
    assert CodeReader().snapshot(["__main__.Net"]) == before


def test_a_cells_earlier_timestamp_does_not_hide_the_value_from_percent_run(percent_run, monkeypatch):
    cell = "import time\nSCALE = time.time()\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (len(cell), None, cell.splitlines(keepends=True), "<cell>"))
    found = []
    for scale in 1, 50:
        percent_run(f"import time\nSCALE = {scale}\ndef Net(): return SCALE")
        found.append(hashes())
    assert found[0] != found[1]
