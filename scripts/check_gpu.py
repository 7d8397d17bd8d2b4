"""Check runner on this machine's GPU, within 8 minutes. It needs importable dependencies, but no install or network.

The exit status is 0 if all parts passed, 1 if one failed or ran out of time, and 2 if the check could not start.
A speed target that is missed is reported, but fails no part. docs/checking-a-gpu.md describes the parts.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from benchmark_figures import TARGET
from environment import REPO, child_environment
from time_limit import GRACE_SECONDS, run_until

SHARES = {"tests": 5, "resume": 5, "speed": 7, "checkpoint": 2, "distributed": 3, "sharding": 3}
"""The parts, in order. Each may use its share of the time that is left, so what one spares goes to the later ones."""
DEFAULT_REPORT = REPO / "outputs" / "check_gpu.txt"
PART_COMMAND = [sys.executable, str(REPO / "scripts" / "check_gpu_parts.py")]
WIND_DOWN_SECONDS = 4 * GRACE_SECONDS
"""What a part needs to end its own children and report on them, and what this script needs to end a part."""


class Report:
    """A file to which this process and the parts append, and whose new text is shown on stdout."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.text = path, ""
        self._writer = open(path, "a", buffering=1, encoding="utf-8")  # noqa: SIM115
        self._reader = open(path, encoding="utf-8", errors="replace")  # noqa: SIM115
        self._reader.seek(0, os.SEEK_END)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._writer.close()
        self._reader.close()

    def write(self, *lines: str) -> None:
        print(*lines, sep="\n", file=self._writer)
        self.show()

    def show(self) -> None:
        self.text += (new := self._reader.read())
        print(new, end="", flush=True)


def run_part(name: str, seconds: float, options: list[str], report: Report) -> int | None:
    """The part's exit status, or None if it had to be stopped. Its temporary files are removed either way."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        env = child_environment() | {"TMPDIR": scratch, "XDG_CACHE_HOME": scratch, "PYTHONUNBUFFERED": "1"}
        env |= {"PYTHONFAULTHANDLER": "1"} | ({"OMP_NUM_THREADS": "1"} if "--tiny" in options else {})
        command = [*PART_COMMAND, name, f"--deadline={deadline - WIND_DOWN_SECONDS}", *options]
        status = run_until(deadline, command, report.path, report.show, cwd=scratch, env=env)
    report.show()
    return status


def check(parts: list[str], seconds: float, options: list[str], report: Report) -> int:
    began = time.monotonic()
    deadline = began + seconds - WIND_DOWN_SECONDS
    report.write(f"== runner's GPU check, {time.strftime('%Y-%m-%d %H:%M:%S %Z')}: {' '.join([*parts, *options])}")
    header = len(report.text)
    if (status := run_part("machine", seconds / 4, options, report)) != 0:
        report.write("Nothing was checked" + (": importing torch took too long." if status is None else "."))
        return 2
    machine, verdicts = report.text[header:].rstrip(), dict.fromkeys(parts, "not finished")
    try:
        for index, name in enumerate(parts):
            start = time.monotonic()
            limit = max(deadline - start, 0) * SHARES[name] / sum(SHARES[later] for later in parts[index:])
            report.write(f"\n== {name}, for at most {limit:.0f} s")
            status = run_part(name, limit, options, report)
            verdict = {0: "passed", None: "FAILED: out of time"}.get(status, f"FAILED with status {status}")
            verdicts[name] = f"{verdict} after {time.monotonic() - start:.0f} s"
            report.write(f"== {name} {verdicts[name]}")
    finally:
        targets = [line for line in report.text.splitlines() if line.startswith(TARGET)]
        report.write(f"\n== Summary, after {time.monotonic() - began:.0f} s", machine, *targets)
        report.write(*(f"{name:13}{verdict}" for name, verdict in verdicts.items()), f"The report is in {report.path}")
    return 0 if all(verdict.startswith("passed") for verdict in verdicts.values()) else 1


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES), help="default: all")
    parser.add_argument("--steps", type=int, help="the steps of each run that is killed or timed; at least 24")
    parser.add_argument("--rounds", type=int, help="the most rounds of each timing (default: 3, or 1 with --tiny)")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for the whole check (default: 8)")
    parser.add_argument("--tiny", action="store_true", help="use small workloads, and the CPU if there is no GPU")
    parser.add_argument("--out", type=Path, default=DEFAULT_REPORT, help="the report's file, or an existing folder")
    flags = parser.parse_args(arguments)
    for name, least in ("steps", 24), ("rounds", 1), ("minutes", 0.5):
        if (value := getattr(flags, name)) is not None and not value >= least:
            parser.error(f"--{name} must be at least {least}, but is {value}.")
    options = [f"--rounds={flags.rounds or (1 if flags.tiny else 3)}"]
    options += [*[f"--steps={flags.steps}"] * bool(flags.steps), *["--tiny"] * flags.tiny]
    try:
        report = Report((flags.out / DEFAULT_REPORT.name if flags.out.is_dir() else flags.out).absolute())
    except OSError as error:
        parser.error(f"--out: cannot write {error.filename}: {error.strerror}. Name another file.")
    with report:
        return check([name for name in SHARES if name in flags.parts], flags.minutes * 60, options, report)


if __name__ == "__main__":
    # A signal to this process does not reach a part, which has its own session. Leaving by an exception ends it.
    for signum in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
