"""The process in which check_gpu.py runs one part. A part is a function that raises or exits if it fails."""

import argparse
import importlib
import logging
import pkgutil
import sys
from pathlib import Path

from machine import describe_libraries, describe_machine

PARTS = {
    "machine": f"{__name__}:check_machine",
    "tests": "check_gpu_tests:run_cuda_tests",
    "resume": "check_gpu_resume:check_resume",
    "speed": "benchmark_large:time_large",
    "checkpoint": "benchmark_stall:time_stall",
    "distributed": "check_gpu_ranks:check_distributed",
    "sharding": "check_gpu_sharding:check_sharding",
}


def check_machine(flags: argparse.Namespace, folder: Path) -> None:
    print(describe_machine(), describe_libraries(), sep="\n")
    if flags.device == "cpu" and not flags.tiny:
        sys.exit("torch finds no CUDA GPU on this machine. Run this on one that has, or add --tiny to use the CPU.")
    for module in "runner.cli.training", "runner.experiment.attempt":  # Else every part would fail in the same way.
        importlib.import_module(module)
    if flags.device == "cpu":
        print("This checks the script on a CPU, where no graph is captured. It says nothing about a GPU.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--deadline", type=float, required=True, help="by time.monotonic(), which processes share")
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--tiny", action="store_true")
    flags = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        import torch

        flags.device = "cuda" if torch.cuda.is_available() else "cpu"
        # On a CPU, each run would warn that it has no graph.
        logging.getLogger("runner").setLevel(logging.WARNING if flags.device == "cuda" else logging.ERROR)
        pkgutil.resolve_name(PARTS[flags.part])(flags, Path.cwd())
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} cannot import {error.name}. Install it, or add its folder to PYTHONPATH.")


if __name__ == "__main__":
    main()
