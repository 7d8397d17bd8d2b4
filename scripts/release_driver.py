"""The child process of compare_release.py. It runs many cases on one version of runner, so torch is imported once.

It must work on every release, so it uses only the command line, the names in `runner.__all__` and files on disk.
The working directory is the user's project, and each run of a case writes to runs/<ranks>/<variant>/<case>/.
"""

import contextlib
import functools
import inspect
import io
import json
import os
import pkgutil
import random
import re
import runpy
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

import runner
from runner.cli.main import main as command_line

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
IS_RANK_ZERO = int(os.environ.get("RANK", 0)) == 0
PUBLIC_DUNDERS = ("__call__", "__contains__", "__getitem__", "__iter__", "__len__")


def describe_parameters(function: Any) -> dict[str, dict[str, Any]]:
    """What a caller relies on in each parameter: its name, kind, position and default."""
    described = {}
    for position, param in enumerate(inspect.signature(function).parameters.values()):
        name = {param.VAR_POSITIONAL: "*args", param.VAR_KEYWORD: "**kwargs"}.get(param.kind, param.name)
        described[name] = {"kind": param.kind.description}
        if param.kind not in (param.KEYWORD_ONLY, param.VAR_KEYWORD):
            described[name]["position"] = position
        if param.default is not param.empty:
            described[name]["default"] = re.sub(r" at 0x\w+", "", repr(param.default))
    return described


def describe_api(objects: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """An entry for each of these functions and classes, and one for each public method and property of a class."""
    api: dict[str, dict[str, Any]] = {}
    for name, value in objects.items():
        api[name] = {"module": value.__module__, "parameters": {}}
        classes = value.__mro__ if inspect.isclass(value) else ()
        # What Python itself adds to a class differs between its versions, so only the package's own members count.
        package = value.__module__.partition(".")[0]
        members = {member for base in classes if base.__module__.partition(".")[0] == package for member in vars(base)}
        if not classes or (members & {"__init__", "__new__"} and not getattr(value, "_is_protocol", False)):
            api[name]["parameters"] = describe_parameters(value)
        for member in sorted(members):
            if member.startswith("_") and member not in PUBLIC_DUNDERS:
                continue
            attribute = getattr(value, member)
            if isinstance(attribute, property | functools.cached_property):
                api[f"{name}.{member}"] = {"property": True}
            elif inspect.isroutine(attribute):
                api[f"{name}.{member}"] = {"parameters": describe_parameters(attribute)}
    return api


def call(*arguments: str | Path) -> str:
    """Run one command of runner's in this process, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = command_line(list(map(str, arguments)))
    if status > 128:
        raise KeyboardInterrupt  # A signal stopped this command, and the remaining cases must not start.
    if status:
        raise RuntimeError(f"Exit status {status} from: runner {' '.join(map(str, arguments))}")
    return stdout.getvalue()


def only_run(root: Path) -> Path:
    [result] = root.glob("*/result.json")
    return result.parent


def run_training(case: dict[str, Any], root: Path, pause: bool) -> None:
    overrides = case["overrides"]
    if case["source"]:
        # The source's path is part of the run's id, so all variants start from the one that the release trained.
        source_root = root.parents[1] / "source" / root.name
        if root.parent.name == "release":
            call(*case["source"], f"run.root={source_root}")
        overrides = [*overrides, f"init.source={only_run(source_root)}"]
    call(*overrides, f"run.root={root}", *([case["pause"]] if pause else []))
    if pause and WORLD_SIZE > 1 and case["state_differs_by_rank"]:
        reference_root = root.parents[1] / "release-resumed" / root.name
        call(*overrides, f"run.root={reference_root}", case["pause"])
        call(*overrides, f"run.root={reference_root}")
    if pause or WORLD_SIZE > 1 or "--multirun" in overrides:
        return
    run = only_run(root)
    (root / "evaluate.json").write_text(call("evaluate", run, "--json"))
    if file := case["predict"]:
        call("predict", run, file, "--out", root / "predictions.csv")
        call("export", run, "--out", root / "export.safetensors")
        release_export = root.parents[1] / "release" / root.name / "export.safetensors"
        call("predict", release_export, file, "--trust-code", "--out", root / "export-predictions.csv")


def run_own_loop(case: dict[str, Any], root: Path, pause: bool) -> None:
    script = os.path.abspath("own_loop.py")
    random.seed(0)  # The example saves all global generators, but seeds only torch's.
    np.random.seed(0)
    with contextlib.chdir(root), contextlib.redirect_stdout(io.StringIO()) as stdout:
        runpy.run_path(script, run_name="__main__")
    if pause:  # The example cannot pause. Without its last checkpoint, it is as if it had been killed before the end.
        shutil.rmtree(max(root.glob("outputs/own_loop/step-*")))
    else:
        (root / "stdout.txt").write_text(stdout.getvalue())


def run_interface(case: dict[str, Any], root: Path, pause: bool) -> None:
    pkgutil.resolve_name("runner.sweep.search.Search")
    objects = {name: getattr(runner, name) for name in runner.__all__} | {"runner.cli.main:main": command_line}
    (root / "signatures.json").write_text(json.dumps(describe_api(objects), indent=1))
    (root / "defaults.yaml").write_text(call("--cfg", "job"))
    for option in case["overrides"]:
        (root / f"{option}.yaml").write_text(call(option, "--cfg", "job"))


def main(tree: str, cases_file: str, side: str) -> None:
    assert Path(runner.__file__).resolve().parents[1] == Path(tree), f"{runner.__file__} is not in {tree}."
    kinds = {"training": run_training, "own_loop": run_own_loop, "interface": run_interface}
    cases = json.loads(Path(cases_file).read_text())
    # A process keeps the data sets that it used last. With the variants in the outer loop, a resumed run reads its
    # data anew, as it would after a real pause.
    for variant in ("release", "resumed") if side == "release" else ("resumed", "scratch"):
        for case in cases:
            if variant == "resumed" and case["kind"] == "interface":
                continue
            root = Path("runs", str(WORLD_SIZE), variant, case["name"])
            root.mkdir(parents=True, exist_ok=True)
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                try:
                    kinds[case["kind"]](case, root, side == "release" and variant == "resumed")
                    status = "ok"
                except (Exception, SystemExit):
                    status = f"{stderr.getvalue()}{traceback.format_exc(-2)}"
            print(f"== {root}\n{stderr.getvalue() if status == 'ok' else status}", file=sys.stderr, flush=True)
            if IS_RANK_ZERO:
                (root / f"{side}.status").write_text(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
