"""Measure sweeps: python scripts/benchmark_sweeps.py [overhead rerun pruning list]

Timed things take turns within each round, and the median over rounds is reported.
"""

import argparse
import contextlib
import io
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from environment import REPO, child_environment
from machine import describe_machine

sys.path.insert(0, str(REPO))
os.environ.update(child_environment())

EMPTY_JOBS = f"""
import hydra

@hydra.main(config_path={str(REPO / "conf")!r}, config_name="config", version_base="1.3")
def main(config):
    pass

main()
"""
SPACE = ["optimizer.lr=tag(log,interval(1e-4,1e-1))", "model.width=64,128,256", "model.dropout=interval(0,0.5)"]


def cpu_time():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def sweep(*overrides):
    from runner.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        if main(["-m", *overrides]):
            raise RuntimeError(errors.getvalue())


def timed(flags, *arguments):
    began = flags.clock()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return flags.clock() - began


def spread(values):
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def overhead(flags):
    """All of a sweep's time outside the training loop, for each trial, in a process that has imported torch."""
    from runner.train.runner import Runner

    def train(self, real=Runner._run_loop):
        began = flags.clock()
        try:
            return real(self)
        finally:
            training.append(flags.clock() - began)

    sweep("train.epochs=1", "run.root=warm")
    overheads = []
    for turn in range(flags.rounds):
        training, began = [], flags.clock()
        with mock.patch.object(Runner, "_run_loop", train):
            sweep("train.epochs=1", "seed=range(20)", f"run.root=round-{turn}")
        overheads.append((flags.clock() - began - sum(training)) / len(training))
    return f"{spread(overheads)} s a trial"


def rerun(flags):
    grid = ["train.max_steps=1", "seed=range(100)"]
    sweep(*grid)
    Path("empty.py").write_text(EMPTY_JOBS)
    rounds = [
        (timed(flags, "-m", "runner", "-m", *grid), timed(flags, "empty.py", "-m", *grid)) for _ in range(flags.rounds)
    ]
    ours, hydras = zip(*rounds, strict=True)
    ratios = [a / b for a, b in rounds]
    return f"{spread(ours)} s; Hydra's empty jobs {spread(hydras)} s; ratio {spread(ratios)}"


def pruning(flags):
    """The accuracy is that of the finished run which each search ranks first, by validation loss."""
    from runner.sweep.leaderboard import Leaderboard, read_runs

    def search(root, seed, *more):
        common = ["hydra/sweeper=search", "hydra.sweeper.n_trials=30", f"hydra.sweeper.seed={seed}", f"seed={seed}"]
        sweep(*common, *SPACE, f"run.root={root}-{seed}", *more)
        runs = Leaderboard(read_runs(f"{root}-{seed}")).entries
        best = next(run for run in runs if run.state == "finished")
        return 100 * best.metrics["val/accuracy"], sum(run.result["step"] for run in runs)

    gaps, shares = [], []
    for seed in range(flags.seeds):
        (full, all_steps), (pruned, steps) = search("full", seed, "hydra.sweeper.prune_at=[]"), search("pruned", seed)
        print(f"  seed {seed}: full {full:.2f}% in {all_steps} steps, pruned {pruned:.2f}% in {steps}", flush=True)
        gaps.append(full - pruned)
        shares.append(steps / all_steps)
    lost = f"{spread(gaps)} points lost, mean {statistics.fmean(gaps):.2f}"
    return f"{lost}; share of steps {spread(shares)}"


def listing(flags):
    """Copies of a real run, each with a learning rate and a score of its own."""
    sweep("train.max_steps=1", "run.root=one")
    (run,) = Path("one").glob("*/result.json")
    for index in range(1000):
        copy = Path(shutil.copytree(run.parent, f"outputs/copy-{index:012x}", copy_function=os.link))
        for name, section, key in (("result.json", "metrics", "val/loss"), (".config.json", "optimizer", "lr")):
            content = json.loads((copy / name).read_text())
            content[section][key] *= 1 + index / 1000
            (copy / name).unlink()
            (copy / name).write_text(json.dumps(content))
    return f"{spread([timed(flags, '-m', 'runner', 'list') for _ in range(flags.rounds)])} s"


BENCHMARKS = {"overhead": overhead, "rerun": rerun, "pruning": pruning, "list": listing}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=cpu_time, default=time.perf_counter, help="if busy"
    )
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}")
    print(describe_machine())
    print(f"Median (range) of {flags.rounds} rounds, in {'CPU' if flags.clock is cpu_time else 'wall'} time.")
    for name in flags.names:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(f"{name}: {BENCHMARKS[name](flags)}", flush=True)


if __name__ == "__main__":
    main()
