"""The mirror during an attempt: one thread uploads the newest commit, and another renews the lease."""

import logging
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any

from runner.errors import RunError
from runner.loggers.logger import Logger
from runner.mirror import store
from runner.mirror.lease import Lease, TakenOver
from runner.mirror.snapshot import Snapshot
from runner.mirror.store import StoreError
from runner.mirror.upload import Uploader
from runner.rundir.directory import RunDirectory

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 5.0


class MirrorWriter(Logger):
    """The run sees it as a logger, which is told of each commit."""

    def __init__(self, lease: Lease, directory: RunDirectory) -> None:
        self.lease, self.directory = lease, directory
        self.uploader: Uploader | None = None
        self.has_committed = False
        """Whether the attempt has saved a checkpoint, or restored one."""
        self._changed = threading.Condition()
        self._next: tuple[Snapshot, Collection[str] | None] | None = None
        self._uploading = False
        self._failing_since: float | None = None
        self._last_failure = ""
        self._error: BaseException | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._renew, name="lease", daemon=True).start()

    def start(self, keep: int, damaged: Collection[str]) -> None:
        """Call this once the directory has all that the store has."""
        self.uploader = Uploader(self.lease, keep, damaged)
        threading.Thread(target=self._upload, args=[self.uploader], name="mirror", daemon=True).start()

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._raise_error()  # Once another machine has the run, training on would be wasted.

    def on_commit(self, step: int, state: Mapping[str, Any]) -> None:
        self.has_committed = True
        self.submit()

    def submit(self, only: Collection[str] | None = None) -> None:
        """Upload the directory as it is now, in place of any snapshot that is still waiting."""
        self._raise_error()
        snapshot = Snapshot(self.directory)
        if self.directory.result.name not in snapshot.files:  # The run has not begun, or has been moved away.
            return snapshot.close()
        with self._changed:
            if self._next:
                self._next[0].close()
            self._next = snapshot, only
            self._changed.notify_all()

    def wait(self) -> None:
        """Until the store has what was submitted. Raises if it cannot be reached."""
        began = time.monotonic()
        with self._changed:
            if not self._changed.wait_for(self._is_idle, 2):
                log.info("Waiting for the upload to %s.", self.lease.run.url)
            while not self._changed.wait_for(self._is_idle, 0.1):
                stalled_since = max(
                    began, self._failing_since or 0, self.uploader.progressed_at if self.uploader else 0
                )
                if self._failing_since and time.monotonic() - stalled_since > store.GIVE_UP_SECONDS:
                    self._error = RunError(
                        f"{self._last_failure} The run is saved in {self.directory}, but the mirror is behind. "
                        "Run the same command on this machine again to upload the rest."
                    )
        self._raise_error()

    def close(self) -> None:
        """Give up the lease, so that another machine can go on at once."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            if self._error or self._uploading:
                return
        try:
            self.lease.release()
            if self.uploader:
                self.uploader.prune(sparing={})
        except (StoreError, TakenOver) as error:
            log.debug("The lease was not released: %s", error)

    def _is_idle(self) -> bool:
        return self._error is not None or not (self._next or self._uploading)

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _upload(self, uploader: Uploader) -> None:
        delay = 0.1
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next or self._closed.is_set())
                task, self._next = self._next, None
                self._uploading = not (self._closed.is_set() or self._error)
            if task is None or not self._uploading:
                return task[0].close() if task else None
            failed = False
            try:
                self.lease.renew_if_due()  # A writer that has slept should not upload gigabytes before it finds out.
                uploader.commit(*task)
                self._note_success()
            except StoreError as error:
                failed = True
                self._note_failure(error)
            except BaseException as error:
                self._error = error
            with self._changed:
                if failed and self._next is None:
                    self._next = task
                else:
                    task[0].close()
                self._uploading = False
                self._changed.notify_all()
            delay = min(2 * delay, _MAX_RETRY_SECONDS) if failed else 0.1
            self._closed.wait(delay if failed else 0)

    def _renew(self) -> None:
        while not self._closed.wait(self.lease.head.lease / 8) and not self._error:
            try:
                if self.lease.renew_if_due() and not (self._next or self._uploading):
                    self._note_success()
            except StoreError as error:
                self._note_failure(error)
            except Exception as error:
                self._error = error

    def _note_failure(self, error: StoreError) -> None:
        self._last_failure = str(error)
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            log.warning("%s The run goes on in %s, and the upload is tried again.", error, self.directory)

    def _note_success(self) -> None:
        if self._failing_since is not None:
            self._failing_since = None
            log.info("%s answers again, and has the last commit.", self.lease.run.url)
