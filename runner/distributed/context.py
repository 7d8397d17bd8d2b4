"""The ranks of one job. A process on its own is a team of one, for which nothing here imports torch."""

import atexit
import contextlib
import functools
import logging
import os
import pickle
import re
import signal
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from runner.distributed.world import World
from runner.errors import DistributedError, RunError, UsageError
from runner.signals import handling_stop_signals

log = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_SECONDS = 20.0
"""How long a rank that has failed waits for the others to notice."""

_GATHER_BYTES = 2**15
_regrouping = threading.Lock()


def _dist() -> Any:
    import torch.distributed

    return torch.distributed


class Distributed:
    def __init__(self, world: World | None = None) -> None:
        self.world = world or World()
        self.rank, self.world_size, self.is_rank_zero = self.world.rank, self.world.size, self.world.is_rank_zero
        self._all_failing = False

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, so that all ranks add them up to the same bits."""
        if self.world_size == 1:
            return [value]
        self._all_failing = False
        # all_gather_object always sends the lengths first. Most values fit in the same message as their length.
        data = pickle.dumps(value)
        parts = self._gather_bytes(len(data).to_bytes(8) + data, max(8, _GATHER_BYTES // self.world_size))
        if (longest := max(int.from_bytes(part[:8]) for part in parts) + 8) > len(parts[0]):
            parts = self._gather_bytes(bytes(8) + data, longest)
        return [value if rank == self.rank else pickle.loads(part[8:]) for rank, part in enumerate(parts)]

    def _gather_bytes(self, data: bytes, length: int) -> list[memoryview]:
        import torch

        parts = [torch.empty(length, dtype=torch.uint8) for _ in range(self.world_size)]
        own = torch.frombuffer(bytearray(data[:length].ljust(length)), dtype=torch.uint8)
        self._hosts.allgather([parts], [own]).wait()
        return [part.numpy().data for part in parts]

    def run_on_rank_zero(self, compute: Callable[[], T]) -> T:
        """Compute on rank 0 alone. Every rank gets the value, or the error."""
        value: Any = self.run_on_all_ranks(compute if self.is_rank_zero else lambda: None)
        if self.world_size > 1:
            box = [value]
            _dist().broadcast_object_list(box, src=0, group=self._hosts)
            value = value if self.is_rank_zero else box[0]
        return value

    def run_on_all_ranks(self, compute: Callable[[], T]) -> T:
        """Compute on every rank, for however long, without collectives. If any rank fails, all raise its error."""
        if self.world_size == 1:
            return compute()
        try:
            value = compute()
        except Exception as error:
            self._raise_first(error)
            raise
        self._raise_first(None)
        return value

    def raised_on_all_ranks(self, error: BaseException) -> BaseException:
        """Mark an error as one that every rank raises at the same point, so that no collective is left half done."""
        self._all_failing = True
        return error

    @contextlib.contextmanager
    def propagating_failures(self) -> Iterator[contextlib.ExitStack]:
        """Raise any rank's error on all, and stay fit for another run. If a rank is gone, raise `DistributedError`.

        What is put on the stack sees that error, and is closed before any rank leaves: torchrun ends all at one's exit.
        """
        if self.world_size == 1:
            with contextlib.ExitStack() as held:
                yield held
            return
        self._all_failing = False
        with self._agreeing(), contextlib.ExitStack() as held, self._agreeing(), self._watched():
            yield held

    @contextlib.contextmanager
    def _agreeing(self) -> Iterator[None]:
        try:
            yield
        except DistributedError:
            raise
        except Exception as error:
            if not self._all_failing:
                with _regrouping:
                    self._regroup(error)
            try:
                self._raise_first(error)
            except RuntimeError as other:
                if other is not error and _is_lost_contact(other):
                    with _regrouping:
                        self._regroup(other)
                raise
            raise

    def _raise_first(self, error: Exception | None) -> None:
        """Wait for all ranks, and raise the error of the first that has one of its own."""
        import torch

        # Polled, so that a signal is answered meanwhile.
        arrival, began = self._patient.allreduce([torch.zeros(1)]), time.monotonic()
        while not arrival.is_completed():
            time.sleep(min(0.05, (time.monotonic() - began) / 10))
        arrival.wait()
        failures = self.all_gather(_portable(error, self.rank) if error and not _is_lost_contact(error) else None)
        if failed := [(rank, each) for rank, each in enumerate(failures) if each]:
            rank, first = failed[0]
            if error and rank == self.rank:
                if self.is_rank_zero:
                    raise self.raised_on_all_ranks(error)
                if not isinstance(error, UsageError | RunError):  # Rank 0 reports the error, but lacks the traceback.
                    log.critical("%s", "".join(traceback.format_exception(error)).rstrip())
            raise self.raised_on_all_ranks(first) from None

    def _regroup(self, error: Exception) -> None:
        """Get all ranks out of their collectives, and connect them anew."""
        lost = _is_lost_contact(error)
        message = str(_portable(error, self.rank))
        if lost:
            cause = re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
            message = f"Rank {self.rank} lost contact with another rank ({cause}). Run the command again to resume."
        report, whole = True, False
        with contextlib.suppress(_dist().DistError):  # The store goes down with the node that hosts it.
            first = self._store.compare_set("failure", "", f"{self.rank} {int(lost)} {message}").decode()
            rank, gone, message = first.split(" ", 2)
            report = int(rank) == self.rank
            self._hang_up()
            self._store.add("arrived", 1)
            deadline = time.monotonic() + (0 if int(gone) else GRACE_SECONDS)
            while self._store.add("arrived", 0) < self.world_size and time.monotonic() < deadline:
                time.sleep(0.01)
            verdict = "whole" if not int(gone) and self._store.add("arrived", 0) == self.world_size else "broken"
            whole = self._store.compare_set("verdict", "", verdict) == b"whole"
        if not whole:
            # NCCL's errors give their cause, such as two ranks on one GPU, only in their last lines.
            plain = isinstance(error, UsageError | RunError) or (lost and "NCCL" not in str(error))
            raise DistributedError(message, report) from None if plain else error
        _dist().destroy_process_group()
        self._connect(_dist().PrefixStore("again", self._store))

    def _hang_up(self) -> None:
        """Make the collectives fail in which other ranks wait for this one. gloo closes its sockets at a timeout."""
        import torch

        for group in (_dist().group.WORLD, self._hosts, self._patient):
            for other in set(range(self.world_size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.zeros(1)], other, 0).wait(timedelta(milliseconds=1))
        _dist().group.WORLD.abort()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """NCCL does not notice a hang-up, so a thread aborts it. It ends a process that the others have given up on."""
        left = threading.Event()

        def watch() -> None:
            with contextlib.suppress(_dist().DistError):
                while not left.wait(1):
                    with _regrouping:  # A sweep's thread keeps watch while a trial's failure is dealt with.
                        if self._store.check(["failure"]):
                            _dist().group.WORLD.abort()
                        given_up = self._store.check(["verdict"])
                    if given_up and not left.wait(GRACE_SECONDS / 4):
                        os._exit(1)

        thread = threading.Thread(target=watch, name="team", daemon=True)
        thread.start()
        try:
            yield
        finally:
            left.set()
            thread.join(GRACE_SECONDS)

    def _connect(self, store: Any) -> None:
        import torch

        dist, self._store = _dist(), store
        if not dist.is_initialized():  # A Python caller may have done it.
            # NCCL starts only at the first tensor on a GPU, by when each rank has chosen its own.
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size)
        self._hosts = dist.new_group(backend="gloo")
        # Hashing or fitting the data may take longer than the half hour after which other collectives give up.
        self._patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def _leave(self) -> None:
        """Left to the interpreter's exit, a group's threads can abort the process."""
        del self._hosts, self._patient
        if _dist().is_initialized():
            _dist().destroy_process_group()


def _is_lost_contact(error: Exception) -> bool:
    return isinstance(error, _dist().DistError) or (type(error) is RuntimeError and "gloo/" in str(error))


def _portable(error: Exception, rank: int) -> Exception:
    if not isinstance(error, UsageError | RunError):
        return RunError(f"Rank {rank} failed: {type(error).__name__}: {error}")
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return (UsageError if isinstance(error, UsageError) else RunError)(str(error))


@functools.cache
def init_distributed(world: World) -> Distributed:
    """Meet the other ranks, once in a process's life."""
    distributed = Distributed(world)
    if world.size == 1:
        return distributed
    dist = _dist()
    # A Python handler cannot run while torch waits for the others, and torchrun's signal would go unanswered.
    with handling_stop_signals(signal.SIG_DFL):
        store, _, _ = next(dist.rendezvous("env://"))
        distributed._connect(dist.PrefixStore(_agree_on_attempt(dist.PrefixStore("runner", store), world), store))
    atexit.register(distributed._leave)
    return distributed


def _agree_on_attempt(store: Any, world: World) -> str:
    """A name that all ranks of this attempt share, and no earlier attempt had.

    torchrun's store outlives a restart, and the addresses of dead ranks in it make gloo hang. Its restart count will
    not do as the name, because each node keeps its own.
    """
    own = uuid.uuid4().hex
    if not world.is_rank_zero:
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
