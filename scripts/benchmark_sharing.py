"""A part of benchmark.py: sweeps that share steps, and one that cannot, each against `run.share=false`."""

import argparse
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmark_figures import print_target, ratios, spread
from environment import child_environment

from runner.rundir.directory import RunDirectory
from runner.rundir.provenance import read_attempts

JOB = ["model=cnn", "scheduler=wsd", "run.device=cpu"]
DECAYS = "scheduler.lr.final_value=0,1e-5,2e-5,5e-5,1e-4,2e-4,5e-4,1e-3"
RATES = "optimizer.lr=0.001,0.002,0.003,0.004"
TRIAL_SECONDS = 60


def sweep(overrides: list[str], share: bool, folder: Path) -> tuple[float, int]:
    """The command's seconds in a fresh root, and the steps that its trials trained themselves."""
    shutil.rmtree(folder / "outputs", ignore_errors=True)
    command = [sys.executable, "-m", "runner", "-m", *JOB, *overrides, f"run.share={'auto' if share else 'false'}"]
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True, check=True)
    seconds, steps = time.perf_counter() - began, 0
    for path in folder.glob("outputs/*/result.json"):
        (attempt,) = read_attempts(path.parent)
        steps += (RunDirectory(path.parent).read_result() or {})["step"] - attempt.get("shared_from", {}).get("step", 0)
    return seconds, steps


def measure_sharing(flags: argparse.Namespace, folder: Path) -> None:
    short, long = (sweep([f"train.epochs={epochs}"], False, folder)[0] for epochs in (5, 45))
    epoch_seconds = (long - short) / 40
    budget = f"train.epochs={5 * math.ceil(1.1 * TRIAL_SECONDS / epoch_seconds / 5)}"
    (shared, shared_steps), (alone, steps) = (sweep([budget, DECAYS], share, folder) for share in (True, False))
    print(f"\nEight decays over the last fifth, with {budget}")
    print(f"  shared: {shared_steps:,} steps in {shared:.0f} s; alone: {steps:,} steps in {alone:.0f} s")
    print_target("the share of the steps that is trained", [shared_steps / steps], 0.31, at_most=True, judged=True)
    print_target("the speed-up", [alone / shared], 2.8, judged=True)

    budget = f"train.epochs={math.ceil(2 / epoch_seconds)}"
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for round in range(flags.rounds):
        for share in (True, False)[:: -1 if round % 2 else 1]:
            seconds[share].append(sweep([budget, RATES], share, folder)[0])
    print(f"\nFour learning rates, which share nothing, with {budget}: {spread(seconds[False], 1)} s alone")
    print_target("its time with sharing on", ratios(seconds[True], seconds[False]), 1.02, at_most=True, judged=True)
