"""Turning one rank's error into the same error on all ranks, where it would otherwise hang the rest."""

import contextlib
import logging
import os
import pickle
import re
import threading
import time
import traceback
from collections.abc import Iterator

import torch.distributed as dist

from runner.distributed.collectives import ProcessGroups
from runner.errors import DistributedError, RunError, UsageError

log = logging.getLogger(__name__)

GRACE_SECONDS = 20.0
"""How long a rank that has failed waits for the others to notice."""


class FailurePropagator:
    """A rank that fails disconnects, which breaks the others' collectives. All reconnect, and exchange their errors."""

    def __init__(self, groups: ProcessGroups) -> None:
        self.groups, self.rank = groups, groups.world.rank
        self.all_ranks_failing = False
        """Whether the error under way is known to be raised on every rank, so that none is stuck in a collective."""
        self._reconnecting = threading.Lock()

    @contextlib.contextmanager
    def raising_first_error(self) -> Iterator[None]:
        """For a block without collectives, whose end every rank reaches by itself."""
        try:
            yield
        except Exception as error:
            self._raise_first_error(error)
            raise
        self._raise_first_error(None)

    @contextlib.contextmanager
    def propagating(self) -> Iterator[contextlib.ExitStack]:
        """For a block with collectives."""
        self.all_ranks_failing = False
        # torchrun kills all ranks when one exits. So they meet once more after the cleanup, which records the failure.
        with self._recovering(), contextlib.ExitStack() as cleanup, self._recovering(), self._watchdog():
            yield cleanup

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """After an error, free the ranks that are stuck in a collective, and have all raise the same one."""
        try:
            yield
        except DistributedError:
            raise
        except Exception as error:
            if not self.all_ranks_failing:
                self._reconnect(error)
            try:
                self._raise_first_error(error)
            except RuntimeError as other:
                if other is not error and _is_lost_contact(other):
                    self._reconnect(other)
                raise
            raise

    def _raise_first_error(self, error: Exception | None) -> None:
        """Wait for all ranks, and raise the error of the lowest one that did more than lose contact."""
        self.groups.barrier()
        self.all_ranks_failing = False
        errors = self.groups.all_gather(_picklable(error, self.rank) if error and not _is_lost_contact(error) else None)
        for rank, first in enumerate(errors):
            if first:
                self.all_ranks_failing = True
                if error and rank == self.rank == 0:
                    raise error
                if error and rank == self.rank and not isinstance(error, UsageError | RunError):
                    # Rank 0 reports the error, but it lacks the traceback.
                    log.critical("%s", "".join(traceback.format_exception(error)).rstrip())
                raise first from None

    def _reconnect(self, error: Exception) -> None:
        """Get all ranks out of their collectives and connect them anew, or raise `DistributedError`."""
        lost_contact, message = _is_lost_contact(error), str(_picklable(error, self.rank))
        if lost_contact:
            cause = re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
            message = f"Rank {self.rank} lost contact with another rank ({cause}). Run the command again to resume."
        report, recoverable = True, False
        with self._reconnecting:
            with contextlib.suppress(dist.DistError):  # The store goes down with the node that hosts it.
                # The first failure is the cause of the rest. If even that one is a lost contact, a rank has died.
                first = self.groups.store.compare_set("failure", "", f"{self.rank} {int(lost_contact)} {message}")
                rank, died, message = first.decode().split(" ", 2)
                report = int(rank) == self.rank
                self.groups.disconnect()
                recoverable = self._all_ranks_arrive(died=bool(int(died)))
            if not recoverable:
                # NCCL's errors give their cause, such as two ranks on one GPU, only in their last lines.
                explained = isinstance(error, UsageError | RunError) or (lost_contact and "NCCL" not in str(error))
                raise DistributedError(message, report) from None if explained else error
            self.groups.reconnect()

    def _all_ranks_arrive(self, died: bool) -> bool:
        """Whether every rank gets here in time. The first to know stores the verdict, so that all give one answer."""
        store, world_size = self.groups.store, self.groups.world.size
        store.add("arrived", 1)
        deadline = time.monotonic() + (0 if died else GRACE_SECONDS)
        while store.add("arrived", 0) < world_size and time.monotonic() < deadline:
            time.sleep(0.01)
        verdict = "complete" if not died and store.add("arrived", 0) == world_size else "broken"
        return store.compare_set("verdict", "", verdict) == b"complete"

    @contextlib.contextmanager
    def _watchdog(self) -> Iterator[None]:
        """A thread watches the store for another rank's failure.

        NCCL does not notice a disconnect, so the thread aborts it. If this rank then still does not come, and the
        others have stopped waiting for it, the thread ends the process.
        """
        done = threading.Event()

        def watch() -> None:
            with contextlib.suppress(dist.DistError):
                while not done.wait(1):
                    with self._reconnecting:  # A sweep's watchdog is still running while one of its trials reconnects.
                        if self.groups.store.check(["failure"]):
                            self.groups.default_group.abort()
                        given_up = self.groups.store.check(["verdict"])
                    if given_up and not done.wait(GRACE_SECONDS / 4):
                        os._exit(1)

        thread = threading.Thread(target=watch, name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(GRACE_SECONDS)


def _is_lost_contact(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/" in str(error))


def _picklable(error: Exception, rank: int) -> Exception:
    """The error in a form that can be sent to the other ranks."""
    if not isinstance(error, UsageError | RunError):
        return RunError(f"Rank {rank} failed: {type(error).__name__}: {error}")
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return (UsageError if isinstance(error, UsageError) else RunError)(str(error))
