"""Time a resume at step 10 and at step 1,000,000: a whole process that loads, trains one step, saves and leaves.

Both runs are really trained that far, which takes some minutes.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from environment import child_environment

CONFIG = ["model.width=4", "model.depth=1", "optimizer=sgd", "optimizer.lr=0.001", "scheduler=cosine"]
CONFIG += ["train.batch_size=4", "train.max_steps=1000000000", "train.eval_every=10000", "run.device=cpu"]


def train_to(root: Path, step: int) -> tuple[float, float]:
    """The seconds that it took: by the clock, and of the processor."""
    command = [sys.executable, "-m", "runner", *CONFIG, f"run.root={root}", f"run.pause_at={step}"]
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, cwd=root, env=child_environment(), check=True, capture_output=True)
    seconds = time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    (result,) = root.glob("*/result.json")
    assert json.loads(result.read_text())["step"] == step
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as early, tempfile.TemporaryDirectory() as late:
        roots = {10: Path(early), options.step: Path(late)}
        times: dict[int, list[tuple[float, float]]] = {step: [] for step in roots}
        for step, root in roots.items():
            train_to(root, step)
        for repeat in range(1, options.repeats + 1):
            for step, root in roots.items():
                times[step].append(train_to(root, step + repeat))
    for step, seconds in times.items():
        wall, processor = map(statistics.median, zip(*seconds, strict=True))
        print(f"step {step:>9,}: {wall:.2f} s, {processor:.2f} s of processor time (medians of {options.repeats})")


if __name__ == "__main__":
    main()
