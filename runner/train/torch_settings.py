"""torch's process-wide settings: determinism, TF32, autocast and threads."""

import contextlib
import functools
import gc
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from runner.state.tf32 import set_tf32, using_tf32
from runner.train.determinism import logging_nondeterministic_ops
from runner.train.device_errors import explaining_full_device

_SMALL_STEP = 20_000_000
"""The product of parameters and rows below which waking a second thread costs more than it saves."""


@contextlib.contextmanager
def applied(device: torch.device, *, deterministic: bool, tf32: bool) -> Iterator[None]:
    """Apply a run's settings, and restore the caller's afterwards."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as undo:

        def swap(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("warn" if deterministic else "default")
        swap(torch.utils.deterministic, "fill_uninitialized_memory", False)
        if device.type == "cuda":
            if deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.enter_context(explaining_full_device(device))
            undo.enter_context(torch.cuda.device(device))
            gc.collect()  # What an earlier run of this process left on the device must count as free.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
            swap(cudnn, "benchmark", not deterministic)
            undo.enter_context(using_tf32(tf32))
        undo.enter_context(logging_nondeterministic_ops())  # On leaving, this also restores the warning filters.
        # Optimizers on CUDA are built alike with and without a graph, so that both give the same bits.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        yield


def reapply(device: torch.device, *, deterministic: bool, tf32: bool) -> None:
    """Undo what importing the user's code has set, as only the first run in a process would get those settings."""
    if device.type == "cuda":
        torch.set_deterministic_debug_mode("warn" if deterministic else "default")
        torch.backends.cudnn.benchmark = not deterministic
        set_tf32(tf32)


def autocast_factory(device: torch.device, precision: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    if dtype is None:
        return contextlib.nullcontext
    # The cache of cast weights would go stale inside a CUDA graph.
    return functools.partial(torch.autocast, device.type, dtype, cache_enabled=False)


def auto_threads(module: nn.Module, rows: int, available: int, is_mlp: bool) -> int:
    """Only an MLP's work is known from its size, since other models use each parameter many times for a row."""
    return 1 if is_mlp and rows * sum(param.numel() for param in module.parameters()) < _SMALL_STEP else available


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type} ({torch.backends.cpu.get_cpu_capability()})"
