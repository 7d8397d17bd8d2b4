"""Kill ranks and nodes of torchrun jobs, and check that each job comes back by itself and ends as an unbroken one.

    python scripts/elastic_test.py --kills 10 --seed 0

All jobs meet on 127.0.0.1. torchrun listens on every interface, so where `unshare` is permitted they get a network of
their own, which has nothing but loopback.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

sys.path.append(str(Path(__file__).resolve().parent))  # The tests import this file as scripts.elastic_test.
from environment import child_environment

REPO = Path(__file__).resolve().parents[1]
ENV = child_environment() | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
TIMEOUT_SECONDS = 400
"""Seconds after which a wait counts as a hang."""
STRIDE = 100
"""The steps between two kills, on average."""
RUN = ["-m", "runner", "scheduler=multistep", "scheduler.lr.milestones=[3,9]", "model.batch_norm=true"]
RUN += ["train.batch_size=31", "run.device=cpu", "run.checkpoint.every_steps=15"]


@functools.cache
def confinement() -> list[str]:
    """The prefix that gives a command a network of its own, if that can be had and is not had already."""
    if all(name == "lo" for _, name in socket.if_nameindex()):
        return []
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        with contextlib.suppress(OSError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return []


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def torchrun(ranks: int, *arguments: Any) -> list[str]:
    options = [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", "--master-addr=127.0.0.1"]
    # Without a port of its own, torchrun would pick its rendezvous address by itself.
    options += [f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]


def children(pid: int) -> list[int]:
    return sorted(map(int, subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()))


def kill_tree(pid: int) -> None:
    """torchrun gives each rank a session of its own, so a process group would not reach them."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
        for child in children(pid):
            kill_tree(child)
        os.kill(pid, signal.SIGKILL)


class Job:
    """A command in the background, of which nothing outlives the `with` block."""

    def __init__(self, command: Sequence[Any], folder: Path, env: dict[str, str] | None = None) -> None:
        descriptor, name = tempfile.mkstemp(".log", "job-", folder)
        self.log = Path(name)
        with open(descriptor, "wb") as log:
            self.process = subprocess.Popen(
                [*confinement(), *map(str, command)], cwd=folder, env=ENV | (env or {}), stdout=log, stderr=log
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def kill(self) -> None:
        if self.process.poll() is None:
            kill_tree(self.process.pid)
            self.process.wait()

    def until(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (value := condition()):
            assert self.process.poll() is None or condition(), f"The job ended too early:\n{self.output}"
            assert time.monotonic() < deadline, f"The job hangs:\n{self.output}"
            time.sleep(0.01)
        return value

    def wait(self) -> int:
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def succeed(self) -> None:
        assert self.wait() == 0, self.output


def read(root: Path, name: str) -> Any:
    """A JSON file of the one run under `root`, or {} while there is none."""
    return next((json.loads(path.read_text()) for path in root.glob(f"*/{name}")), {})


def attempts(root: Path) -> list[dict[str, Any]]:
    return list(read(root, "provenance.json").get("attempts", []))


def outcome(root: Path) -> dict[str, Any]:
    """All of a run that must not depend on interruptions."""
    (run,) = root.glob("*-*")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    history = [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines]
    weights = {path.name: path.read_bytes() for path in (run / "weights").glob("*.safetensors")}
    return {"result": read(root, "result.json"), "history": history, **weights}


def check_same(root: Path, unbroken: Path) -> None:
    got, expected = outcome(root), outcome(unbroken)
    assert not (differing := [key for key in expected if got.get(key) != expected[key]]), f"{differing} differ"


def kill_ranks(root: Path, run: list[str], kills: int, chance: random.Random) -> None:
    """Most kills hit training or a save; a quarter of the later ones hit a job that is still starting up."""
    command = torchrun(2, f"--max-restarts={kills}", *run, f"run.root={root}", "run.resume=restart")
    with Job(command, root.parent) as job:
        doomed: set[int] = set()
        for kill in range(kills):
            job.until(lambda: len(set(children(job.process.pid)) - doomed) == 2)
            if early := kill > 0 and chance.random() < 0.25:
                time.sleep(chance.uniform(0, 2))
            else:
                goal = read(root, "result.json").get("step", 0) + chance.randint(30, STRIDE)
                job.until(lambda goal=goal: read(root, "result.json").get("step", 0) >= goal)  # type: ignore[misc]
                time.sleep(chance.uniform(0, 0.03))
            ranks = children(job.process.pid)
            doomed.update(ranks)
            os.kill(ranks[victim := chance.randrange(2)], signal.SIGKILL)
            when = "while starting" if early else f"after step {read(root, 'result.json')['step']}"
            print(f"kill {kill + 1}: rank {victim} {when}", flush=True)
            job.until(lambda: not doomed.intersection(children(job.process.pid)))
        job.succeed()
    assert len(attempts(root)) > 1, "The job ended before the first kill."


def lose_node(root: Path, run: list[str], replace: bool) -> None:
    """Two agents with one rank each. The second dies with its rank, and another takes its place, or none does."""
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=elastic"]
    meeting += ["--nnodes=2" if replace else "--nnodes=1:2", "--max-restarts=3"]

    def node(host: bool) -> Job:
        timing = f"--rdzv-conf=is_host={host},keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=10"
        # With the store shared, a new node waits for an address that the surviving agent never announces again.
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if replace else {}
        return Job(torchrun(1, *meeting, timing, *run, f"run.root={root}"), root.parent, env)

    with node(host=True) as first:
        with node(host=False):
            first.until(lambda: read(root, "result.json").get("step", 0) >= 30)
        with node(host=False) if replace else contextlib.nullcontext() as third:
            first.succeed()
            if third:
                third.succeed()
    before, after = attempts(root)[0], attempts(root)[-1]
    assert (before["world_size"], after["world_size"]) == (2, 2 if replace else 1), attempts(root)
    assert after["step"] >= 30, attempts(root)
    print(f"lost a node, and resumed at step {after['step']} on {after['world_size']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nodes", nargs="*", choices=["replace", "shrink"], default=["replace", "shrink"])
    options = parser.parse_args()
    if prefix := confinement():  # Two agents must share one network.
        os.execvp(prefix[0], [*prefix, sys.executable, *sys.argv])
    run = [*RUN, f"train.max_steps={STRIDE * (options.kills + 3)}"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with Job(torchrun(2, *run, "run.root=unbroken"), folder) as job:
            job.succeed()
        if options.kills:
            kill_ranks(folder / "killed", run, options.kills, random.Random(options.seed))
            check_same(folder / "killed", folder / "unbroken")
            print(f"{options.kills} kills: the same weights, history and result as the unbroken run")
        if "replace" in options.nodes:
            lose_node(folder / "replaced", run, replace=True)
            check_same(folder / "replaced", folder / "unbroken")
            print("a replaced node: the same weights, history and result as the unbroken run")
        if "shrink" in options.nodes:
            lose_node(folder / "shrunk", run, replace=False)
            learning_rates = [
                [(line["step"], line["schedule/lr"]) for line in outcome(folder / name)["history"]]
                for name in ("shrunk", "unbroken")
            ]
            assert learning_rates[0] == learning_rates[1], learning_rates
            print("one node fewer: the same steps and schedule as the unbroken run")


if __name__ == "__main__":
    main()
