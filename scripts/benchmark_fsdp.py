"""`run.parallel=fsdp` for 100M parameters: its peak memory against DDP's, and its speed against a hand-written loop.

    python scripts/benchmark_fsdp.py --ranks 2 --rounds 3

The model is an MLP of 24 layers of 2048, trained with fused AdamW.

Memory: a run trains, validates, saves and pauses; a second job resumes it, and validates and saves twice more. The
figure is the highest peak of any rank in either job: resident memory on a CPU, and allocated memory on a GPU.
On a CPU both strategies get MALLOC_MMAP_THRESHOLD_=1048576, without which glibc keeps the blocks that FSDP frees.

Speed: the median time of a step after the first two, with neither validation nor a save. The two take turns, and the
figure is the median of the rounds' ratios.
"""

import argparse
import itertools
import json
import os
import re
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from elastic_test import Job, torchrun
from machine import describe_machine
from plain_ranks import join_ranks, leave_ranks
from torch import nn
from torch.nn import functional

import runner

CLASSES, WARM_UP_STEPS, LEARNING_RATE = 10, 2, 1e-4
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "1048576"}


def write_data(flags: argparse.Namespace, folder: Path) -> None:
    draw = np.random.default_rng(0)
    for name, rows in ("train", flags.batch * flags.steps), ("val", 64):
        x = draw.normal(size=(rows, flags.width)).astype(np.float32)
        np.savez(folder / f"{name}.npz", x=x, y=x[:, :CLASSES].argmax(1))


def overrides(flags: argparse.Namespace, parallel: str) -> list[str]:
    return [
        *["data=arrays", "data.path=train.npz", "data.val_path=val.npz", "data.split.test=0", "run.root=runs"],
        *[f"model.width={flags.width}", f"model.depth={flags.depth}", f"optimizer.lr={LEARNING_RATE}"],
        *[f"train.batch_size={flags.batch}", f"run.parallel={parallel}", "run.checkpoint.every_seconds=null"],
    ]


def report(step_ends: list[float]) -> None:
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    elif (status := Path("/proc/self/status")).exists():  # Linux's ru_maxrss begins at that of the parent process.
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = [end - start for start, end in itertools.pairwise(step_ends[WARM_UP_STEPS - 1 :])]
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps({"peak": peak, "seconds": seconds}))


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def rank_of_runner(arguments: list[str]) -> None:
    ends: list[float] = []
    runner.run(arguments, callbacks=[lambda _: ends.append(clock())])
    report(ends)


def rank_by_hand(flags: argparse.Namespace) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device, rank, ranks = join_ranks()
    mesh = init_device_mesh(device.type, (ranks,))
    x, y = (torch.from_numpy(np.load("train.npz")[key]).to(device) for key in "xy")

    def sharded(module: Any) -> Any:
        fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(device.type == "cpu")
        return module

    width = flags.width
    blocks = [sharded(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1))) for _ in range(flags.depth)]
    model = sharded(nn.Sequential(*blocks, nn.Linear(width, CLASSES)))
    optimizer, ends = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True), []
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).to(device)
    for rows in order.view(-1, flags.batch)[:, rank::ranks]:
        optimizer.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        ends.append(clock())
    report(ends)
    leave_ranks()


def job(flags: argparse.Namespace, folder: Path, arguments: list[str], env: dict[str, str]) -> list[dict[str, Any]]:
    sizes = [f"--{name}={getattr(flags, name)}" for name in ("width", "depth", "batch")]
    with Job(torchrun(flags.ranks, Path(__file__).resolve(), *sizes, *arguments), folder, env) as running:
        running.process.wait()  # Without polling, which would take time from the ranks.
        running.succeed()
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(flags.ranks)]


def measure_memory(flags: argparse.Namespace, folder: Path) -> None:
    env = {} if torch.cuda.is_available() else ALLOCATOR
    print("\nPeak MiB of each rank", *(f"with {name}={value} for both" for name, value in env.items()))
    print("| run.parallel | Until the pause | After the resume | Highest |\n|---|---|---|---|")
    highest = {}
    for parallel in "ddp", "fsdp":
        run = ["--runner", *overrides(flags, parallel), "train.max_steps=6", "train.eval_every=2"]
        run += ["run.checkpoint.every_steps=2"]
        jobs = [job(flags, folder, arguments, env) for arguments in ([*run, "run.pause_at=2"], run)]
        shutil.rmtree(folder / "runs")
        peaks = [[rank["peak"] / 2**20 for rank in ranks] for ranks in jobs]
        highest[parallel] = max(map(max, peaks))
        cells = [" and ".join(f"{peak:,.0f}" for peak in ranks) for ranks in peaks]
        print(f"| {parallel} | {' | '.join(cells)} | {highest[parallel]:,.0f} |", flush=True)
    print(f"fsdp over ddp: {highest['fsdp'] / highest['ddp']:.2f} (the target is at most 0.65)")


def measure_speed(flags: argparse.Namespace, folder: Path) -> None:
    contenders = {"by hand": ["--by-hand"], "runner": ["--runner", *overrides(flags, "fsdp"), "train.epochs=1"]}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(flags.rounds):
        for name in reversed(contenders) if turn % 2 else contenders:
            seconds[name].append(statistics.median(job(flags, folder, contenders[name], {})[0]["seconds"]))
            shutil.rmtree(folder / "runs", ignore_errors=True)
    ratios = [hand / ours for hand, ours in zip(seconds["by hand"], seconds["runner"], strict=True)]
    print("\nSeconds a step:", ", ".join(f"{name} {statistics.median(times):.3f}" for name, times in seconds.items()))
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"runner's speed over the hand-written loop's: {spread} (the target is at least 0.9)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=["memory", "speed"], default=["memory", "speed"])
    for name, default in {"ranks": 2, "rounds": 3, "steps": 8, "width": 2048, "depth": 24, "batch": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--by-hand", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--runner", nargs="+", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be above {WARM_UP_STEPS}, since those are not timed.")
    if flags.by_hand:
        rank_by_hand(flags)
    elif flags.runner:
        rank_of_runner(flags.runner)
    else:
        count = (flags.depth * flags.width + CLASSES) * (flags.width + 1)
        print(f"{count:,} parameters, {flags.ranks} ranks on {describe_machine()}")
        with tempfile.TemporaryDirectory() as temporary:
            write_data(flags, folder := Path(temporary))
            for part in flags.parts:
                {"memory": measure_memory, "speed": measure_speed}[part](flags, folder)


if __name__ == "__main__":
    main()
