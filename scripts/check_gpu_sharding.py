"""The part of check_gpu.py for `run.parallel=fsdp`."""

import argparse
import dataclasses
import functools
import tempfile
from pathlib import Path

import torch
from check_gpu_resume import SUBJECT, Failure, KilledRun, launch, run_cases
from elastic_test import attempts
from safetensors.torch import load_file
from time_limit import describe_failure

SHARDED = ["run.parallel=fsdp"]
# Without dropout, and with SGD, which shows a gradient of the wrong scale, any number of ranks agrees with one.
EXACT = ["optimizer=sgd", "model.dropout=0", "train.max_steps=20", "train.accumulate=2", "train.clip_norm=1"]
EXACT += ["train.ema=0.9", "run.activation_checkpointing=true"]


def check_sharding(flags: argparse.Namespace, folder: Path) -> None:
    devices = torch.cuda.device_count() if flags.device == "cuda" else 1
    # NCCL refuses two ranks on one GPU.
    placement = [f"run.device={flags.device}"] if devices > 1 else ["--gloo", f"run.device={flags.device}:0"]
    label = "over NCCL" if devices > 1 else "on one device over gloo"
    print(f"\nFSDP on {flags.device}")
    run = KilledRun.of("GPT", flags, folder, short=devices == 1)  # gloo takes every weight through the host.

    def train(ranks: int | None, *arguments: str) -> Path:
        log = Path(tempfile.mkdtemp(dir=folder), "job.log")
        if (status := launch([SUBJECT, *arguments, *EXACT], ranks, log, flags.deadline)) != 0:
            raise Failure(f"it {describe_failure(status, log)}")
        return log.parent / "killed"

    def agreement(ranks: int) -> str:
        roots = train(None, f"run.device={flags.device}"), _sharded(train(ranks, *placement, *SHARDED), ranks)
        whole, sharded = (load_file(next(root.glob("*/weights/last.safetensors"))) for root in roots)
        if not (error := max((whole[key] - sharded[key]).abs().max().item() for key in whole)) < 1e-4:
            raise Failure(f"its weights differ from those of one process by up to {error:.1e}")
        return f"its weights are those of one process to {error:.0e}"

    def resume(ranks: int) -> str:
        runs = dataclasses.replace(run, overrides=[*run.overrides, *placement, *SHARDED]).check(ranks=ranks)
        _sharded(runs / "killed", ranks)
        return run.success

    cases = {}
    for ranks in sorted({2, max(2, devices)}):
        cases[f"world of {ranks} {label}, the MLP"] = functools.partial(agreement, ranks)
        cases[f"world of {ranks} {label}, the GPT"] = functools.partial(resume, ranks)
    run_cases(cases)


def _sharded(root: Path, ranks: int) -> Path:
    if any((attempt["world_size"], attempt.get("parallel")) != (ranks, "fsdp") for attempt in attempts(root)):
        raise Failure(f"it was not sharded over {ranks} ranks")
    return root
