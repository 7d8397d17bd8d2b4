"""What `run.mirror` costs, in steps a second and in memory, against MinIO behind 100 ms of latency."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark_figures import print_target, ratios, spread
from environment import child_environment
from machine import describe_machine
from minio_server import BUCKET, minio

import runner

LATENCY = 0.1
_UPLOAD = """
import os, resource, sys, runner

def write(run):
    with open(run.dir / "large.bin", "wb") as file:
        for _ in range(int(sys.argv[1])):
            file.write(os.urandom(2**20))

runner.run(sys.argv[2:], callbacks=[type("Large", (), {"on_start": staticmethod(write)})()])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


class Stopwatch:
    def on_start(self, run: Any) -> None:
        self.began = time.perf_counter()

    def on_end(self, run: Any) -> None:
        self.seconds, self.steps = time.perf_counter() - self.began, run.step


def time_run(overrides: list[str], folder: Path) -> tuple[float, float]:
    """Steps a second while training, and the seconds that the command spends before and after that."""
    watch, began = Stopwatch(), time.perf_counter()
    runner.run([*overrides, f"run.root={folder}", "run.device=cpu"], callbacks=[watch])
    around = time.perf_counter() - began - watch.seconds
    shutil.rmtree(folder)
    return watch.steps / watch.seconds, around


def measure_speed(rounds: int, epochs: int, folder: Path) -> None:
    job, found = [f"train.epochs={epochs}"], {False: [], True: []}
    time_run(["train.epochs=1", f"run.mirror={BUCKET}/warm-up"], folder)
    for number in range(rounds):
        for mirrored in (False, True) if number % 2 else (True, False):
            found[mirrored].append(time_run([*job, *[f"run.mirror={BUCKET}/{number}"] * mirrored], folder))
    (plain, plain_around), (speeds, around) = (map(list, zip(*found[key], strict=True)) for key in (False, True))
    print(f"The default job for {epochs} epochs: {spread(plain, 0)} steps/s alone, {spread(speeds, 0)} mirrored")
    extra = statistics.median(around) - statistics.median(plain_around)
    print(f"Taking the lease, the last upload and the release add {extra:.1f} s to the command.")
    print_target("the speed with a mirror over that without", ratios(speeds, plain), 0.97, judged=True)


def measure_memory(mebibytes: int, folder: Path) -> None:
    """Random bytes stand in for weights. A model of that size would hide the upload's memory below its own peak."""

    def peak(*overrides: str) -> int:
        command = [sys.executable, "-c", _UPLOAD, str(mebibytes), "train.epochs=1", f"run.root={folder}", *overrides]
        output = subprocess.run(command, env=child_environment(), check=True, stdout=subprocess.PIPE).stdout
        shutil.rmtree(folder)
        return int(output)

    added = (peak(f"run.mirror={BUCKET}/large") - peak()) / 1e6
    print_target(f"the MB of peak memory that uploading {mebibytes} MiB adds", [added], 256, at_most=True, judged=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--mebibytes", type=int, default=1024)
    flags = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch, minio(Path(scratch, "store"), LATENCY):
        measure_speed(flags.rounds, flags.epochs, Path(scratch, "runs"))
        measure_memory(flags.mebibytes, Path(scratch, "runs"))


if __name__ == "__main__":
    main()
