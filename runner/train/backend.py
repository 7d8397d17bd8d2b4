"""torch's process-wide settings: what a run needs of them, and putting them back afterwards."""

import contextlib
import functools
import gc
import logging
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from runner.task import Batch

log = logging.getLogger(__name__)
T = TypeVar("T")

_NO_KERNEL = "(.*?) does not have a deterministic implementation"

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
        torch.set_deterministic_debug_mode("warn" if deterministic else "default")
        swap(torch.utils.deterministic, "fill_uninitialized_memory", False)
        if device.type == "cuda":
            if deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.enter_context(torch.cuda.device(device))
            gc.collect()  # What an earlier run of this process left on the device must count as free.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
            swap(cudnn, "benchmark", not deterministic)
            swap(cudnn, "allow_tf32", tf32)
            swap(torch.backends.cuda.matmul, "allow_tf32", tf32)
        undo.enter_context(_tidy_warnings())
        yield


@contextlib.contextmanager
def _tidy_warnings() -> Iterator[None]:
    """Log each operation that has no deterministic kernel, once."""
    show_plainly, named = warnings.showwarning, set()

    def show(message: Warning | str, *rest: Any, **more: Any) -> None:
        if not (found := re.match(_NO_KERNEL, str(message))):
            show_plainly(message, *rest, **more)
        elif found[1] not in named:
            named.add(found[1])
            log.warning(
                "%s has no deterministic kernel. The run goes on, but a rerun may differ in its bits.", found[1]
            )

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        warnings.filterwarnings("always", _NO_KERNEL)
        # Optimizers on CUDA are built alike with and without a graph, so that both give the same bits.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        yield


class DeterminismFallback:
    """Does work with non-deterministic kernels refused, until one is. Then it does that work again, and only warns.

    With warnings alone, the backward pass of CUDA's attention keeps its non-deterministic kernel.
    """

    def __init__(self) -> None:
        self.refused = False

    def __call__(self, work: Callable[..., T], *arguments: Any) -> T:
        if not self.refused:
            torch.set_deterministic_debug_mode("error")
            try:
                return work(*arguments)
            except RuntimeError as error:
                if not re.match(_NO_KERNEL, str(error)):
                    raise
                self.refused = True
            finally:
                torch.set_deterministic_debug_mode("warn")
        return work(*arguments)


def autocaster(device: torch.device, precision: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    if dtype is None:
        return contextlib.nullcontext
    # The cache of cast weights would go stale inside a CUDA graph.
    return functools.partial(torch.autocast, device.type, dtype, cache_enabled=False)


def useful_threads(module: nn.Module, rows: int, available: int, dense: bool) -> int:
    """`dense`: each parameter is used once for each row, as is not so with images and sequences."""
    return 1 if dense and rows * sum(each.numel() for each in module.parameters()) < _SMALL_STEP else available


def compiled(loss: Callable[[Batch], Any], untimed: bool) -> Callable[[Batch], Any]:
    """`loss` under torch.compile, or as it is if compiling fails. The module itself stays plain, as do its keys.

    `untimed`: do not choose kernels by timing them, as Inductor does on CUDA, since two attempts may then differ.
    """
    from torch._dynamo.exc import TorchDynamoException

    options: dict[str, Any] | None = {"deterministic": True} if untimed else None
    # With dynamic shapes, the kernels would depend on which shapes came first, and so on where a run resumed.
    current: Callable[[Batch], Any] = torch.compile(loss, dynamic=False, options=options)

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
