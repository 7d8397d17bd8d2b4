import contextlib
import multiprocessing
import os
import signal
from pathlib import Path

import pytest

HOOKS = '''
import json, os, signal, sys, time
from pathlib import Path


def once(name):
    """True for the first caller after the test has made the file."""
    try:
        os.remove(name)
    except FileNotFoundError:
        return False
    return True


class Hook:
    """Injects faults on request. Tests ask by creating files, because those do not change a run's id."""

    def __init__(self, tag):
        self.tag = tag

    def on_start(self, runner):
        facts = {"tag": self.tag, "step": runner.step, "pid": os.getpid()}
        facts |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
        with open("starts", "a") as file:
            file.write(json.dumps(facts) + "\\n")

    def on_after_step(self, runner):
        if os.path.exists(f"broken-{os.getpid()}") or (runner.step == 3 and os.path.exists(f"assert-{self.tag}")):
            Path(f"broken-{os.getpid()}").touch()  # As on a GPU, all later work in this process fails too.
            raise RuntimeError("CUDA error: device-side assert triggered")
        if runner.step == 3:
            if os.path.exists(f"raise-{self.tag}"):
                raise KeyError(f"bug {self.tag}")
            if os.path.exists(f"exit-{self.tag}"):
                sys.exit(0)
            if os.path.exists(f"memory-{self.tag}"):
                raise MemoryError
            while os.path.exists(f"die-{self.tag}") and not os.path.exists("waiting-0"):
                time.sleep(0.01)  # So that another trial is under way.
            if os.path.exists(f"die-{self.tag}") or once(f"kill-{self.tag}"):
                os.kill(os.getpid(), signal.SIGKILL)
            if once(f"term-{self.tag}"):
                os.kill(os.getpid(), signal.SIGTERM)
        if runner.step == 5 and once(f"wait-{self.tag}"):
            Path(f"waiting-{self.tag}").touch()
            while os.path.exists(f"waiting-{self.tag}") and not runner.policy.pause_requested:
                time.sleep(0.01)
'''

SMALL = """# @package _global_
train: {epochs: 2, batch_size: 320}
model: {width: 16}
run: {checkpoint: {every_steps: 2}}
callbacks: [{_target_: hooks.Hook, tag: "${seed}"}]
"""

_MAIN = """
import os, sys
os.setsid()
for descriptor, suffix in ((1, ".out"), (2, ".err")):
    os.dup2(os.open(name + suffix, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
exec(first)
from runner.cli.main import main
sys.exit(main(arguments))
"""


@pytest.fixture
def small(project):
    """The first arguments of a sweep whose trials take 8 steps and use a user's own conf/ and callback."""
    Path("hooks.py").write_text(HOOKS)
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/small.yaml").write_text(SMALL)
    return ["-m", "experiment=small"]


@pytest.fixture
def spawn(project):
    """The command line in a real process with a group of its own, forked from a server that has imported torch."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["runner.cli.inspection", "runner.cli.multirun", "torch._dynamo", "optuna"])

    def start(*arguments, name="process", first=""):
        scope = {"arguments": list(arguments), "name": name, "first": first}
        processes.append(context.Process(target=exec, args=(_MAIN, scope)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
