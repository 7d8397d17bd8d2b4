"""One writer across machines.

Every write of a run's head is conditional on the version that this writer last wrote. A takeover replaces that version,
so the old writer can commit nothing afterwards, however long it has slept. The clock only decides when to take over.
"""

import threading
import time
from dataclasses import replace
from typing import Any, Self

from runner.mirror.head import Head
from runner.mirror.remote import RemoteRun, StoredHead
from runner.mirror.store import Conflict, StoreError
from runner.rundir.lock import RunLocked, describe_holder

_CLOCK_STEP = 1.0
"""Stores tell the time in whole seconds."""


class TakenOver(RunLocked):
    """Another writer has the run now."""


class Lease:
    def __init__(self, run: RemoteRun, head: Head, version: Any) -> None:
        self.run, self.head, self._version = run, head, version
        self._mutex = threading.Lock()
        self._written_at = time.monotonic()

    @classmethod
    def take(cls, run: RemoteRun, stored: StoredHead | None, seconds: float, token: str, wait: bool) -> Self:
        """Raises `RunLocked` while another's lease is fresh. Without `wait`, its writer is known to be gone."""
        if stored and wait:
            if (left := stored.expires - run.store.now()) > _CLOCK_STEP:
                raise _in_use(run, stored)
            time.sleep(max(0, left + _CLOCK_STEP))  # If the writer lives, it renews meanwhile, and the write fails.
        before = stored.head if stored else Head()
        head = replace(before, epoch=before.epoch + 1, token=token, holder=describe_holder(), lease=seconds)
        lease = cls(run, head, stored and stored.version)
        try:
            lease.write()
        except TakenOver:
            raise _in_use(run, run.read()) from None
        return lease

    def renew_if_due(self) -> bool:
        if is_due := 0 < self.head.lease / 4 < time.monotonic() - self._written_at:
            self.write()
        return is_due

    def release(self) -> None:
        self.write(lease=0)

    def write(self, **changes: Any) -> None:
        """Commit these changes to the head, and renew the lease. After an error, the next write includes them."""
        with self._mutex:
            self.head = replace(self.head, **changes)
            while True:
                try:
                    self._version = self.run.store.swap(self.run.head_key, self.head.encode(), self._version)
                    self._written_at = time.monotonic()
                    return
                except Conflict:
                    stored = self.run.read()
                if (stored and stored.version) == self._version:  # S3 also refuses a write that overlaps another.
                    raise StoreError(f"Cannot use {self.run.url}: the store has refused a write of its head.")
                # A write of our own that seemed to fail may have been carried out.
                if stored is None or stored.head.token != self.head.token:
                    cause = f"was taken over by {stored.head.holder}" if stored else "has been deleted"
                    raise TakenOver(f"{self.run.url} {cause}. This process stops, and has committed nothing since.")
                self._version = stored.version


def _in_use(run: RemoteRun, stored: StoredHead | None) -> RunLocked:
    if stored is None or not stored.head.lease:
        return RunLocked(f"{run.url} has just been written by another process. Run the command again.")
    left = max(1, round(stored.expires - run.store.now()))
    return RunLocked(
        f"{run.url} is in use by {stored.head.holder}. Wait for it to end, or stop it. "
        f"If it has died, its lease ends in {left} s, and the same command then takes over."
    )
