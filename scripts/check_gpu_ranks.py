"""The part of check_gpu.py for NCCL and DDP. Under torchrun, this file is one rank of the check of the collectives.

With a world of 1, runner makes no process group and does not wrap the model. So that NCCL runs on a machine with one
GPU too, that check builds both from runner's parts.
"""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from check_gpu_resume import Failure, KilledRun, launch, run_cases
from elastic_test import attempts
from time_limit import describe_failure

from runner.data.devices import choose_device
from runner.data.loader import StepBatch
from runner.distributed.collectives import ProcessGroups, broadcast_tensors
from runner.distributed.context import Distributed
from runner.distributed.failures import FailurePropagator
from runner.distributed.rendezvous import rendezvous
from runner.distributed.world import World
from runner.errors import RunError
from runner.train.ddp import wrap_in_ddp
from runner.train.gradients import GradientAccumulator, PhaseLoss

_PLANTED = "This rank fails on purpose."
_ROWS = 4


def check_distributed(flags: argparse.Namespace, folder: Path) -> None:
    devices, backend = (torch.cuda.device_count(), "NCCL") if flags.device == "cuda" else (1, "gloo")
    print(f"\n{backend} and DDP on {flags.device}")
    run = KilledRun.of("CNN", flags, folder)

    def collectives(ranks: int) -> str:
        log = folder / f"collectives-{ranks}.log"
        if (status := launch([Path(__file__).resolve(), flags.device], ranks, log, flags.deadline)) != 0:
            raise Failure(f"it {describe_failure(status, log)}")
        return "collectives and DDP's gradients are right, also after a rank's error"

    def resume(ranks: int, *arguments: str) -> str:
        runs = dataclasses.replace(run, overrides=[*run.overrides, *arguments]).check(ranks=ranks)
        if (sizes := [attempt["world_size"] for attempt in attempts(runs / "killed")]) != [ranks, ranks]:
            raise Failure(f"its attempts had {sizes} ranks")
        return run.success

    cases = {}
    for ranks in sorted({1, min(2, devices), devices}):
        cases[f"world of {ranks}, {backend}"] = functools.partial(collectives, ranks)
        label = f"DDP over {backend}" if ranks > 1 else "torchrun without DDP"
        cases[f"world of {ranks}, the CNN under {label}"] = functools.partial(resume, ranks)
    if devices == 1:
        sharing = ["--gloo", f"run.device={flags.device}:0"]
        cases["world of 2 on one device, the CNN under DDP over gloo"] = functools.partial(resume, 2, *sharing)
    run_cases(cases)


def check_collectives(distributed: Distributed, device: torch.device) -> None:
    rank, size = distributed.rank, distributed.world_size
    assert distributed.all_gather(rank) == list(range(size))
    assert distributed.run_on_rank_zero(lambda: rank + 7) == 7
    total = torch.full((1,), rank + 1.0, device=device)
    dist.all_reduce(total)
    assert total.item() == size * (size + 1) / 2


def check_gradients(distributed: Distributed, device: torch.device) -> None:
    """With each rank on its own rows, DDP must leave the gradient of the mean loss over all rows."""
    rank, size = distributed.rank, distributed.world_size
    torch.manual_seed(rank)  # The broadcast has to make the ranks' weights and rows the same.
    model, rows = torch.nn.Linear(8, 3).to(device), torch.randn(size * _ROWS, 8).to(device)
    params = list(model.parameters())
    broadcast_tensors([*params, rows])
    loss = PhaseLoss(lambda batch: model(batch["x"]).square().mean())
    expected = torch.autograd.grad(loss.compute({"x": rows}), params)
    accumulator, own = GradientAccumulator(world_size=size), {"x": rows[rank::size]}
    wrapped = wrap_in_ddp(loss, params, accumulator, {"x": rows[:2]}, user_code=[])
    accumulator(wrapped, params, StepBatch([(own, _ROWS)], len(rows)))
    torch.testing.assert_close(tuple(param.grad for param in params), expected)


def run_rank(device_type: str) -> None:
    world = World.from_environment()
    groups = ProcessGroups(world, rendezvous(world))
    distributed, device = Distributed(groups, FailurePropagator(groups)), choose_device(device_type, world.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        with distributed.propagating_failures():
            check_collectives(distributed, device)
            check_gradients(distributed, device)
            groups.barrier()
            if world.rank == world.size - 1:
                raise RunError(_PLANTED)  # This aborts the process groups, and makes new ones.
            check_collectives(distributed, device)
    except RunError as error:
        if str(error) != _PLANTED:
            raise
    else:
        sys.exit(f"Rank {world.rank} did not learn of another rank's error.")
    check_collectives(distributed, device)
    check_gradients(distributed, device)
    groups.barrier()
    groups.close()


if __name__ == "__main__":
    run_rank(sys.argv[1])
