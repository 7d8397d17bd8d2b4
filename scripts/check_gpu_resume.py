"""The part of check_gpu.py that kills runs with SIGKILL, resumes them, and compares them with unbroken ones."""

import argparse
import dataclasses
import functools
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmark_workloads import large
from crash_test import outcome
from elastic_test import ENV, attempts, confinement, read, torchrun
from environment import REPO
from time_limit import describe_failure, run_until

from runner.distributed.world import usable_cores

SUBJECT = REPO / "scripts" / "check_gpu_subject.py"
DROPOUT_SCHEDULE = "+scheduler.drop={target:model.*.p,type:linear,unit:epoch,initial_value:0.1,max_value:0.3}"


class Failure(Exception):
    """A case has failed, for the reason that this gives."""


@dataclasses.dataclass(frozen=True)
class KilledRun:
    """A run of a few epochs that saves after a third of its steps, and is killed after half of them."""

    overrides: list[str]
    steps: int
    folder: Path
    deadline: float

    @classmethod
    def of(cls, model: str, flags: argparse.Namespace, folder: Path, short: bool = False) -> "KilledRun":
        steps = flags.steps or (24 if flags.tiny or short else 120)
        work = dataclasses.replace(large(model, folder, flags.tiny, batches=steps // 5 + 5), steps=steps)
        overrides = [*work.command(), "data.split.val=0.1", "scheduler=cosine", DROPOUT_SCHEDULE, "run.log_every=5"]
        overrides += [f"run.checkpoint.every_steps={steps // 3}", "run.checkpoint.every_seconds=null"]
        return cls([*overrides, f"run.device={flags.device}"], steps, folder, flags.deadline)

    def check(self, *arguments: str, ranks: int | None = None) -> Path:
        """Kill it, resume it in a new process, and compare. Returns the folder of the runs, or raises `Failure`."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        killed, arguments = folder / "killed", (*arguments, *self.overrides)
        status = launch([SUBJECT, f"--kill-at={self.steps // 2}", *arguments], ranks, folder / "1.log", self.deadline)
        died = status == (1 if ranks else -signal.SIGKILL) and (folder / "killed.replays").exists()
        if not died or read(killed, "result.json").get("status") != "running":
            raise Failure(f"it was not killed in mid-run, but {describe_failure(status, folder / '1.log')}")
        if (status := launch([SUBJECT, *arguments], ranks, folder / "2.log", self.deadline)) != 0:
            raise Failure(f"the resume {describe_failure(status, folder / '2.log')}")
        if (starts := [attempt["step"] for attempt in attempts(killed)]) != [0, self.steps // 3]:
            raise Failure(f"its attempts began at steps {starts}, but its checkpoint was at {self.steps // 3}")
        expected, found = (outcome(_run_in(root)) for root in (folder / "unbroken", killed))
        if differences := [key for key in expected if found[key] != expected[key]]:
            raise Failure(f"it differs from an unbroken run in {', '.join(differences)}{_warnings(killed)}")
        return folder

    @property
    def success(self) -> str:
        return f"killed at step {self.steps // 2} of {self.steps}, resumed from {self.steps // 3}, bit-identical"


def launch(arguments: Sequence[Any], ranks: int | None, log: Path, deadline: float) -> int | None:
    """Run a script in the folder of its log, alone or under torchrun on the loopback interface."""
    command = [*confinement(), *torchrun(ranks, *arguments)] if ranks else [sys.executable, *arguments]
    env = ENV | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
    return run_until(deadline, command, log, cwd=log.parent, env=env)


def run_cases(cases: dict[str, Callable[[], str]]) -> None:
    """Run the cases side by side, print each verdict as it comes, and exit with an error if any failed."""

    def passes(name: str) -> bool:
        try:
            passed, verdict = True, cases[name]()
        except Exception as error:
            passed, verdict = False, f"FAILED: {error if isinstance(error, Failure) else traceback.format_exc()}"
        print(f"  {name}: {verdict}\n", end="")  # In one write, which another thread's cannot cut into.
        return passed

    with ThreadPoolExecutor(usable_cores()) as pool:
        failed = [name for name, passed in zip(cases, pool.map(passes, cases), strict=True) if not passed]
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}.")


def check_resume(flags: argparse.Namespace, folder: Path) -> None:
    print(f"\nSIGKILL and resume on {flags.device}, with schedules on the lr and on dropout")

    def case(run: KilledRun, graph: bool) -> str:
        runs = run.check(f"run.graph={graph}")
        return f"{run.success}; {describe_replays(runs, flags.device)}" if graph else run.success

    cases = {}
    for model in "MLP", "CNN", "GPT", "LSTM":
        run = KilledRun.of(model, flags, folder)
        cases[f"{model}, eager"] = functools.partial(case, run, graph=False)
        cases[f"{model}, captured"] = functools.partial(case, run, graph=True)
    run_cases(cases)


def describe_replays(folder: Path, device: str) -> str:
    """On a GPU, each of the three attempts must have replayed a graph."""
    counts = {name: int((folder / f"{name}.replays").read_text()) for name in ("unbroken", "killed", "resumed")}
    listed = ", ".join(f"{count} {name}" for name, count in counts.items())
    if all(counts.values()):
        return f"graph replays: {listed}"
    if device == "cpu":
        return "no graph was used, as this is a CPU"
    raise Failure(f"it is bit-identical, but no graph was used (replays: {listed}){_warnings(folder / 'killed')}")


def _run_in(root: Path) -> Path:
    return next(root.glob("*/run.log")).parent


def _warnings(root: Path) -> str:
    lines = (_run_in(root) / "run.log").read_text().splitlines()
    return "".join(f"\n      {line}" for line in lines if " WARNING " in line or "run.graph" in line)
