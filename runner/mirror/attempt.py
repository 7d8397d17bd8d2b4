"""`run.mirror` as `launch` uses it: finding the run in the store, and keeping the store up to date."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from runner.config import Job
from runner.distributed.context import Distributed
from runner.errors import Interrupted, RunError, UsageError
from runner.mirror.head import checkpoint_steps
from runner.mirror.reading import SUMMARY_ONLY, copy_of
from runner.mirror.remote import find_remote
from runner.mirror.store import Store, open_store
from runner.mirror.working_copy import WorkingCopy
from runner.mirror.writer import MirrorWriter
from runner.rundir.directory import RunDirectory, is_final
from runner.rundir.lock import RunLock, RunLocked
from runner.rundir.tags import labels_of
from runner.signals import deferring_stop_signals

log = logging.getLogger(__name__)

T = TypeVar("T")


def records_of(job: Job, local: RunDirectory) -> RunDirectory:
    """Where to look up a run's version. The mirror's word counts, since a local copy that differs will give way."""
    if (url := job.config.run.mirror) is None:
        return local
    found = _at_start(url, lambda store: find_remote(store, local.id))
    mirrored = RunDirectory(_at_start(url, lambda _: copy_of(*found, SUMMARY_ONLY))) if found else local
    return mirrored if mirrored.has_trained() or not local.path.is_dir() else local


def has_ended(job: Job, directory: RunDirectory) -> bool:
    """Whether the run has finished, diverged or been pruned, here or in the mirror."""
    results = (run.read_result() or {} for run in (directory, records_of(job, directory)))
    return any(is_final(found) or found.get("reason") == "pruned" for found in results)


def join_mirror(job: Job, lock: RunLock, cleanup: contextlib.ExitStack) -> MirrorWriter | None:
    """Bring the locked directory up to the mirror. Returns None if the run has ended, and the mirror has all of it."""
    run, directory = job.config.run, RunDirectory(lock.path.parent)
    keep = run.checkpoint.keep if isinstance(run.checkpoint.keep, int) else 1
    trusted = None if run.trust_code else job.config.named_code()
    try:
        url, restart = str(run.mirror), run.resume == "restart"
        copy = _at_start(url, lambda store: WorkingCopy(store, directory, run.lease, keep, trusted, cleanup))
        if not restart and _at_start(url, lambda _: copy.fetch_if_ended()):
            given = labels_of(job.raw)
            if given and not given.items() <= labels_of(directory.read_config_fast() or {}).items():
                cleanup.enter_context(_uploading_labels(copy))
            return None
        writer = _at_start(url, lambda _: copy.open(restart))
    except Exception:
        directory.discard(lock)
        raise
    cleanup.enter_context(_uploading_at_end(writer))
    return writer


@contextlib.contextmanager
def waiting_for_upload(job: Job, writer: MirrorWriter | None, distributed: Distributed) -> Iterator[None]:
    """A launcher ends all ranks once one has left after a signal. So all stay until rank 0 has uploaded its save."""
    try:
        yield
    except Interrupted:
        if job.config.run.mirror:
            distributed.run_on_rank_zero(lambda: _flush(writer, is_stopping=True) if writer else None)
        raise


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
def _uploading_labels(copy: WorkingCopy) -> Iterator[None]:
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


def _at_start(url: str, call: Callable[[Store], T]) -> T:
    return open_store(url).insisting("run.mirror", call)
