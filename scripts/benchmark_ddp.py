"""Steps a second of `torchrun -m runner`, against a hand-written DistributedDataParallel loop.

    python scripts/benchmark_ddp.py --ranks 2 --rounds 5

Both train the same MLP on the same rows with fused AdamW, and score the validation rows after each epoch. runner also
does what it does by default: metrics.jsonl, TensorBoard, the best weights and checkpoints. The clock runs from the end
of the first epoch to the end of the last. The two take turns, and the figure is the median of the rounds' ratios.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from benchmark_loops import logged_seconds
from elastic_test import Job, torchrun
from machine import describe_machine
from plain_ranks import join_ranks, leave_ranks
from torch import nn
from torch.nn import functional

from runner.model.metrics import classification

CLASSES = 10


class Workload(NamedTuple):
    features: int
    width: int
    batch: int
    steps_per_epoch: int
    val_rows: int
    epochs: int


WORKLOADS = {
    "small": Workload(features=64, width=128, batch=32, steps_per_epoch=40, val_rows=270, epochs=100),
    "large": Workload(features=784, width=512, batch=256, steps_per_epoch=100, val_rows=4000, epochs=10),
}


def write_data(work: Workload, folder: Path) -> None:
    draw = np.random.default_rng(0)
    rule = draw.normal(size=(work.features, CLASSES))
    for name, rows in ("train", work.batch * work.steps_per_epoch), ("val", work.val_rows):
        x = draw.normal(size=(rows, work.features)).astype(np.float32)
        np.savez(folder / f"{name}.npz", x=x, y=(x @ rule + draw.gumbel(size=(rows, CLASSES)) * 4).argmax(1))


def hand_written(work: Workload) -> None:
    """One rank of the loop that runner is measured against."""
    device, rank, ranks = join_ranks()
    x, y, val_x, val_y = (
        torch.from_numpy(np.load(f"{name}.npz")[key]).to(device) for name in ("train", "val") for key in "xy"
    )
    layers: list[nn.Module] = []
    for inputs in work.features, work.width:
        layers += [nn.Linear(inputs, work.width), nn.ReLU(), nn.Dropout(0.1)]
    model = nn.Sequential(*layers, nn.Linear(work.width, CLASSES)).to(device)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, fused=True)
    share = -(-len(val_x) // ranks)
    own = torch.arange(rank * share, (rank + 1) * share, device=device).clamp_max(len(val_x) - 1)
    ends = []
    for epoch in range(work.epochs):
        model.train()
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(epoch)).to(device)
        for rows in order.view(-1, work.batch)[:, rank::ranks]:
            optimizer.zero_grad()
            functional.cross_entropy(parallel(x.index_select(0, rows)), y.index_select(0, rows)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            parts = [torch.empty(share, CLASSES, device=device) for _ in range(ranks)]
            dist.all_gather(parts, model(val_x[own]))
            if rank == 0:
                logits = torch.cat(parts)[: len(val_x)]
                scores = classification(logits.double().softmax(1).cpu().numpy(), val_y.cpu().numpy(), 0)
                print(epoch, functional.cross_entropy(logits, val_y).item(), scores)
        ends.append(time.perf_counter())
    if rank == 0:
        Path("seconds.json").write_text(json.dumps(ends[-1] - ends[0]))
    leave_ranks()


def seconds_by_hand(name: str, work: Workload, ranks: int, folder: Path) -> float:
    with Job(
        torchrun(ranks, Path(__file__).resolve(), "--hand-written", name, f"--epochs={work.epochs}"), folder
    ) as job:
        job.process.wait()  # Without polling, which would take time from the ranks.
        job.succeed()
    return float(json.loads((folder / "seconds.json").read_text()))


def seconds_of_runner(work: Workload, ranks: int, folder: Path) -> float:
    root = Path(tempfile.mkdtemp(dir=folder))
    overrides = ["data=arrays", "data.path=train.npz", "data.val_path=val.npz", "data.split.test=0"]
    overrides += [f"model.width={work.width}", f"train.batch_size={work.batch}", f"train.epochs={work.epochs}"]
    with Job(torchrun(ranks, "-m", "runner", *overrides, f"run.root={root}"), folder) as job:
        job.process.wait()
        job.succeed()
    steps, seconds = logged_seconds(next(root.glob("*/metrics.jsonl")).parent, work.batch, work.steps_per_epoch)
    assert steps == (work.epochs - 1) * work.steps_per_epoch
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--epochs", type=int, help="at least 2; replaces each workload's own")
    parser.add_argument("--hand-written", choices=WORKLOADS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    works = {name: work._replace(epochs=options.epochs or work.epochs) for name, work in WORKLOADS.items()}
    if options.hand_written:
        hand_written(works[options.hand_written])
        return
    print(f"{options.ranks} ranks on {describe_machine()}\n")
    print("| Workload | Hand-written, steps/s | runner, steps/s | Ratio, median (range) |\n|---|---|---|---|")
    for name in options.workloads:
        work, hand, ours = works[name], [], []
        steps = (work.epochs - 1) * work.steps_per_epoch
        with tempfile.TemporaryDirectory() as temporary:
            write_data(work, folder := Path(temporary))
            for turn in range(options.rounds):
                for by_hand in (True, False) if turn % 2 else (False, True):
                    if by_hand:
                        hand.append(steps / seconds_by_hand(name, work, options.ranks, folder))
                    else:
                        ours.append(steps / seconds_of_runner(work, options.ranks, folder))
        ratios = [one / other for one, other in zip(ours, hand, strict=True)]
        speeds = " | ".join(f"{statistics.median(values):.0f}" for values in (hand, ours))
        print(f"| {name} | {speeds} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")


if __name__ == "__main__":
    main()
