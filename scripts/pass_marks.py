"""Train on public data with default settings, and print the scores of docs/scores.md. Exits 1 if one is too low."""

import argparse
import contextlib
import gzip
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from machine import describe_machine

import runner
from runner.spec.fate import convert_job

SEEDS = (0, 1, 2)
FATE_JOB = "fate/v1.11.4_homo_nn_train_binary_conf.json"


@dataclass(frozen=True)
class Case:
    file: str
    overrides: str
    metric: str
    mark: float
    data: str = "table"
    seeds: tuple[int, ...] = SEEDS
    seconds: float = float("inf")


CASES = {
    "penguins": Case("penguins/penguins.csv", "data.target=species", "accuracy", 0.96),
    "penguins_raw": Case("penguins/penguins_raw.csv", "data.target=Species", "accuracy", 0.95),
    "wine": Case(
        "wine/winequality-white.csv", "data.target=quality data.fields=[{column:quality,type:number}]", "r2", 0.33
    ),
    "adult": Case(
        "adult/adult.data",
        "data.target=-1 data.test_path=DATA_DIR/adult/adult.test "
        "data.relabel=[{old:'<=50K.',new:'<=50K'},{old:'>50K.',new:'>50K'}]",
        "accuracy",
        0.845,
    ),
    "bike": Case("bike/hour.csv", "data.target=cnt data.ignore=[casual,registered,instant]", "r2", 0.92),
    "ccpp": Case("ccpp/Folds5x2_pp.xlsx", "data.target=PE", "r2", 0.935),
    "banking77": Case(
        "banking77/train.csv",
        "model=text data.target=category data.test_path=DATA_DIR/banking77/test.csv",
        "accuracy",
        0.86,
    ),
    "nli": Case(
        "nli/breaking_nli.jsonl",
        "model=text data.target=gold_label data.ignore=[annotator_labels,category,pairID]",
        "accuracy",
        0.96,
    ),
    "breast": Case("fate/breast_homo_guest.csv", "data.target=y data.ignore=[id]", "accuracy", 0.93),
    "breast_job": Case("fate/breast_homo_guest.csv", "experiment=job data.target=y data.ignore=[id]", "accuracy", 0.93),
    "shakespeare": Case("shakespeare/input.txt", "model=gpt", "loss", 1.90, "text", (0,), seconds=300),
    "fashion": Case("train.npz", "model=cnn data.test_path=test.npz", "accuracy", 0.90, "arrays", (0,)),
}


def write_fashion(folder: Path) -> None:
    """Fashion-MNIST's IDX files as train.npz and test.npz, in the working directory."""
    for part, stem in (("train", "train"), ("test", "t10k")):
        images = gzip.decompress((folder / f"{stem}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{stem}-labels-idx1-ubyte.gz").read_bytes())
        x, y = np.frombuffer(images, np.uint8, offset=16), np.frombuffer(labels, np.uint8, offset=8)
        np.savez(f"{part}.npz", x=x.reshape(-1, 28, 28), y=y)


def write_job(job: Path) -> None:
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/job.yaml").write_text(convert_job(str(job)))


def measure(case: Case) -> tuple[str, bool]:
    """A row of the table, and whether the mark is reached."""
    path = case.file if case.data == "arrays" else f"DATA_DIR/{case.file}"
    overrides = [f"data={case.data}", *case.overrides.split()]
    scores, started, used = [], time.perf_counter(), time.process_time()
    for seed in case.seeds:
        result = runner.run([*overrides, f"data.path={path}", f"seed={seed}", f"data.split.seed={seed}"])
        scores.append(result["metrics"][f"test/{case.metric}"])
    score, seconds = statistics.mean(scores), (time.perf_counter() - started) / len(scores)
    reached = (score <= case.mark if case.metric == "loss" else score >= case.mark) and seconds <= case.seconds
    spread = f"{min(scores):.3f} to {max(scores):.3f}" if len(scores) > 1 else "one seed"
    mark = f"{case.mark:.3f}{'' if reached else ' **missed**'}"
    times = f"{seconds:.0f} ({(time.process_time() - used) / len(scores):.0f})"
    cells = f"`{case.file}`", f"`{' '.join(overrides)}`", case.metric, f"{score:.3f} ({spread})", mark, times
    return f"| {' | '.join(cells)} |", reached


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds the files that docs/scores.md lists")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="DIR")
    flags = parser.parse_args()
    data, fashion = flags.data.resolve(), flags.fashion.resolve()
    if "fashion" in flags.only and not fashion.is_dir():
        parser.error(f"{fashion} is absent. Install Debian's dataset-fashion-mnist, or give --fashion or --only.")
    print(describe_machine(), end="\n\n")
    print("| File | Overrides | Metric | Test score | Mark | Seconds (CPU) |\n|---|---|---|---|---|---|", flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("DATA_DIR").symlink_to(data)
        if "fashion" in flags.only:
            write_fashion(fashion)
        if "breast_job" in flags.only:
            write_job(data / FATE_JOB)
        for name in flags.only:
            row, reached = measure(CASES[name])
            print(row, flush=True)
            missed |= not reached
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
