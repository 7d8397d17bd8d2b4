"""A part of benchmark.py: the time and memory that a billion rows add to a start under `sampler=large`."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

FEW_ROWS, MANY_ROWS = 1_000, 1_000_000_000

_PROJECT = """
import os, resource, sys, time
import torch

class Rows:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return torch.tensor([row % 7, row % 11, row % 13], dtype=torch.float32), row % 7

def leave(run):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(time.time(), peak / 1e6, flush=True)
    os._exit(0)
"""


def first_step(rows: int, folder: Path, env: dict[str, str]) -> tuple[float, float]:
    """The seconds from a launch to the end of step 1, and the peak memory in MB. The split is the default one."""
    (folder / "project.py").write_text(_PROJECT)
    shutil.rmtree(folder / "outputs", ignore_errors=True)
    data = ["data=custom", "data.train._target_=project.Rows", f"+data.train.count={rows}", "sampler=large"]
    command = [sys.executable, "-m", "runner", *data, "run.device=cpu", "callbacks=[{_target_:project.leave}]"]
    began = time.time()
    ended, peak = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True).stdout.split()
    return float(ended) - began, float(peak)
