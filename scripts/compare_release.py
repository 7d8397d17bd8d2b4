"""Run a release beside the work tree, and check that the work tree gives the release's results to the bit.

    python scripts/compare_release.py 9133d47 --short

Each case is run three times: by the release, by the work tree from scratch, and by the work tree from where the release
paused it. The work tree may add keys and metadata, but must keep all that the release has, and its public signatures.
The exit status is 0 for no difference, 1 for a difference or a case that fails, and 2 for a commit that git lacks.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent))  # The tests import this file as scripts.compare_release.
from elastic_test import confinement, kill_tree, torchrun
from release_cases import Case, make_cases, write_project
from release_diff import differences, read_outputs, signature_differences

REPO = Path(__file__).resolve().parents[1]
PENGUINS = REPO.parent / "shared" / "data" / "penguins" / "penguins.csv"
STALL_SECONDS = 300
"""The time without a finished case after which a side counts as hung."""
MAX_SHOWN = 4


def run_until_stalled(command: list[str], env: dict[str, str], log: Path, progress: Callable[[], int]) -> str | None:
    """Run a command in the log's folder, for as long as `progress` keeps changing. Say how it ended, if not well."""
    with log.open("w") as stream:
        child = subprocess.Popen(command, cwd=log.parent, env=env, stdout=stream, stderr=stream)
    done, since = progress(), time.monotonic()
    while time.monotonic() - since < STALL_SECONDS:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return f"ended with status {child.returncode}" if child.wait(STALL_SECONDS / 100) else None
        if (now := progress()) != done:
            done, since = now, time.monotonic()
    kill_tree(child.pid)  # A loader worker that hangs at its start heeds no other signal, and outlives its parent.
    child.wait()
    return f"finished no case for {STALL_SECONDS} seconds, and was killed"


def run_side(side: str, python: str, tree: Path, ranks: int, project: Path) -> str | None:
    """Run one side's driver on the code in `tree`. If it does not end well, return the end of its log."""
    command = [*confinement(), python, *torchrun(ranks)[1:]] if ranks > 1 else [python]
    command += [str(REPO / "scripts" / "release_driver.py"), str(tree), f"cases-{ranks}.json", side]
    # PYTHONPATH comes before an editable install, which would give both sides the same code.
    env = os.environ | {"PYTHONPATH": f"{project}{os.pathsep}{tree}", "CUDA_VISIBLE_DEVICES": ""}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    env["OMP_WAIT_POLICY"] = "passive"  # Idle threads would otherwise spin on cores that other cases need.
    log = project / f"{side}-{ranks}.log"
    runs = project / "runs" / str(ranks)
    ending = run_until_stalled(command, env, log, lambda: len(list(runs.glob(f"*/*/{side}.status"))))
    return f"The {side} side {ending}. Its log ends:\n{log.read_text(errors='replace')[-4000:]}" if ending else None


def run_both_sides(cases: list[Case], ranks: int, release: Path, release_python: str, project: Path) -> list[str]:
    (project / f"cases-{ranks}.json").write_text(json.dumps([dataclasses.asdict(case) for case in cases]))
    runs = project / "runs" / str(ranks)
    (runs / "resumed").mkdir(parents=True)
    release_failure = run_side("release", release_python, release, ranks, project)
    shutil.copytree(runs / "resumed", runs / "paused")
    new_failure = run_side("new", sys.executable, REPO, ranks, project)
    return [failure for failure in (release_failure, new_failure) if failure]


def resume_problems(paused: Path, resumed: Path) -> Iterator[str]:
    """A run that began again would end with the right bits too. Only a resumed one keeps the release's timings."""
    results = [json.loads(file.read_text()) for file in paused.glob("*/result.json")]
    if not (paused / ".sweeps").exists() and [result["status"] for result in results] != ["paused"]:
        yield "the release did not pause, so nothing was resumed"
    for file in sorted(paused.glob("*/metrics.jsonl")):
        if not (resumed / file.relative_to(paused)).read_bytes().startswith(file.read_bytes()):
            yield f"{file.relative_to(paused)} does not begin with the release's lines, so the run began again"


def compare_case(case: Case, runs: Path) -> dict[str, list[str]]:
    """The problems of one case on one rank count, under headings. A heading may have none."""
    variants = ["scratch"] if case.kind == "interface" else ["scratch", "resumed"]
    roots = {variant: runs / variant / case.name for variant in ("release", "paused", *variants)}
    for side, variant in ("release", "release"), ("release", "resumed"), ("new", "scratch"), ("new", "resumed"):
        if variant not in roots:
            continue
        file = roots[variant] / f"{side}.status"
        status = file.read_text() if file.exists() else "The process ended before this case did."
        if status != "ok":
            return {f"the {side} code failed to run ({variant})": ["\n      ".join(status.splitlines()[-12:])]}
    expected = dict.fromkeys(variants, read_outputs(roots["release"]))
    if (release_resumed := runs / "release-resumed" / case.name).exists():  # See Case.state_differs_by_rank.
        expected["resumed"] = read_outputs(release_resumed)
    problems = {variant: list(differences(expected[variant], read_outputs(roots[variant]))) for variant in variants}
    if case.kind == "interface":
        old, new = (json.loads((roots[variant] / "signatures.json").read_text()) for variant in ("release", "scratch"))
        return {"signatures": list(signature_differences(old, new)), "config defaults": problems["scratch"]}
    if case.kind == "training":
        problems["resumed"][:0] = resume_problems(roots["paused"], roots["resumed"])
    for study in roots["release"].glob(".sweeps/*/study.json"):
        if not any(trial["state"] == "pruned" for trial in json.loads(study.read_text())["trials"]):
            problems["release"] = ["no trial was pruned, so pruning was not compared"]
    return problems


def report(label: str, problems: dict[str, list[str]]) -> bool:
    """Print a case's line and its first problems, and return whether it passed."""
    passed = not any(problems.values())
    print(f"{label:<40} {'same' if passed else 'FAILED'}", flush=True)
    for heading, lines in problems.items():
        shown = lines
        if len(lines) > MAX_SHOWN and heading != "signatures":
            # The first problem in each file tells more than several in one.
            by_file = itertools.groupby(lines, key=lambda line: line.partition("[")[0])
            shown = [next(group) for _, group in by_file][:MAX_SHOWN]
        if lines:
            print(f"  {heading}:", *shown, sep="\n    ")
        if len(shown) < len(lines):
            print(f"    and {len(lines) - len(shown)} more")
    return passed


def compare(cases_by_ranks: dict[int, list[Case]], release: Path, release_python: str, project: Path) -> bool:
    passed, failures = [], []
    with ThreadPoolExecutor(2) as pool:
        jobs = {
            ranks: pool.submit(run_both_sides, cases, ranks, release, release_python, project)
            for ranks, cases in cases_by_ranks.items()
        }
        for ranks, job in jobs.items():
            failures += job.result()
            for case in cases_by_ranks[ranks]:
                try:
                    problems = compare_case(case, project / "runs" / str(ranks))
                except Exception as error:
                    problems = {"its files cannot be read": [repr(error)]}
                passed.append(report(f"{case.name}, {ranks} rank{'s' * (ranks > 1)}", problems))
    print(*failures, f"{sum(passed)} of {len(passed)} cases are the same as in the release.", sep="\n")
    return all(passed) and not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", metavar="COMMIT")
    parser.add_argument("--short", action="store_true", help="only a few cases, as in CI")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only the cases with these names")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new or empty folder in which to leave the runs")
    parser.add_argument(
        "--release-python",
        default=sys.executable,
        metavar="PATH",
        help="another Python for the release, with the same versions of the libraries",
    )
    options = parser.parse_args()
    if options.keep and options.keep.exists() and (options.keep.is_file() or any(options.keep.iterdir())):
        parser.error(f"--keep: {options.keep} is not an empty folder.")
    if not (release_python := shutil.which(options.release_python)):
        parser.error(f"--release-python: {options.release_python} is not a program.")
    archive = subprocess.run(["git", "-C", REPO, "archive", "--end-of-options", options.commit], capture_output=True)
    if archive.returncode:
        parser.error(f"git cannot export {options.commit}: {archive.stderr.decode().strip()}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        release, project = folder / "release", folder / "project"
        release.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
        write_project(project, release, PENGUINS)
        if not PENGUINS.exists() and not options.short:
            print(f"There is no {PENGUINS}, so there is no penguins case.")
        cases_by_ranks: dict[int, list[Case]] = {}
        names = []
        for case in make_cases(project, release, options.short):
            for ranks in case.short_ranks if options.short else case.ranks:
                names.append(case.name)
                if not options.only or case.name in options.only:
                    cases_by_ranks.setdefault(ranks, []).append(case)
        if unknown := sorted(set(options.only or ()) - set(names)):
            parser.error(f"--only: there is no case {unknown[0]!r}. The cases are {', '.join(dict.fromkeys(names))}.")
        return 0 if compare(cases_by_ranks, release, os.path.abspath(release_python), project) else 1


if __name__ == "__main__":
    sys.exit(main())
