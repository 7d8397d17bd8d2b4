"""An attempt's part in `run.mirror`: finding the run in the store, and keeping the store up to date."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from runner.distributed.context import Distributed
from runner.errors import Interrupted, RunError, UsageError
from runner.mirror.head import checkpoint_steps
from runner.mirror.reading import MANIFESTS, copy_of
from runner.mirror.remote import find_remote
from runner.mirror.store import Store, open_store
from runner.mirror.working_copy import WorkingCopy
from runner.mirror.writer import MirrorWriter
from runner.rundir.directory import RunDirectory, is_final
from runner.rundir.lock import RunLock, RunLocked
from runner.rundir.tags import tags_and_notes
from runner.signals import deferring_stop_signals

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Mirror:
    """Every rank has one, and only rank 0 may `join` it."""

    url: str
    lease_seconds: float
    keep: int
    restart: bool
    trusted: list[str] | None
    """The code that the user's own config names, or None if all code is trusted."""
    tags_and_notes: dict[str, Any]
    """Those that the command gives."""
    writer: MirrorWriter | None = field(default=None, init=False)

    def records_of(self, local: RunDirectory) -> RunDirectory:
        """Where to look up a run's version. The mirror's word counts, since a local copy that differs will give way."""
        found = self._at_start(lambda store: find_remote(store, local.id))
        mirrored = RunDirectory(self._at_start(lambda _: copy_of(*found, MANIFESTS))) if found else local
        return mirrored if mirrored.has_trained() or not local.path.is_dir() else local

    def has_ended(self, directory: RunDirectory) -> bool:
        """Whether the run has finished, diverged or been pruned, here or in the mirror."""
        results = (run.read_result() or {} for run in (directory, self.records_of(directory)))
        return any(is_final(found) or found.get("reason") == "pruned" for found in results)

    def join(self, lock: RunLock, cleanup: contextlib.ExitStack) -> None:
        """Bring the locked directory up to the mirror. A run that has ended, and is all there, gets no `writer`."""
        directory = RunDirectory(lock.path.parent)
        try:
            copy = self._at_start(
                lambda store: WorkingCopy(store, directory, self.lease_seconds, self.keep, self.trusted, cleanup)
            )
            if not self.restart and self._at_start(lambda _: copy.fetch_if_ended()):
                given = self.tags_and_notes
                if given and not given.items() <= tags_and_notes(directory.read_config_fast() or {}).items():
                    cleanup.enter_context(_uploading_tags_and_notes(copy))
                return
            self.writer = self._at_start(lambda _: copy.open(self.restart))
        except Exception:
            directory.discard(lock)
            raise
        cleanup.enter_context(_uploading_at_end(self.writer))

    @contextlib.contextmanager
    def waiting_for_upload(self, distributed: Distributed) -> Iterator[None]:
        """A launcher ends all ranks once one has left after a signal, so all stay until rank 0's save is uploaded."""
        try:
            yield
        except Interrupted:
            distributed.run_on_rank_zero(lambda: _flush(self.writer, is_stopping=True) if self.writer else None)
            raise

    def _at_start(self, call: Callable[[Store], T]) -> T:
        return open_store(self.url).insisting("run.mirror", call)


def _flush(writer: MirrorWriter, is_stopping: bool = False) -> None:
    """Upload the directory as it is, and wait. A stop signal takes effect afterwards, as the disk may go with it."""
    signals: list[int] = []
    with deferring_stop_signals(signals.append):
        writer.submit()
        writer.wait()
    if signals and not is_stopping:
        raise Interrupted(signals[0])


@contextlib.contextmanager
def _uploading_at_end(writer: MirrorWriter) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        # An attempt that could not even restore the run must not replace what the mirror has.
        is_ahead = (writer.directory.read_result() or {}).get("reason") == "diverged"
        if writer.has_committed or is_ahead or not checkpoint_steps(writer.lease.head.files):
            try:
                _flush(writer)
            except (RunError, RunLocked) as error:
                if error is not failure:
                    log.warning("%s", error)
        raise
    _flush(writer)


@contextlib.contextmanager
def _uploading_tags_and_notes(copy: WorkingCopy) -> Iterator[None]:
    """The block gives a finished run other tags or notes. Its result stands whether or not they can be uploaded."""
    writer = None
    try:
        writer = copy.open()
    except (RunError, UsageError) as error:
        log.warning("The mirror keeps its tags and notes. %s", error)
    yield
    if writer:
        writer.submit(only=["config.yaml", ".config.json"])
        writer.wait()
