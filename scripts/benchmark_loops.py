"""The contenders of benchmark.py. Each trains a workload and returns its steps a second."""

import contextlib
import gc
import importlib.util
import itertools
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from benchmark_workloads import LR, WEIGHT_DECAY, Workload, loss_of
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import runner


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _speed(work: Workload, device: str, batches: Iterator[Any], step: Callable[[Any], None]) -> float:
    for batch in itertools.islice(batches, work.warm_up):
        step(batch)
    began = now(device)
    for batch in itertools.islice(batches, work.steps - work.warm_up):
        step(batch)
    return (work.steps - work.warm_up) / (now(device) - began)


def logged_seconds(run: Path, batch_size: int, since: int) -> tuple[int, float]:
    """The steps that a run logged after step `since`, and the seconds that they took.

    Each line of metrics.jsonl has the rows a second since the line before, whatever that time was spent on.
    """
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    spans = [
        (line["step"] - before["step"], line["time/rows_per_second"])
        for before, line in itertools.pairwise(lines)
        if before["step"] >= since
    ]
    return sum(steps for steps, _ in spans), sum(steps * batch_size / speed for steps, speed in spans)


def _autocast(work: Workload, device: str) -> Any:
    return torch.autocast(device, torch.bfloat16, cache_enabled=False) if work.bf16 else torch.enable_grad()


def _indices(work: Workload, device: str) -> Iterator[Tensor]:
    epochs = (torch.randperm(len(work.inputs), device=device).split(work.batch_size) for _ in itertools.count())
    return itertools.chain.from_iterable(epochs)


def _dataloader(work: Workload, device: str) -> DataLoader:
    return DataLoader(TensorDataset(work.inputs, work.targets), work.batch_size, True, pin_memory=device == "cuda")


def with_runner(work: Workload, device: str, *overrides: str) -> float:
    """From before the first step to after the last checkpoint and the test, with default logs and checkpoints."""
    times = []

    class Stopwatch:
        def on_start(self, _: Any) -> None:
            times.append(now(device))

        on_end = on_start

    with tempfile.TemporaryDirectory() as root:
        runner.run([*work.command(), f"run.device={device}", f"run.root={root}", *overrides], callbacks=[Stopwatch()])
    return work.steps / (times[1] - times[0])


def with_runner_after_warm_up(work: Workload, device: str, *overrides: str) -> float:
    """By runner's own log, with the checkpoints that fall due. A callback would add its cost to each step."""
    with tempfile.TemporaryDirectory() as root:
        options = [f"run.device={device}", f"run.root={root}", f"run.log_every={work.warm_up}", *overrides]
        result = runner.run([*work.command(), *options])
        steps, seconds = logged_seconds(Path(result["dir"]), work.batch_size, work.warm_up)
    return steps / seconds


def hand_tuned(work: Workload, device: str) -> float:
    """Data on the device, direct indexing and fused AdamW; nothing is logged or saved."""
    model = work.model().to(device, memory_format=torch.channels_last)
    inputs, targets = work.inputs.to(device), work.targets.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)

    def step(rows: Tensor) -> None:
        if work.bf16:
            with _autocast(work, device):
                loss = loss_of(model(inputs[rows]), targets[rows])
        else:
            loss = loss_of(model(inputs[rows]), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return _speed(work, device, _indices(work, device), step)


def hand_captured(work: Workload, device: str) -> float:
    """The hand-tuned step as a CUDA graph. Capturing is not timed."""
    model = work.model().to(device, memory_format=torch.channels_last)
    inputs, targets = work.inputs.to(device), work.targets.to(device)
    rate = torch.tensor(LR, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True, capturable=True)
    static = torch.arange(work.batch_size, device=device)

    def step() -> None:
        optimizer.zero_grad()
        with _autocast(work, device):
            loss = loss_of(model(inputs[static]), targets[static])
        loss.backward()
        optimizer.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    gc.collect()  # Freeing an earlier contender's graph during the capture would break it off.
    with torch.cuda.graph(graph):
        step()

    def replay(rows: Tensor) -> None:
        static.copy_(rows)
        graph.replay()

    return _speed(work, device, _indices(work, device), replay)


def plain_loop(work: Workload, device: str) -> float:
    """The loop of a tutorial: a DataLoader, and AdamW as it comes."""
    model, loader = work.model().to(device), _dataloader(work, device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY)

    def step(batch: list[Tensor]) -> None:
        inputs, targets = batch
        with _autocast(work, device):
            loss = loss_of(model(inputs.to(device, non_blocking=True)), targets.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return _speed(work, device, itertools.chain.from_iterable(itertools.repeat(loader)), step)


def lightning_if_installed() -> dict[str, Callable[[Workload, str], float]]:
    if importlib.util.find_spec("lightning"):
        with contextlib.suppress(Exception):  # The import is slow, so it comes first. A turn will raise its error.
            importlib.import_module("lightning")
        return {"Lightning": with_lightning}
    print("Lightning is left out: install the `benchmark` extra.")
    return {}


def with_lightning(work: Workload, device: str) -> float:
    """Lightning as it comes, with its logger and checkpoints, but without a progress bar or validation."""
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    times = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: list[Tensor], _: int) -> Tensor:
            if self.global_step == work.warm_up:
                times.append(now(device))
            loss = loss_of(self.model(batch[0]), batch[1])
            self.log("train/loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), LR, weight_decay=WEIGHT_DECAY)

        def on_train_end(self) -> None:
            times.append(now(device))

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        lightning.Trainer(
            accelerator=device,
            devices=1,
            plugins=[LightningEnvironment()],  # To detect a cluster, it would start MPI wherever mpi4py is installed.
            max_steps=work.steps,
            precision="bf16-mixed" if work.bf16 else "32-true",
            default_root_dir=root,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(), _dataloader(work, device))
    return (work.steps - work.warm_up) / (times[1] - times[0])
