"""torch's process-wide settings: what a run needs of them, and putting them back afterwards."""

import contextlib
import functools
import logging
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from runner.task import Batch

log = logging.getLogger(__name__)

_SMALL_STEP = 20_000_000
"""Parameters times rows. Below this, waking a second thread costs more than it saves."""


@contextlib.contextmanager
def configured(device: torch.device, *, deterministic: bool, tf32: bool) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as undo:

        def swap(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        # Strict, because with warnings alone attention keeps its non-deterministic kernel.
        torch.set_deterministic_debug_mode("error" if deterministic else "default")
        swap(torch.utils.deterministic, "fill_uninitialized_memory", False)
        if device.type == "cuda":
            if deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.enter_context(torch.cuda.device(device))
            torch.cuda.reset_peak_memory_stats(device)
            swap(cudnn, "benchmark", not deterministic)
            swap(cudnn, "allow_tf32", tf32)
            swap(torch.backends.cuda.matmul, "allow_tf32", tf32)
        undo.enter_context(warnings.catch_warnings())
        yield


def allow_nondeterminism(error: RuntimeError) -> bool:
    """If `error` is torch refusing an operation that has no deterministic kernel: warn, and allow such from now on."""
    operation = re.match(r"(.*?) does not have a deterministic implementation", str(error))
    if not operation or torch.get_deterministic_debug_mode() != 2:
        return False
    log.warning("%s has no deterministic kernel. Training goes on, but a rerun may differ in its bits.", operation[1])
    torch.set_deterministic_debug_mode("warn")
    warnings.filterwarnings("ignore", re.escape(operation[0]))
    return True


def autocaster(device: torch.device, precision: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    if dtype is None:
        return contextlib.nullcontext
    # The cache of cast weights would go stale inside a CUDA graph.
    return functools.partial(torch.autocast, device.type, dtype, cache_enabled=False)


def useful_threads(module: nn.Module, rows: int, available: int, dense: bool) -> int:
    """`dense`: each parameter is used once for each row, as is not so with images and sequences."""
    return 1 if dense and rows * sum(each.numel() for each in module.parameters()) < _SMALL_STEP else available


def compiled(loss: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
    """`loss` under torch.compile, or as it is if compiling fails. The module itself stays plain, as do its keys."""
    from torch._dynamo.exc import TorchDynamoException

    # With dynamic shapes, the kernels would depend on which shapes came first, and so on where a run resumed.
    current: Callable[[Batch], Any] = torch.compile(loss, dynamic=False)

    def call(batch: Batch) -> Any:
        nonlocal current
        try:
            return current(batch)
        except TorchDynamoException as error:
            current = loss
            outcome = loss(batch)  # If the fault is in the model, this raises it plainly.
            log.warning("run.compile: training uncompiled, because compiling failed: %s", str(error).partition("\n")[0])
            return outcome

    return call


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type} ({torch.backends.cpu.get_cpu_capability()})"


def out_of_memory(error: BaseException) -> bool:
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))
