import gc
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.startup import sitecustomize as startup

# Test processes run side by side, and would otherwise each spin a thread on every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Child processes find sitecustomize.py here. Those that `verify` starts get sys.path as their PYTHONPATH.
STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
sys.path.append(STARTUP)

OPTIONAL = ("hypothesis", "openpyxl", "PIL", "peft", "transformers")
"""Test files import these at the top. A GPU machine may lack them, and have no network to install them from."""
MISSING = [name for name in OPTIONAL if not find_spec(name)]

if "hypothesis" not in MISSING:
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
    settings.load_profile("seeded")


def pytest_make_collect_report(collector):
    """Skip a test file that imports a missing library."""
    for name in MISSING if isinstance(collector, pytest.Module) else ():
        if re.search(rf"^(from|import) {name}\b", collector.path.read_text(), re.MULTILINE):
            return pytest.CollectReport(collector.nodeid, "skipped", (str(collector.path), 1, f"needs {name}"), [])


@pytest.fixture
def shared_data():
    """The folder of public data sets beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """On a machine with a GPU, `run.device=auto` still means the CPU, except in tests marked `cuda`."""
    import torch

    if torch.accelerator.is_available() and not request.node.get_closest_marker("cuda"):
        torch.accelerator.synchronize()  # This starts the device now, before it is hidden from new processes.
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def _same_threads():
    """The number of threads decides the last bits, so no test may hand another number on to the next."""
    import torch

    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory. Modules that a test writes there are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # This goes by a module's name, so it would hide a constant that the next test sets in a module of the same name.
    monkeypatch.setattr("runner.user_code.live.module_constants._set_by_runs", {})
    before = dict(sys.modules)
    yield tmp_path
    changed = {name: module for name, module in dict(sys.modules).items() if before.get(name) is not module}
    for name, module in changed.items():
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(project, capsys):
    """The command line, in this process: `cli("train.epochs=1")` has a status, an out and an err."""
    from runner.cli.main import main

    def call(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


def freeze_live_objects():
    """Sweeps collect garbage between trials, and would each time walk all that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with startup.collector_paused():
        outcome = yield
        freeze_live_objects()
    return outcome


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Some tests import a large library, such as MLflow, only when they run."""
    modules = len(sys.modules)
    outcome = yield
    if len(sys.modules) > modules + 20:
        freeze_live_objects()
    return outcome
