"""Time runner against Lightning and against loops written by hand. Lightning comes with the `benchmark` extra.

Contenders take turns within each round. A figure is the median over the rounds of a ratio within one round.
"""

import argparse
import functools
import itertools
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import benchmark_loops as loops
import benchmark_workloads as workloads
import torch
from benchmark_figures import print_speeds, spread
from benchmark_fingerprints import FILES, seconds_to_start
from benchmark_frozen import measure_frozen
from benchmark_large import time_large
from benchmark_sampler import FEW_ROWS, MANY_ROWS, first_step
from benchmark_sharing import measure_sharing
from benchmark_stall import time_stall
from check_gpu_resume import check_resume
from environment import REPO, child_environment
from machine import describe_machine

T = TypeVar("T")
ENV = child_environment(REPO / "scripts")
RUNNER = [sys.executable, "-m", "runner"]

BARE_SCRIPT = """
import os, time, torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
nn.functional.cross_entropy(model(torch.randn(32, 64)), torch.randint(10, (32,))).backward()
optimizer.step()
print(time.time(), flush=True)
os._exit(0)
"""
FIRST_STEP = "import os, time\ndef leave(run):\n    print(time.time(), flush=True)\n    os._exit(0)\n"


def interleaved(contenders: dict[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender's figures. A first round warms up and is dropped; the order is reversed in every other one."""
    figures: dict[str, list[T]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            figures[name].append(contenders[name]())
    return {name: values[1:] for name, values in figures.items()}


def cpu(flags: argparse.Namespace, folder: Path) -> None:
    work, threads = workloads.digits(), torch.get_num_threads()
    others = {"hand-tuned loop": loops.hand_tuned, "DataLoader loop": loops.plain_loop}
    others |= loops.lightning_if_installed()
    contenders = {"runner": lambda: loops.with_runner(work, "cpu", "run.threads=1")}
    contenders |= {name: functools.partial(loop, work, "cpu") for name, loop in others.items()}
    torch.set_num_threads(1)
    speeds = interleaved(contenders, flags.rounds)
    torch.set_num_threads(threads)
    print_speeds(f"{work.name} on cpu, {work.steps} steps of {work.batch_size} rows", speeds)


def launch(flags: argparse.Namespace, folder: Path) -> None:
    def seconds(*command: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "first_step.py").write_text(FIRST_STEP)
            began = time.time()
            done = subprocess.run(command, cwd=empty, env=ENV, capture_output=True, check=True)
            return float(done.stdout) - began

    times = interleaved(
        {
            "runner": lambda: seconds(*RUNNER, "run.device=cpu", "callbacks=[{_target_:first_step.leave}]"),
            "bare": lambda: seconds(sys.executable, "-c", BARE_SCRIPT),
        },
        flags.rounds,
    )
    more = [own - bare for own, bare in zip(times["runner"], times["bare"], strict=True)]
    print(f"\nSeconds from launch to the first step\n  runner {spread(times['runner'])}")
    print(f"  a bare torch script {spread(times['bare'])}\n  the difference {spread(more)}")


def fingerprints(flags: argparse.Namespace, folder: Path) -> None:
    print(f"\nSeconds to import a project of {FILES} files")
    for script, first in itertools.product((False, True), (True, False)):
        title = f"{'a script' if script else 'a command'}, {'the first time' if first else 'after an edit of one file'}"
        start = functools.partial(seconds_to_start, folder, ENV, first=first, script=script)
        starts = {
            "plain": functools.partial(start, fingerprint=False),
            "runner": functools.partial(start, fingerprint=True),
        }
        times = interleaved(dict(starts), flags.rounds)
        more = [own - plain for own, plain in zip(times["runner"], times["plain"], strict=True)]
        print(f"  {title}: {spread(times['plain'])}, to which fingerprinting adds {spread(more)}")


def sampler(flags: argparse.Namespace, folder: Path) -> None:
    starts = {str(rows): functools.partial(first_step, rows, folder, ENV) for rows in (FEW_ROWS, MANY_ROWS)}
    few, many = interleaved(dict(starts), flags.rounds).values()
    print(f"\nUp to the first step with sampler=large: {FEW_ROWS:,} rows, and what {MANY_ROWS:,} rows add")
    for index, unit in enumerate(("seconds", "peak MB")):
        more = [large[index] - small[index] for small, large in zip(few, many, strict=True)]
        print(f"  {unit}: {spread([small[index] for small in few])}, and {spread(more)}")


def main() -> None:
    sections = {"cpu": cpu, "launch": launch, "fingerprints": fingerprints, "sampler": sampler}
    sections |= {"frozen": measure_frozen}
    sections |= {"checkpoint": time_stall, "large": time_large, "resume": check_resume}
    default = list(sections)[: None if torch.cuda.is_available() else 6]
    sections |= {"sharing": measure_sharing}  # It takes a quarter of an hour, so it must be asked for.
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=default)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    parser.add_argument("--tiny", action="store_true", help="cut `checkpoint`, `large` and `resume` down")
    parser.add_argument("--seconds", type=float, default=600, help="the time for each of those three (default: 600)")
    parser.set_defaults(steps=None)
    flags = parser.parse_args()
    logging.basicConfig(handlers=[logging.StreamHandler()])
    logging.getLogger("runner").setLevel(logging.WARNING)
    print(describe_machine())
    for name in flags.only:
        flags.deadline = time.monotonic() + flags.seconds
        with tempfile.TemporaryDirectory() as folder:
            sections[name](flags, Path(folder))


if __name__ == "__main__":
    main()
