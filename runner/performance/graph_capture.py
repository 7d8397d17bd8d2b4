"""The calls into CUDA that capture a graph, replay it, and clean up after a capture that has failed."""

import contextlib
import functools
import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

MAX_QUEUED_REPLAYS = 8
"""How far the host may run ahead of the device. A signal or a deadline has to wait for the steps that are queued."""

_broken_graphs: list[Any] = []
_idle_streams: defaultdict[torch.device, list[Any]] = defaultdict(list)
"""Those of earlier runs. torch keeps a cuBLAS workspace for each stream, so each trial must not take a new one."""


class GraphCapturer:
    """Warm-up and capture share one side stream, and all graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        idle = _idle_streams[device]
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self.stream)
        self._pool_owner: Any = None
        self._marker, self._replays = torch.cuda.Stream(device), 0
        self._peak_before_steps = torch.cuda.max_memory_allocated(device)

    def has_room(self) -> bool:
        """A graph keeps a step's memory to itself, so validation and eager steps need theirs beside it."""
        step_bytes = torch.cuda.max_memory_allocated(self.device) - self._peak_before_steps
        return step_bytes <= torch.cuda.mem_get_info(self.device)[0] // 4

    def warm_up(self, function: Callable[[], T]) -> T:
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            output = function()
        current.wait_stream(self.stream)
        return output

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the function's kernels without running them, and return what replays them."""
        if self._pool_owner is None:
            # Cleaning up after a failed capture needs the pool's id, which only a graph that succeeded tells.
            self._pool_owner = self._record(lambda: torch.zeros(1, device=self.device), pool=None)
        # Nothing in the pool is read after the next step has begun, so all graphs can use it.
        return functools.partial(self._replay, self._record(function, self._pool_owner.pool()))

    def release_pool(self) -> None:
        self._pool_owner = None

    def _record(self, function: Callable[[], object], pool: Any) -> Any:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        generator = torch.cuda.default_generators[self.stream.device_index]
        rng_state = generator.clone_state()
        # "thread_local" lets the threads that pin batches and write checkpoints go on meanwhile.
        capturing = torch.cuda.graph(graph, pool=pool, stream=self.stream, capture_error_mode="thread_local")
        try:
            with capturing, _guarding_capture():
                function()
        except RuntimeError:
            # A capture that CUDA broke off leaves its stream current, and the generator unfit for eager steps.
            torch.cuda.set_stream(current)
            generator.graphsafe_set_state(rng_state)
            if pool is not None:
                _abandon_capture(graph, self.stream.device_index, pool)
            raise
        generator.set_state(rng_state.get_state())
        return graph

    def _replay(self, graph: Any) -> None:
        if self._replays % (MAX_QUEUED_REPLAYS // 2) == 0:
            # The marker is idle once the steps before the previous mark are done. Those since keep the device busy.
            self._marker.synchronize()
            self._marker.wait_stream(torch.cuda.current_stream(self.device))
        self._replays += 1
        graph.replay()


@contextlib.contextmanager
def _guarding_capture() -> Iterator[None]:
    """Prevent what makes CUDA break off a capture: a sync with the host, and the collector freeing an old graph."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")  # torch then raises before the sync reaches CUDA.
        yield


def _abandon_capture(graph: Any, device_index: int, pool: Any) -> None:
    """When CUDA breaks off a capture, torch 2.11 goes on routing allocations to its pool, which leaks and can abort."""
    try:
        graph.pool()
    except RuntimeError:  # The capture did not reach its end.
        with contextlib.suppress(RuntimeError):  # Later releases have stopped the routing, and refuse this call.
            torch._C._cuda_endAllocateToPool(device_index, pool)
            torch._C._cuda_releasePool(device_index, pool)
            _broken_graphs.append(graph)  # The allocator of pinned memory keeps a pointer to it.
