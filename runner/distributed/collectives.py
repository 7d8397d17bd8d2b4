"""A job's process groups, and the collectives that runner sends over them."""

import contextlib
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner.distributed.sparse import SPARSE_LAYOUTS, broadcast_sparse
from runner.distributed.world import World

T = TypeVar("T")

_SENDABLE_BY_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
_SENDABLE = {*_SENDABLE_BY_SIZE.values(), torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.float64}
"""The real dtypes that both gloo and NCCL know. Among the others are int16, uint16 and the 8-bit floats."""


class ProcessGroups:
    """torch's default group carries tensors. Two gloo groups beside it carry Python objects and barriers."""

    def __init__(self, world: World, store: dist.Store) -> None:
        self.world = world
        self._connect(store)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world.size
        dist.all_gather_object(values, value, group=self.object_group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        dist.broadcast_object_list(values, src=0, group=self.object_group)
        return value if self.world.is_rank_zero else values[0]

    def barrier(self) -> None:
        """Wait for all ranks. It polls, because Python cannot handle a signal while torch blocks."""
        work, began = self.barrier_group.allreduce([torch.zeros(1)]), time.monotonic()
        while not work.is_completed():
            time.sleep(min(0.05, (time.monotonic() - began) / 10))
        work.wait()

    def disconnect(self) -> None:
        """Make the collectives fail in which other ranks are waiting for this one."""
        for group in (self.default_group, self.object_group, self.barrier_group):
            for peer in set(range(self.world.size)) - {self.world.rank}:
                # gloo has no call that closes its sockets, but it does so when a receive times out.
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.zeros(1)], peer, 0).wait(timedelta(milliseconds=1))
        self.default_group.abort()

    def reconnect(self) -> None:
        dist.destroy_process_group()
        self._connect(dist.PrefixStore("again", self.store))

    def close(self) -> None:
        """If this is left to the interpreter's exit, a group's threads can abort the process."""
        del self.object_group, self.barrier_group
        if dist.is_initialized():
            dist.destroy_process_group()

    @property
    def default_group(self) -> Any:
        return dist.group.WORLD

    def _connect(self, store: dist.Store) -> None:
        self.store = store
        if not dist.is_initialized():  # A Python caller may have done it.
            # NCCL starts only at the first tensor on a GPU, by when each rank has chosen its own.
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
            dist.init_process_group(backend, store=store, rank=self.world.rank, world_size=self.world.size)
        self.object_group: Any = dist.new_group(backend="gloo")
        # Hashing or fitting the data may take longer than the half hour after which other collectives give up.
        self.barrier_group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=1))


def broadcast_tensors(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite the tensors on every rank with rank 0's values."""
    for tensor in tensors:
        if tensor.layout in SPARSE_LAYOUTS:
            broadcast_sparse(tensor, broadcast_tensors)
            continue
        sendable = as_sendable(tensor).detach()
        contiguous = sendable.contiguous()
        dist.broadcast(contiguous, src=0)
        if not sendable.is_contiguous():
            sendable.copy_(contiguous)


def as_sendable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a view of its bits in a dtype that every backend can broadcast."""
    if tensor.dtype in _SENDABLE or tensor.is_complex() or tensor.is_quantized:
        return tensor
    return tensor.detach().view(_SENDABLE_BY_SIZE[tensor.itemsize])
