"""The time and memory that large files take to reach a first step. docs/scores.md has the method."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from environment import REPO, child_environment
from machine import describe_machine

KINDS = ("floats", "mixed", "integers")
COLUMNS = 20
HEAP_LIMIT = 2 << 30
BARE = """import sys, time, pyarrow.csv
began = time.perf_counter()
pyarrow.csv.read_csv(sys.argv[1])
print(time.perf_counter() - began)"""


def write_table(path: Path, kind: str, rows: int) -> None:
    """19 columns and a target `y` of three labels."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    makers = {
        "floats": lambda: rng.normal(size=rows).round(6),
        "integers": lambda: rng.integers(10, 100, rows),
        "codes": lambda: rng.integers(0, 8, rows),
        "words": lambda: pa.array(["north", "south", "east", "west", "centre"]).take(rng.integers(0, 5, rows)),
        "dates": lambda: pa.array(rng.integers(15_000, 20_000, rows, np.int32), pa.date32()),
    }
    mix = ["floats"] * 8 + ["integers"] * 3 + ["codes"] * 3 + ["words"] * 4 + ["dates"]
    columns = {f"x{at}": makers[maker]() for at, maker in enumerate(mix if kind == "mixed" else [kind] * (COLUMNS - 1))}
    table = pa.table(columns | {"y": rng.integers(0, 3, rows)})
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the size of the parent process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def leave(run: Any) -> None:
    """A callback that ends the measured process after its first step."""
    print(json.dumps([time.time(), peak_bytes()]), flush=True)
    os._exit(0)


def launch(folder: Path, *overrides: str, **options: Any) -> str:
    """Run the command line in a new process, with a new run directory and no cached hash of the data."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = [sys.executable, "-m", "runner", "run.device=cpu", *overrides]
        env = child_environment(REPO / "scripts") | {"XDG_CACHE_HOME": scratch}
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def first_step(path: Path) -> tuple[float, int]:
    """Seconds from the launch to the end of the first step, and the most bytes that were resident until then."""
    began = time.time()
    callback = "callbacks=[{_target_:benchmark_reading.leave}]"
    ended, peak = json.loads(launch(path.parent, "data=table", f"data.path={path}", "data.target=y", callback))
    return ended - began, peak


def tables(folder: Path, flags: argparse.Namespace) -> None:
    print("| Columns | Rows | MB | Bare read, s | Start-up, s | First step, s | Added / bare | Added memory / file |")
    print("|---|---|---|---|---|---|---|---|")
    small, large = folder / "small.csv", folder / "large.csv"
    for kind in flags.kinds:
        write_table(small, kind, 1000)
        for rows in flags.rows:
            write_table(large, kind, rows)
            rounds = [
                (
                    float(subprocess.check_output([sys.executable, "-c", BARE, large])),
                    *first_step(small),
                    *first_step(large),
                )
                for _ in range(flags.rounds)
            ]
            bare, start_up, least, seconds, peak = map(min, zip(*rounds, strict=True))  # noise only ever adds
            size = large.stat().st_size
            print(
                f"| {kind} | {rows:,} | {size / 1e6:.0f} | {bare:.2f} | {start_up:.2f} | {seconds:.2f} "
                f"| {(seconds - start_up) / bare:.1f} | {(peak - least) / size:.1f} |",
                flush=True,
            )


def beyond_memory(folder: Path) -> None:
    """Train on an array and on an image folder, each four times as large as the heap that the process may have."""
    import numpy as np
    from PIL import Image

    shape = (3, 256, 256)
    rows = 4 * HEAP_LIMIT // int(np.prod(shape))
    np.lib.format.open_memmap(folder / "x.npy", "w+", np.uint8, (rows, *shape))  # sparse: it takes no room on disk
    np.save(folder / "y.npy", np.arange(rows) % 2)
    for label in ("black", "white"):
        (folder / "images" / label).mkdir(parents=True)
        Image.new("RGB", shape[1:], label).save(folder / f"{label}.png")
        for row in range(rows // 2):
            os.link(folder / f"{label}.png", folder / "images" / label / f"{row}.png")
    sources = {
        "arrays": [f"data.path={folder}/x.npy", f"data.target_path={folder}/y.npy"],
        "images": [f"data.path={folder}/images", f"data.size={shape[1]}"],
    }
    short = ["model.width=4", "train.max_steps=20", "data.split.val=0.002", "data.split.test=0.002"]
    print("| `data=` | Rows | Pixels, GiB | Heap limit, GiB | Seconds to finish |\n|---|---|---|---|---|")
    for name, source in sources.items():
        began = time.time()
        launch(folder, f"data={name}", *source, *short, preexec_fn=_limit_heap)
        print(f"| `{name}` | {rows:,} | {4 * HEAP_LIMIT >> 30} | {HEAP_LIMIT >> 30} | {time.time() - began:.0f} |")


def _limit_heap() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (HEAP_LIMIT, HEAP_LIMIT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("tables", "beyond-memory"), default="tables")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        if flags.what == "tables":
            tables(Path(scratch), flags)
        else:
            beyond_memory(Path(scratch))


if __name__ == "__main__":
    main()
