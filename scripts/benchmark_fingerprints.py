"""A part of benchmark.py: what fingerprinting adds to the start of a project of 200 files."""

import shutil
import subprocess
import sys
from pathlib import Path

FILES, CLASSES = 200, 8

_CLASS = '''

class Block{number}(Base):
    """A block of a network."""

    def __init__(self, width: int = {number}, rate: float = 0.1) -> None:
        self.layers = [Base(width * (index + 1), name=f"layer {{index}}") for index in range(3)]
        self.scale = math.sqrt(width) if rate > 0 else 1.0

    def forward(self, batch: dict) -> float:
        for layer in self.layers:
            batch = {{key: layer(value) * self.scale for key, value in batch.items()}}
        return sum(batch.values())
'''

# Each start is a new process. The plain one only imports the project. The other one does so as a launch does.
# A script has imported the project before it calls runner, which then has to compare each module with its file.
_START = """
import contextlib, importlib, sys, time
from runner.cli.composing import Composer
from runner.experiment.launch import directory_of
from runner.rundir.lock import RunLock
from runner.rundir.version_recorder import VersionRecorder
from runner.user_code.import_hook import importing_from

job = Composer().job(["model=custom", "model._target_=project.Net"])
began = time.perf_counter()
if sys.argv[3] == "script":
    importlib.import_module("project")
with contextlib.ExitStack() as stack:
    if sys.argv[1] != "plain":
        version = job.version()
        assert len(version.code.files) == int(sys.argv[2])
        VersionRecorder(stack.enter_context(RunLock(directory_of(job, version))), version, []).begin(0, [])
        stack.enter_context(importing_from(version.code))
    importlib.import_module("project")
    print(time.perf_counter() - began)
"""


def write_project(folder: Path) -> None:
    """A package in which each file has about 100 lines, and imports the one before it."""
    (folder / "project").mkdir(parents=True)
    modules = [f"part{number}" for number in range(FILES - 1)]
    for number, module in enumerate(modules):
        base = f"from .{modules[number - 1]} import Base" if number else "Base = object"
        classes = "".join(_CLASS.format(number=CLASSES * number + index) for index in range(CLASSES))
        (folder / "project" / f"{module}.py").write_text(f"import math\nimport os.path\n{base}\n{classes}")
    (folder / "project/__init__.py").write_text("".join(f"from . import {module}\n" for module in modules))


def seconds_to_start(folder: Path, env: dict[str, str], *, fingerprint: bool, first: bool, script: bool) -> float:
    """A `first` start has no cached bytecode or hashes. Before any other, one file is edited."""
    folder = folder / ("fingerprinted" if fingerprint else "plain")
    if not folder.exists():
        write_project(folder)
    for name in ("outputs", "cache", "project/__pycache__")[: None if first else 1]:
        shutil.rmtree(folder / name, ignore_errors=True)
    with (folder / "project/part0.py").open("a") as file:
        file.write("EDITED = True\n")
    env = env | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", _START, folder.name, str(FILES), "script" if script else "command"]
    return float(subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout)
