"""Writing down the version that an attempt trains with: fingerprints.json, and the copy of the code."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from runner import atomic
from runner.errors import RunError, explain_write_errors, list_first_few
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import fingerprint_data, fingerprint_files
from runner.rundir.fingerprints import CODE_KINDS, Change, Fingerprints
from runner.rundir.json_files import write_json
from runner.rundir.lock import RunLock
from runner.rundir.other_inputs import differing_inputs, fingerprint_task_and_data_files
from runner.rundir.stored_code import store_code
from runner.rundir.version import Version, late_files_now
from runner.user_code.snapshot import MAIN_FILE, CodeSnapshot
from runner.user_code.syntax import hash_bytes

log = logging.getLogger(__name__)


class VersionRecorder:
    """Keeps fingerprints.json and code/ in step with the checkpoints.

    A resume's changes are written only with its first commit, so an edit that crashes and is undone leaves no trace.
    """

    def __init__(self, lock: RunLock, version: Version, changes: Sequence[Change]) -> None:
        self.directory = directory = RunDirectory(lock.path.parent)
        self._lock, self.version, self._changes = lock, version, changes
        self._written = stored = Fingerprints.read(directory) if directory.has_saved() else None
        self._copied: dict[str, str] | None = None
        self._unwritten_images: Sequence[str] = ()
        self.fingerprints = stored or Fingerprints({}, {}, inputs=version.inputs | version.task_and_data_files)
        self._mark_rewritten(version.task_and_data_files)
        self._missing = self.fingerprints.task_and_data_files.keys() - version.task_and_data_files.keys()
        """The keys of the files that are gone as the attempt starts. It has until its first commit to fetch them."""
        code_changed = any(change.kind in CODE_KINDS for change in changes)
        if stored:
            version.code.late_files = late_files_now(stored, version.code) | version.code.late_files
        if not stored or stored.syntax is None or code_changed:
            self.fingerprints = code_fingerprints(self.fingerprints, version.code)
        present = {path: value for path, value in version.data.items() if value is not None}
        self.fingerprints = replace(self.fingerprints, data=version.data | self.fingerprints.data | present)
        if not directory.has_saved():
            self._write()  # Another start must see at once which version this directory is for.

    def note_source(self, loaded: dict[str, Any]) -> None:
        """Record the checkpoint that was really loaded from `init.source`.

        It may not be the one that was fingerprinted, if that was damaged or the source has saved another since.
        """
        inputs = self.fingerprints.inputs
        if (expected := inputs.get("init.source", loaded)["hash"]) != loaded["hash"]:
            loaded = loaded | {"passed_over": expected}
        self.fingerprints = replace(self.fingerprints, inputs=inputs | {"init.source": loaded})

    def begin(self, step: int, images: Sequence[str]) -> list[dict[str, Any]]:
        """Call this when the data is loaded and the state restored. Returns the run's changes, for its result."""
        paths, find_parts = self.version.data_paths, self.version.find_parts
        files = [path for path in paths if find_parts or os.path.isfile(os.path.expanduser(path))]
        for path, now in fingerprint_data(files, find_parts).items():
            if self.version.data[path] not in (now, None):
                raise RunError(f"{path} changed while the run was starting. Run the command again.")
        self._unwritten_images = images
        kinds = dict.fromkeys(change.kind for change in self._changes)
        by_kind = {kind: [change for change in self._changes if change.kind == kind] for kind in kinds}
        changes = [{"step": step, "kind": kind, "what": list_first_few(found)} for kind, found in by_kind.items()]
        self.fingerprints = replace(
            self.fingerprints,
            images=fingerprint_files(images) if images else None,
            changes=[*self.fingerprints.changes, *changes],
        )
        if not self.directory.has_saved():
            self._write()
        return self.fingerprints.changes

    def before_commit(self, has_ended: bool) -> None:
        """Call this before each checkpoint and before the result."""
        self._lock.check_in_place()
        self._set_old_code_aside()
        if self._missing:
            self._check_fetched()
        # The files are hashed again only at the last commit. After an earlier one, the resume hashes them anyway.
        if has_ended and self.fingerprints.task_and_data_files:
            self._mark_rewritten(fingerprint_task_and_data_files(self.version.config))
        self._write()
        if self._copied != self.fingerprints.code:
            store_code(self.directory, sources_of(self.version.code), self.fingerprints.code)
            self._copied = self.fingerprints.code

    def _check_fetched(self) -> None:
        """A file that was gone as the attempt started has changed, unless the user's code has fetched the same one."""
        then, now = self.fingerprints.task_and_data_files, fingerprint_task_and_data_files(self.version.config)
        found = {key: now.get(key, {"hash": None}) for key in self._missing}
        self._missing = set()
        self._mark_rewritten(found)
        if differing := differing_inputs(then, found):
            log.warning(
                "%s was gone when %s was resumed, and has not come back as it was. Unless the run only writes there, "
                "the scores belong to no single version of the file. Restore the file, and add run.resume=restart.",
                *(list_first_few(differing), self.directory),
            )

    def _mark_rewritten(self, task_and_data_files: dict[str, dict[str, Any]]) -> None:
        """The user's code may write to a path that it is given. That must not make each rerun another version."""
        inputs = {
            key: then if task_and_data_files.get(key, then)["hash"] == then["hash"] else then | {"rewritten": True}
            for key, then in self.fingerprints.inputs.items()
        }
        self.fingerprints = replace(self.fingerprints, inputs=inputs)

    def _set_old_code_aside(self) -> None:
        """The copy of the code from before an edit keeps the fingerprints that the run had then."""
        for change in self.fingerprints.changes[len(self._written.changes) if self._written else 0 :]:
            kept = RunDirectory(self.directory.code_until(change["step"]))
            if change["kind"] in CODE_KINDS and self.directory.code.is_dir() and not kept.path.exists():
                with explain_write_errors(kept):
                    atomic.move(self.directory.code, kept.path)
                if self._written:
                    self._written.write(kept)

    def _write(self) -> None:
        known, late = self.fingerprints, dict(self.version.code.late_files)  # Training may be importing right now.
        if new := {label: file for label, file in late.items() if label not in known.late_files}:
            settings = self.version.code.changes_in(new)
            self.fingerprints = replace(
                known,
                code=known.code | {label: file.byte_hash for label, file in new.items()},
                syntax=(known.syntax or {}) | {label: file.syntax_hash for label, file in new.items()},
                extra_hashes=None if known.extra_hashes is None else known.extra_hashes | settings,
                late_files=known.late_files | {label: os.path.relpath(file.path) for label, file in new.items()},
            )
        if self._unwritten_images:
            write_json(self.directory.image_list, {"paths": self._unwritten_images})
            self._unwritten_images = ()
        if self.fingerprints != self._written:
            self.fingerprints.write(self.directory)
            self._written = self.fingerprints


def code_fingerprints(fingerprints: Fingerprints, code: CodeSnapshot) -> Fingerprints:
    """A copy that has this code, without its late files."""
    byte_hashes = {label: file.byte_hash for label, file in code.files.items()}
    byte_hashes |= {MAIN_FILE: hash_bytes(code.main_source)} if code.main_source else {}
    return replace(fingerprints, code=byte_hashes, syntax=code.hashes, extra_hashes=code.extra_hashes, late_files={})


def sources_of(code: CodeSnapshot) -> dict[str, bytes]:
    sources = {label: file.source for label, file in (code.files | code.late_files).items()}
    return {label: text for label, text in (sources | {MAIN_FILE: code.main_source}).items() if text is not None}
