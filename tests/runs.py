"""Running runner from a test, and comparing what runs leave behind."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from runner.replay.retraining import model_at_step
from scripts.environment import child_environment

REPO = Path(__file__).resolve().parents[1]
ENV = child_environment() | {"CUDA_VISIBLE_DEVICES": ""}
COMMAND = [sys.executable, "-m", "runner"]


def shell(*arguments, **options):
    """`python -m runner` in a real process, in the working directory."""
    options = {"capture_output": True, "text": True, "env": ENV, "timeout": 300} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def directory(run):
    """A run is given as its result or as its directory."""
    return Path(run["dir"] if isinstance(run, dict) else run)


def weights(run, which="last"):
    return load_file(directory(run) / "weights" / f"{which}.safetensors")


def weights_at_step(run, step):
    return model_at_step(directory(run), step).weights


def history(run):
    """metrics.jsonl without what depends on the clock."""
    lines = (directory(run) / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if not key.startswith("time/")} for line in lines]


def result(run):
    return json.loads((directory(run) / "result.json").read_text())


def assert_same_run(one, other):
    """Both sets of weights, the history and the result are the same, to the bit."""
    for which in ("last", "best"):
        torch.testing.assert_close(weights(one, which), weights(other, which), rtol=0, atol=0)
    assert history(one) == history(other)
    assert result(one) == result(other)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False
