"""A process's handle on the other ranks. With a single rank every call is local, and torch is not imported."""

from __future__ import annotations

import atexit
import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from runner.distributed.world import World, check_address
from runner.signals import handling_stop_signals

if TYPE_CHECKING:
    import socket

    from runner.distributed.collectives import ProcessGroups
    from runner.distributed.failures import FailurePropagator

T = TypeVar("T")


class Distributed:
    """Every rank must call these methods in the same order. `Distributed()` is a process on its own."""

    def __init__(self, groups: ProcessGroups | None = None, failures: FailurePropagator | None = None) -> None:
        self.groups, self._failures = groups, failures  # A process on its own has neither.
        self.world = groups.world if groups else World()
        self.rank, self.world_size, self.is_rank_zero = self.world.rank, self.world.size, self.world.is_rank_zero

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, so that all ranks add them up to the same bits."""
        if self._failures:
            self._failures.all_ranks_failing = False  # Whatever was raised before has been handled.
        return self.groups.all_gather(value) if self.groups else [value]

    @contextlib.contextmanager
    def run_on_all_ranks(self) -> Iterator[None]:
        """For a block without collectives, which may take any time. If it fails on any rank, all raise that error."""
        with self._failures.raising_first_error() if self._failures else contextlib.nullcontext():
            yield

    def run_on_rank_zero(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 alone. Every rank gets its value, or raises its error."""
        value: Any = self.keep_on_rank_zero(compute)
        return self.groups.broadcast(value) if self.groups else value

    def keep_on_rank_zero(self, compute: Callable[[], T]) -> T | None:
        """As `run_on_rank_zero`, but the value stays there, and the other ranks get None."""
        with self.run_on_all_ranks():
            return compute() if self.is_rank_zero else None

    def raised_on_all_ranks(self, error: Exception) -> Exception:
        """Mark an error that every rank is about to raise at this point, so that none has to be told of it."""
        if self._failures:
            self._failures.all_ranks_failing = True
        return error

    @contextlib.contextmanager
    def propagating_failures(self) -> Iterator[contextlib.ExitStack]:
        """Raise any rank's error on all of them, even if the others are waiting for it in a collective.

        The ranks can start another run afterwards. If one of them is gone, the rest raise `DistributedError` instead.
        What is put on the yielded stack sees the error, and is closed before any rank leaves the block.
        """
        with self._failures.propagating() if self._failures else contextlib.ExitStack() as cleanup:
            yield cleanup


_connections: dict[World, Distributed] = {}


def init_distributed(world: World, listener: socket.socket | None = None) -> Distributed:
    """Connect to the other ranks, unless this process has done so already."""
    if world.size == 1:
        return Distributed()
    if world in _connections:
        return _connections[world]
    check_address(world)
    from runner.distributed.collectives import ProcessGroups
    from runner.distributed.failures import FailurePropagator
    from runner.distributed.rendezvous import rendezvous

    # A Python handler cannot run while torch waits for the other ranks, so torchrun's signal would go unanswered.
    with handling_stop_signals(signal.SIG_DFL):
        groups = ProcessGroups(world, rendezvous(world, listener))
    atexit.register(close_distributed, world)
    return _connections.setdefault(world, Distributed(groups, FailurePropagator(groups)))


def is_connected() -> bool:
    return bool(_connections)


def close_distributed(world: World) -> None:
    if (distributed := _connections.pop(world, None)) and distributed.groups:
        distributed.groups.close()
