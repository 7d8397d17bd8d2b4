"""The ranks of one job. A process on its own is a team of one, for which nothing here imports torch."""

import contextlib
import functools
import os
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from runner.errors import Interrupted, RunError, TeamError, UsageError
from runner.ranks import World

T = TypeVar("T")

_GRACE_SECONDS = 5


def _dist() -> Any:
    import torch.distributed

    return torch.distributed


class Team:
    def __init__(self, world: World | None = None, store: Any = None) -> None:
        self.world = world or World()
        self.rank, self.size, self.leads = self.world.rank, self.world.size, self.world.leads
        self._store = store
        self._shared_error: BaseException | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, so that all ranks add them up to the same bits."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        _dist().all_gather_object(values, value)
        return values

    def from_leader(self, compute: Callable[[], T]) -> T:
        """Compute on rank 0 alone. Every rank gets the value, or the error."""
        box = [self.together(compute if self.leads else lambda: None)]
        if self.size > 1:
            received = list(box)
            _dist().broadcast_object_list(received, src=0)
            box = box if self.leads else received
        return box[0]  # type: ignore[return-value]

    def together(self, compute: Callable[[], T]) -> T:
        """Compute on every rank, without collectives. If any rank fails, all raise the first failure."""
        if self.size == 1:
            return compute()
        try:
            value = compute()
        except Exception as error:
            first = next(each for each in self.gather(_portable(error, self.rank)) if each)
            raise self.shared(error if self.leads else first) from error.__cause__
        for failure in self.gather(None):
            if failure:
                raise self.shared(failure)
        return value

    def shared(self, error: BaseException) -> BaseException:
        """Mark an error as one that every rank raises at the same point, which leaves the team able to go on."""
        self._shared_error = error
        return error

    @contextlib.contextmanager
    def failing_as_one(self) -> Iterator[None]:
        """Turn an error that only some ranks see into the end of all, with one rank left to report it."""
        try:
            yield
        except Exception as error:
            if self.size == 1 or error is self._shared_error or isinstance(error, TeamError):
                raise
            lost = isinstance(error, _dist().DistError) or (type(error) is RuntimeError and "gloo" in str(error))
            message = f"Rank {self.rank} failed: {_summary(error)}"
            if lost:
                message = f"Rank {self.rank} lost contact with another rank. Run the command again to resume."
            first = message
            with contextlib.suppress(_dist().DistError):  # The store goes down with the node that hosts it.
                first = self._store.compare_set("failure", "", message).decode()
            explained = lost or isinstance(error, UsageError | RunError)
            raise TeamError(first, report=first == message) from None if explained else error

    def _watch(self) -> None:
        """End this process after another's failure, even if it is stuck in a collective that will never finish."""
        with contextlib.suppress(_dist().DistError):
            while not self._store.check(["failure"]):
                time.sleep(0.5)
            time.sleep(_GRACE_SECONDS)
            os._exit(1)


def _summary(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError | RunError | Interrupted) else f"{type(error).__name__}: {error}"


def _portable(error: Exception, rank: int) -> Exception:
    if isinstance(error, UsageError | RunError):
        with contextlib.suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return RunError(f"Rank {rank} failed: {_summary(error)}")


@functools.cache
def join(world: World) -> Team:
    """Meet the other ranks, once in a process's life."""
    if world.size == 1:
        return Team()
    import torch
    import torch.distributed as dist

    # A Python handler cannot run while torch waits for the others, and torchrun's SIGTERM would go unanswered.
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    store, _, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_agree_on_attempt(dist.PrefixStore("runner", store), world), store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
    signal.signal(signal.SIGTERM, handler)
    team = Team(world, store)
    threading.Thread(target=team._watch, daemon=True).start()
    return team


def _agree_on_attempt(store: Any, world: World) -> str:
    """A name that all ranks of this attempt share, and no earlier attempt had.

    torchrun's store outlives a restart, and the addresses of dead ranks in it make gloo hang. Its restart count will
    not do as the name, because each node keeps its own.
    """
    own = uuid.uuid4().hex
    if not world.leads:
        store.set(f"hello/{world.rank}", own)
        attempt = store.get(f"answer/{own}").decode()
        store.set(f"{attempt}/here/{world.rank}", "")
        return str(attempt)
    waiting = set(range(1, world.size))
    while waiting := {rank for rank in waiting if not store.check([f"{own}/here/{rank}"])}:
        for rank in waiting:
            store.set(f"answer/{store.get(f'hello/{rank}').decode()}", own)
        time.sleep(0.01)
    return own
