"""The contenders of benchmark.py. Each trains a workload and returns its steps a second."""

import itertools
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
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


def _autocast(work: Workload, device: str) -> Any:
    return torch.autocast(device, torch.bfloat16, cache_enabled=False) if work.bf16 else torch.enable_grad()


def _indices(work: Workload, device: str) -> Iterator[Tensor]:
    epochs = (torch.randperm(len(work.inputs), device=device).split(work.batch_size) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(epochs), work.steps)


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


def hand_tuned(work: Workload, device: str) -> float:
    """Data on the device, direct indexing and fused AdamW; nothing is logged or saved."""
    model = work.model().to(device, memory_format=torch.channels_last)
    inputs, targets = work.inputs.to(device), work.targets.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    began = now(device)
    for rows in _indices(work, device):
        if work.bf16:
            with _autocast(work, device):
                loss = loss_of(model(inputs[rows]), targets[rows])
        else:
            loss = loss_of(model(inputs[rows]), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return work.steps / (now(device) - began)


def hand_captured(work: Workload, device: str) -> float:
    """The hand-tuned step as a CUDA graph. As with runner, warming up and capturing are timed too."""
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

    began, side, graph = now(device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    for rows in _indices(work, device):
        static.copy_(rows)
        graph.replay()
    return work.steps / (now(device) - began)


def plain_loop(work: Workload, device: str) -> float:
    """The loop of a tutorial: a DataLoader, and AdamW as it comes."""
    model, loader = work.model().to(device), _dataloader(work, device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY)
    began = now(device)
    for inputs, targets in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), work.steps):
        with _autocast(work, device):
            loss = loss_of(model(inputs.to(device, non_blocking=True)), targets.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return work.steps / (now(device) - began)


def with_lightning(work: Workload, device: str) -> float:
    """Lightning as it comes, with its logger and checkpoints, but without a progress bar or validation."""
    import lightning

    times = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: list[Tensor], _: int) -> Tensor:
            loss = loss_of(self.model(batch[0]), batch[1])
            self.log("train/loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), LR, weight_decay=WEIGHT_DECAY)

        def on_train_start(self) -> None:
            times.append(now(device))

        on_train_end = on_train_start

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        lightning.Trainer(
            accelerator=device,
            devices=1,
            max_steps=work.steps,
            precision="bf16-mixed" if work.bf16 else "32-true",
            default_root_dir=root,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(), _dataloader(work, device))
    return work.steps / (times[1] - times[0])
