"""Joining a run's directory to its mirror: taking the lease, and settling which of the two has the run's work."""

import contextlib
import logging
import os
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from runner.mirror.download import SUMMARY, Superseded, download
from runner.mirror.head import HEAD, LOCAL_PREFIX, Files, Head, step_of
from runner.mirror.lease import Lease
from runner.mirror.lineage import Lineage
from runner.mirror.remote import RemoteRun, StoredHead, find_remote, runs_with_id
from runner.mirror.store import Conflict, Store, StoreError
from runner.mirror.writer import MirrorWriter
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.json_files import read_json, write_json
from runner.rundir.launcher_restarts import current_launch, is_launcher_restart
from runner.rundir.lock import RunLocked
from runner.rundir.trust import mark_as_downloaded

log = logging.getLogger(__name__)

_RECORDS = (*SUMMARY, "model.json", "metrics.jsonl", "run.log", "retention.json")
"""The files that the mirror repairs in a finished run. Another may be a callback's, which the user has edited."""


@dataclass
class WorkingCopy:
    """The caller holds the directory's lock."""

    store: Store
    directory: RunDirectory
    lease_seconds: float
    keep: int
    trusted: Collection[str] | None
    """The code that the run's own config names. None trusts all that comes from the store."""
    cleanup: contextlib.ExitStack
    """Closing it gives up the lease."""
    _writer: MirrorWriter | None = None
    _damaged: set[str] = field(default_factory=set)

    def fetch_if_ended(self) -> bool:
        """Get a run that needs no more writing. That takes no lease, so read-only keys will do."""
        while found := find_remote(self.store, self.directory.id, fresh=True):
            run, head = found[0], found[1].head
            with contextlib.suppress(Superseded):
                remote = Lineage.of_remote(run, head.files)
                return remote.has_ended and self._reconcile(run, head, remote) and not self._damaged
        return False

    def open(self, restart: bool = False) -> MirrorWriter:
        """Take the lease, and bring the directory up to the mirror. Raises `RunLocked` if another machine has it."""
        if self._writer is None:  # After a failed request, this is called again.
            self.store.check_writable()
            self._writer = MirrorWriter(self._take_lease(), self.directory)
            self.cleanup.callback(self._writer.close)
        writer, lease = self._writer, self._writer.lease
        if restart:
            self._restart(lease)
        try:
            self._reconcile(lease.run, lease.head, Lineage.of_remote(lease.run, lease.head.files))
        except Superseded:
            raise RunLocked(f"{lease.run.url} was taken over while it was being downloaded.") from None
        self._write_note([lease.head.token])  # It may have been set aside.
        writer.start(self.keep, self._damaged)
        return writer

    def _take_lease(self) -> Lease:
        found: tuple[RemoteRun, StoredHead | None] | None = find_remote(self.store, self.directory.id)
        run, stored = found or (RemoteRun(self.store, self.directory.path.name), None)
        stored = stored or run.read()
        for listed in () if stored else runs_with_id(self.store, self.directory.id):
            if set(self.store.folders(listed.folder)) - {HEAD} and not listed.read():
                log.warning("%s has lost its %s, so none of the work that it has can be used.", listed.url, HEAD)
        # A writer that has trained in this very directory has lost its lock, so it is dead and need not be waited for.
        note, token = read_json(self.directory.path / f"{LOCAL_PREFIX}.json") or {}, uuid.uuid4().hex[:12]
        tokens = note.get("tokens", ()) if note.get("place") == self._place() else ()
        dead = [stored.head.token] if stored and stored.head.token in tokens else []
        self._write_note([*dead, token])
        lease = Lease.take(run, stored, self.lease_seconds, token, wait=not dead)
        # Two machines may have begun this run at once under two names. Each looks only after it has written.
        for other in () if lease.head.files else runs_with_id(self.store, self.directory.id, fresh=True):
            if other != run and (theirs := other.read()) and (theirs.head.files or other.is_leased(theirs)):
                lease.release()
                raise RunLocked(f"{other.url} has just been begun by {theirs.head.holder}.")
        return lease

    def _write_note(self, tokens: list[str]) -> None:
        write_json(self.directory.path / f"{LOCAL_PREFIX}.json", {"place": self._place(), "tokens": tokens})

    def _place(self) -> list[object]:
        """A copy of the directory has another."""
        return [os.path.realpath(self.directory), os.stat(self.directory).st_ino]

    def _restart(self, lease: Lease) -> None:
        head, run, launch = lease.head, lease.run, current_launch()
        if is_launcher_restart(head.launch, launch):
            log.info("run.resume=restart: the launcher has restarted this job, so it goes on where it was.")
            lease.write(launch=launch)
            return
        if any(self.directory.path.glob("[!.]*")):
            log.info("run.resume=restart: moved the old run to %s.", self.directory.move_aside(keep_lock=True))
        restarts = head.restarts
        if head.files:
            restarts = [*restarts, Lineage.of_remote(run, head.files).origin]
            old = replace(run, old=f".old-{len(restarts)}")
            earlier = self.store.read(old.head_key)  # A restart that was cut short may have left one.
            lease.write()  # This fails if that one is a successor's. If a successor comes later, the next line does.
            try:
                self.store.swap(old.head_key, replace(head, lease=0).encode(), earlier and earlier.version)
            except Conflict:
                raise StoreError(f"{old.url} has just been written.") from None  # The caller tries again.
            log.info("run.resume=restart: the mirror keeps the old run as %s.", old.url)
        lease.write(restarts=restarts, launch=launch, files={})

    def _reconcile(self, run: RemoteRun, head: Head, remote: Lineage) -> bool:
        """Returns whether the directory is now what the mirror has, and not ahead of it."""
        local = Lineage.of_directory(self.directory)
        was_restarted = local.step >= 0 and local.origin in head.restarts and local.origin != remote.origin
        is_behind = remote.includes(local) and not was_restarted
        if was_restarted or not (is_behind or local.includes(remote)):
            self._set_aside(run, local, remote, was_restarted)
            local, is_behind = Lineage([], -1, False), True
        if not is_behind:
            if remote.step >= 0:
                log.info(
                    "%s is ahead of %s, which has step %d, and will be uploaded.", self.directory, run.url, remote.step
                )
            return False
        if remote.step < 0:
            return True
        files = head.files
        if local.includes(remote):
            files = self._files_to_check(files, local, remote)
        else:
            log.info("Fetching step %d of %s.", remote.step, run.url)
        if self.trusted is not None:
            mark_as_downloaded(self.directory.path, run.url, self.trusted)
        self._damaged = download(run, files, self.directory.path, keep_longer=["run.log"])
        for events in self.directory.tensorboard.glob("events.out.tfevents.*.runner"):
            if f"tensorboard/{events.name}" not in head.files:  # An attempt that committed nothing wrote it.
                os.truncate(events, 0)
        return True

    def _files_to_check(self, files: Files, local: Lineage, remote: Lineage) -> Files:
        """Both have the same commit, so the mirror only repairs. A finished run's large files are not read again."""

        def is_needed(name: str) -> bool:
            if name == "provenance.json":
                return len(local.attempts) < len(remote.attempts)
            if name == "fingerprints.json" and local.has_ended and (own := Fingerprints.read(self.directory)):
                return not own.accepted  # What run.resume=force has accepted since the run ended is not uploaded.
            is_missing = step_of(name) is None and not (self.directory.path / name).exists()
            return not local.has_ended or name in _RECORDS or is_missing

        return {name: parts for name, parts in files.items() if is_needed(name)}

    def _set_aside(self, run: RemoteRun, local: Lineage, remote: Lineage, was_restarted: bool) -> None:
        aside = self.directory.move_aside(keep_lock=True)
        cause = "has been restarted" if was_restarted else f"was trained to step {remote.step} by other attempts"
        log.warning(
            "%s %s since this copy, at step %d, was made. The run goes on from the mirror, and the copy is kept as %s.",
            *(run.url, cause, local.step, aside),
        )
