"""Train at the rate that find-lr suggests, and at five others. Exits 1 if it scores over a point below the best."""

import argparse
import contextlib
import io
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from machine import describe_machine
from pass_marks import CASES, SEEDS

import runner
from runner.cli.main import main as command_line

GRID = (0.0003, 0.001, 0.003, 0.01, 0.03)
TABLES = [name for name, case in CASES.items() if case.data == "table" and "experiment=" not in case.overrides]
DEFAULT = ["digits", "ccpp", "adult"]


def suggested(overrides: list[str]) -> list[str]:
    """The last line of find-lr's output, as a user would paste it."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if command_line(["find-lr", *overrides]):
            raise SystemExit(f"find-lr {shlex.join(overrides)} suggested no rate.")
    return shlex.split(output.getvalue().splitlines()[-1])


def measure(name: str, seeds: list[int]) -> tuple[str, bool]:
    """A row of the table, and whether the mark is reached. Each seed has a range test of its own."""
    overrides, metric = [], "accuracy"
    if case := CASES.get(name):
        overrides, metric = ["data=table", f"data.path=DATA_DIR/{case.file}", *case.overrides.split()], case.metric
    configs = [[*overrides, f"seed={seed}", f"data.split.seed={seed}"] for seed in seeds]

    def mean_score(rates: list[list[str]]) -> float:
        results = (runner.run([*config, *rate]) for config, rate in zip(configs, rates, strict=True))
        return statistics.mean(100 * result["metrics"][f"test/{metric}"] for result in results)

    suggestions = [suggested(config) for config in configs]
    score = mean_score(suggestions)
    grid = [mean_score([[f"optimizer.lr={rate}"]] * len(seeds)) for rate in GRID]
    reached = score >= max(grid) - 1
    rates = ", ".join(override.partition("=")[2] for (override,) in suggestions)
    gap = f"{score - max(grid):+.2f}{'' if reached else ' **missed**'}"
    return f"| {' | '.join([name, metric, rates, *(f'{value:.2f}' for value in (score, *grid)), gap])} |", reached


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds the files that docs/scores.md lists")
    names = ["digits", *TABLES]
    parser.add_argument("--only", nargs="+", choices=names, default=DEFAULT, metavar="NAME", help=", ".join(names))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(SEEDS), metavar="N")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leaves the runs there, for the next time")
    flags = parser.parse_args()
    data, outcomes = flags.data.resolve(), []
    if flags.keep:
        flags.keep.mkdir(parents=True, exist_ok=True)
    columns = ["Data", "Metric", "Suggested rates", "Their score", *map(str, GRID), "Against the best"]
    print(f"{describe_machine()}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(flags.keep or scratch):
        Path("DATA_DIR").unlink(missing_ok=True)
        Path("DATA_DIR").symlink_to(data)
        for name in flags.only:
            outcomes.append(measure(name, flags.seeds))
            print(outcomes[-1][0], flush=True)
    return int(not all(reached for _, reached in outcomes))


if __name__ == "__main__":
    sys.exit(main())
