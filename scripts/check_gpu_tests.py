"""The part of check_gpu.py that runs the tests marked `cuda`."""

import argparse
import collections
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from environment import REPO, child_environment
from time_limit import run_until

from runner.distributed.world import usable_cores

MAX_PROCESSES = 8
PYTEST = [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
PYTEST += ["--continue-on-collection-errors", "-o", "faulthandler_timeout=60", "-p", "pytest_share"]
_MARK = re.compile(rb"mark\.cuda|DEVICES")
"""Only the files that have this are collected, which takes a fraction of the time."""


def run_cuda_tests(flags: argparse.Namespace, folder: Path) -> None:
    """The tests are shared among several processes, so that a hang or a broken CUDA context spoils only one.

    Those of one file are spread too, since the slow ones are neighbours.
    """
    files = sorted(file for file in (REPO / "tests").rglob("test_*.py") if _MARK.search(file.read_bytes()))
    processes = max(1, min(usable_cores() // 2, MAX_PROCESSES))
    # The tests need no plugin, and those that a machine happens to have can be slow to import, or broken.
    env = child_environment(Path(__file__).parent) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run_share(index: int) -> tuple[bool, collections.Counter[str]]:
        log, results = folder / f"{index}.log", folder / f"{index}.xml"
        command = [*PYTEST, f"--junitxml={results}", f"--basetemp={folder / str(index)}", *files]
        status = run_until(flags.deadline, [*command, f"--share={index}/{processes}"], log, cwd=REPO, env=env)
        print(log.read_text(errors="replace") + ("These tests ran out of time.\n" if status is None else ""), end="")
        return status in (0, 5), count_outcomes(results)  # 5 means that this share has no test.

    with ThreadPoolExecutor(processes) as pool:
        succeeded, counts = zip(*pool.map(run_share, range(processes)), strict=True)
    total = sum(counts, collections.Counter())
    print(f"In all, {total['passed']} passed, {total['failed']} failed and {total['skipped']} were skipped.")
    if not all(succeeded):
        sys.exit(1)
    if not total["passed" if flags.device == "cuda" else "skipped"]:
        sys.exit("No test marked `cuda` has run.")


def count_outcomes(results: Path) -> collections.Counter[str]:
    """From pytest's JUnit file, which a process that crashed has not written."""
    cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
    tags = ({child.tag for child in case} for case in cases)
    return collections.Counter(
        "failed" if found & {"failure", "error"} else "skipped" if "skipped" in found else "passed" for found in tags
    )
