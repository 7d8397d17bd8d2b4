"""Helpers that read a sweep's runs and study, and that kill its process."""

import json
from pathlib import Path

from tests.runs import assert_same_run, result


def runs(root="outputs"):
    return {path.parent.name: path.parent for path in Path(root).glob("[!.]*/result.json")}


def states(root="outputs"):
    return sorted((run["status"], run["reason"], run["step"]) for run in map(result, runs(root).values()))


def starts():
    """What the test's hook saw each time that a trial began."""
    return [json.loads(line) for line in Path("starts").read_text().splitlines()]


def study(root="outputs"):
    (path,) = Path(root).glob(".sweeps/search-????????????/study.json")
    return path


def trials(root="outputs"):
    return json.loads(study(root).read_text())["trials"]


def exit_code(process):
    process.join(240)
    return process.exitcode


def assert_same_runs(root, other):
    assert runs(root).keys() == runs(other).keys() != set()
    for name, path in runs(root).items():
        assert_same_run(path, runs(other)[name])


def kill_before_write(count):
    """Code after which a process gets SIGKILL just before its `count`th commit of a file."""
    return f"""
import itertools, signal
def replace(*arguments, real=os.replace, calls=itertools.count(1), **options):
    if next(calls) == {count}:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments, **options)
os.replace = replace
"""


FINISHED = ("finished", "completed", 8)
