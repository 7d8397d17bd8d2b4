import ast
import importlib
import inspect
import pickle
import shutil
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from runner.user_code.import_hook import importing_from
from runner.user_code.snapshot import CodeReader
from tests.editing import forget_imports, write

MODULE = """
WIDTH = 1
CALLS = 0
def count():
    global CALLS
    CALLS += 1
class Net:
    def forward(self, scale=2):
        return 3
"""


@pytest.fixture(autouse=True)
def _own_imports(project):
    yield
    forget_imports()


def snapshot(*names):
    return CodeReader().snapshot(names)


def test_the_users_code_and_its_imports_are_found_without_running_them():
    write(
        {
            "mine/__init__.py": "raise SystemExit",
            "mine/net.py": "import os, numpy.linalg\nfrom . import blocks\ndef f():\n    from .deep.act import relu",
            "mine/blocks.py": "import helper\nfrom runner.task import Loss\nfrom mine.net import *",
            "mine/deep/act.py": "from ..broken import x\nfrom .... import beyond",
            "mine/broken.py": "def (",
            "mine/unused.py": "",
            "helper.py": "a = 1\n",
        }
    )
    found = snapshot("mine.net.Net.build", "torch.nn.Linear", "runner.task.Loss", "nowhere.Thing", "no name")
    in_package = [f"mine/{name}.py" for name in ("__init__", "blocks", "broken", "deep/act", "net")]
    assert list(found.hashes) == ["helper.py", *in_package]
    assert "mine" not in sys.modules


@pytest.mark.parametrize("folder", ["libs", "."])
def test_an_installed_distribution_is_not_the_users_code_but_an_editable_one_is(project, folder):
    installed = {
        "library/__init__.py": "import library.part",
        "library/part.py": "",
        "company/shared.py": "",
        "library-1.0.dist-info/RECORD": "library/__init__.py,sha256=a,1\nlibrary/part.py,,\ncompany/shared.py,,\n",
        "edited.py": "",
        "edited-1.0.dist-info/RECORD": "__editable__.edited-1.0.pth,,\n",
    }
    write({f"{folder}/{name}": text for name, text in installed.items()})
    write({"net.py": "import library, edited, company.shared, company.own", "company/own.py": ""})
    sys.path.insert(0, str(project / folder))
    assert list(snapshot("net.Net").hashes) == ["company/own.py", "edited.py", "net.py"]


@pytest.mark.parametrize("edit", [lambda: write({"pack/deep/late.py": "VALUE = 2"}), lambda: shutil.rmtree("pack")])
def test_a_snapshot_is_what_gets_imported_whatever_happens_to_the_files(monkeypatch, edit):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write(
        {"pack/__init__.py": "def f():\n    from .deep import late\n    return late", "pack/deep/late.py": "VALUE = 1"}
    )
    taken = pickle.loads(pickle.dumps(snapshot("pack.f")))
    edit()
    with importing_from(taken):
        late = importlib.import_module("pack").f()
    assert (late.VALUE, inspect.getsource(late).strip()) == (1, "VALUE = 1")


def test_cached_bytecode_never_hides_a_quick_edit_of_the_same_size(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for value in (1, 2, 1):
        write({"net.py": f"VALUE = {value}"})
        with importing_from(snapshot("net.VALUE")):
            assert value == importlib.import_module("net").VALUE
        forget_imports()
    assert any(Path("__pycache__").iterdir())


def test_a_module_that_a_run_imported_is_recorded_as_it_was_until_it_is_reloaded(caplog):
    write({"net.py": MODULE})
    with importing_from(first := snapshot("net.Net")):
        net = importlib.import_module("net")
    write({"net.py": MODULE.replace("def count", "def renamed")})
    assert snapshot("net.Net") == first
    assert "net.py is not what this process has imported" in caplog.text
    caplog.clear()
    importlib.reload(net)
    reloaded = snapshot("net.Net")
    forget_imports()
    assert (reloaded, caplog.text) == (snapshot("net.Net"), "")
    assert reloaded.hashes != first.hashes


@pytest.mark.parametrize("edit", [("=2", "=5"), ("3", "5"), ("3", "3\n    def extra(self): pass")])
def test_a_file_that_was_edited_after_the_user_imported_it_is_not_recorded_as_what_ran(caplog, edit):
    write({"net.py": MODULE})
    importlib.import_module("net")
    write({"net.py": MODULE.replace(*edit)})
    stale = snapshot("net.Net")
    assert "net.py is not what this process has imported" in caplog.text
    forget_imports()
    assert (stale.hashes != snapshot("net.Net").hashes, stale.files["net.py"].source) == (True, None)


def test_a_later_start_of_a_script_compares_its_imports_with_their_files_without_parsing(monkeypatch, project):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    padded = MODULE + "# A long file.\n" * 2000

    def start(imported, width=1):
        forget_imports()
        write({"net.py": imported})
        importlib.import_module("net").WIDTH = width
        write({"net.py": padded})
        return snapshot("net.Net").hashes

    cases = [(padded,), (padded, 2), (padded.replace("=2", "=55"),), (padded.replace("3", "5555"),)]
    expected = []
    for case in cases:
        shutil.rmtree("cache", ignore_errors=True)
        expected.append(start(*case))
    assert len(set(map(str, expected))) == len(cases)
    with mock.patch.object(ast, "parse", wraps=ast.parse) as parse:
        found = [start(*case) for case in cases]
    assert found == expected
    assert {call.args[0] for call in parse.call_args_list} <= {"0", "1"}  # Only the values of constants that were set.


def test_an_imported_module_with_a_very_long_expression_is_its_file(caplog):
    write({"net.py": "def net(x):\n    return " + " + ".join(f"{number} * x" for number in range(1100))})
    expected = snapshot("net.net").hashes
    importlib.import_module("net")
    assert (snapshot("net.net").hashes, caplog.text) == (expected, "")


def test_a_module_that_the_user_imported_and_used_and_commented_is_its_file(caplog):
    write({"net.py": MODULE})
    expected = snapshot("net.Net").hashes
    importlib.import_module("net").count()
    write({"net.py": "# A comment.\n" + MODULE.replace("return", '"""A docstring."""\n        return')})
    assert (snapshot("net.Net").hashes, caplog.text) == (expected, "")


def test_a_constant_that_the_program_sets_counts_and_one_that_a_run_sets_does_not(caplog):
    write({"net.py": MODULE})
    written, net = snapshot("net.Net"), importlib.import_module("net")
    for _ in range(2):
        with importing_from(snapshot("net.Net")):
            net.WIDTH += 1
        assert snapshot("net.Net") == written
    seen = []
    for net.WIDTH in (7, 8, 7):
        seen.append(snapshot("net.Net"))
    assert (seen[0] == seen[2] != seen[1], seen[0].files) == (True, written.files)
    assert seen[0].hashes.keys() == {"net.py", "net.WIDTH"}
    assert "WARNING" not in caplog.text


def test_a_class_from_before_a_reload_is_not_taken_for_the_new_one(caplog):
    write({"blocks.py": MODULE, "net.py": "from blocks import Net"})
    net = importlib.import_module("net")
    write({"blocks.py": MODULE.replace("3", "55")})
    importlib.reload(sys.modules["blocks"])
    stale = snapshot("net.Net").hashes
    assert "blocks.Net from before its module was reloaded" in caplog.text
    importlib.reload(net)
    assert stale.keys() - snapshot("net.Net").hashes.keys() == {"net.Net"}


def test_a_module_that_ipython_has_patched_is_recorded_as_it_is_now(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "IPython.extensions.autoreload", sys)
    write({"net.py": MODULE})
    net = importlib.import_module("net")
    for text in (MODULE, MODULE.replace("3", "55"), MODULE):
        write({"net.py": text})
        exec(compile(text, net.__file__, "exec"), vars(net))  # This keeps the module's spec, as %autoreload does.
        assert snapshot("net.Net").files["net.py"].source == text.encode()
    assert not caplog.text


def test_a_method_that_ipython_has_compiled_by_itself_is_found_in_its_file(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "IPython.extensions.autoreload", sys)
    method = "\n    def forward(self):\n        return math.sqrt({})\n"
    write({"net.py": f"import math\nclass Net:{method.format(1)}"})
    net = importlib.import_module("net")
    for number in 1, 22, 1:
        write({"net.py": (text := f"import math\nclass Net:{method.format(number)}")})
        exec(compile(f"class __autoreload_class__:{method.format(number)}", net.__file__, "exec"), made := {})
        net.Net.forward.__code__ = made["__autoreload_class__"].forward.__code__  # As IPython 9 does.
        assert snapshot("net.Net").files["net.py"].source == text.encode()
    assert not caplog.text
    write({"net.py": text.replace("sqrt", "exp")})
    assert snapshot("net.Net").files["net.py"].source == text.encode()


def test_a_module_that_the_code_finds_by_itself_is_recorded_wherever_and_whenever_it_was_imported(monkeypatch, project):
    loader = "import importlib, sys\nsys.path.append('../shared')\nimport acts\nimportlib.import_module('early')"
    write({"shared/acts.py": "", "own/net.py": loader, "own/early.py": ""})
    monkeypatch.chdir("own")
    monkeypatch.setattr(sys, "path", [str(project / "own"), *sys.path[1:]])
    importlib.import_module("early")
    with importing_from(taken := snapshot("net.Net")):
        importlib.import_module("net")
    del sys.modules["acts"]
    assert sorted(taken.late_files) == ["acts.py", "early.py"]


def test_a_module_from_a_zip_or_an_import_hook_gets_a_warning_and_a_namespace_package_none(caplog, monkeypatch):
    with zipfile.ZipFile("code.zip", "w") as archive:
        archive.writestr("zipped.py", MODULE)
    monkeypatch.syspath_prepend(Path("code.zip").resolve())
    from_notebook = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("from_notebook", mock.Mock()))
    monkeypatch.setitem(sys.modules, "from_notebook", from_notebook)
    write({"space/net.py": "import os, os.path, importlib.util, zipped, from_notebook, absent"})
    assert list(snapshot("space.net.Net").files) == ["space/net.py"]
    assert sorted(record.args[0] for record in caplog.records) == ["from_notebook", "zipped"]
