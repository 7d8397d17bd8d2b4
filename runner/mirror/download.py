"""Bringing a local folder to what a head lists. Every part is checked, and what is there already is not fetched."""

import contextlib
import logging
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from runner import atomic
from runner.checkpoint_names import MANIFEST
from runner.errors import explain_write_errors
from runner.mirror.head import LOCAL_PREFIX, Files, Part, step_of
from runner.mirror.remote import RemoteRun
from runner.mirror.threads import map_in_threads

log = logging.getLogger(__name__)

SUMMARY = ("result.json", "provenance.json", "fingerprints.json", "config.yaml", ".config.json", ".images.json")
"""The small files that say what a run is, and how far it has got."""


class Superseded(Exception):
    """The run's writer has pruned objects while they were being read, so a newer head must be read."""


def is_log(name: str) -> bool:
    """Whether the file only grows during an attempt."""
    return name in ("metrics.jsonl", "run.log") or "tfevents" in name


def read_file(run: RemoteRun, parts: list[Part]) -> bytes | None:
    """A small file's content, or None if it is damaged."""
    contents = [_read_part(run, part) for part in parts]
    return None if None in contents else b"".join(filter(None, contents))


def download(run: RemoteRun, files: Files, folder: Path, keep_longer: Collection[str] = ()) -> set[str]:
    """Returns the names of the files that are damaged in the store. A log among them keeps its intact beginning.

    Nothing in `folder` changes until all is there. A log in `keep_longer` stays as it is, if it begins as listed.
    """
    staging = folder / f"{LOCAL_PREFIX}-download"
    with explain_write_errors(folder):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            wanted = [_File(name, files[name], folder / name, staging / str(n)) for n, name in enumerate(files)]
            map_in_threads(_File.compare, wanted)
            wanted = [file for file in wanted if not file.is_there(may_be_longer=file.name in keep_longer)]
            if (size := sum(file.size for file in wanted)) > 2**28:
                log.info("Downloading %.1f GB from %s.", size / 1e9, run.url)
            jobs = [(file, offset) for file in wanted for offset in file.start()]
            map_in_threads(lambda job: job[0].fetch(run, job[1]), jobs)
            damaged = {file.name for file in wanted if file.lost}
            if damaged and _is_superseded(run, {name: files[name] for name in damaged}):
                raise Superseded
            for file in sorted(wanted, key=_install_order):
                file.install()
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    for name in sorted(damaged):
        log.warning("%s of %s is damaged: an object is missing, or does not match its checksum.", name, run.url)
    return damaged


@dataclass
class _File:
    name: str
    parts: list[Part]
    path: Path
    staged: Path
    present: set[int] = field(default_factory=set)
    """The offsets of the parts that the local file has."""
    lost: set[int] = field(default_factory=set)
    """The offsets of those that neither it nor the store has."""

    def __post_init__(self) -> None:
        self.by_offset, self.size = {}, 0
        for part in self.parts:
            self.by_offset[self.size] = part
            self.size += part.size

    def compare(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            for offset, part in self.by_offset.items():
                if part.matches(os.pread(file.fileno(), part.size, offset)):
                    self.present.add(offset)

    def is_there(self, may_be_longer: bool) -> bool:
        is_whole = self.path.is_file() and len(self.present) == len(self.parts)
        return is_whole and (may_be_longer or self.path.stat().st_size == self.size)

    def start(self) -> list[int]:
        self.staged.touch()
        return list(self.by_offset)

    def fetch(self, run: RemoteRun, offset: int) -> None:
        part, content = self.by_offset[offset], None
        if offset in self.present:
            with open(self.path, "rb") as file:
                content = os.pread(file.fileno(), part.size, offset)
        elif (content := _read_part(run, part)) is None:
            self.lost.add(offset)
            return
        with open(self.staged, "r+b") as file:
            file.seek(offset)
            file.write(content)

    def install(self) -> None:
        # A damaged checkpoint gets its folder too, so that a run with no intact one is not taken for a new run.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.lost and not is_log(self.name):
            if self.name.startswith("weights/"):  # An older copy is intact, and so would pass for the right one.
                self.path.unlink(missing_ok=True)
            return
        os.truncate(self.staged, min(self.lost, default=self.size))
        if "tfevents" in self.name and self.path.exists():  # A running TensorBoard goes on reading the same file.
            with open(self.staged, "rb") as source, open(self.path, "r+b") as target:
                shutil.copyfileobj(source, target)
                target.truncate()
        else:
            atomic.sync(self.staged)
            shutil.move(self.staged, self.path)


def _install_order(file: _File) -> tuple[bool, int, bool]:
    """The newest checkpoint and the result come last, so a copy that a crash cuts short is seen to be behind."""
    step = step_of(file.name)
    return file.name == "result.json", -1 if step is None else step, file.name.endswith(MANIFEST)


def _read_part(run: RemoteRun, part: Part) -> bytes | None:
    for _ in range(2):  # It may have been damaged on its way.
        content = run.store.retrying(lambda store: store.get(run.key(part.key)))
        if content is not None and part.matches(content):
            return content
    return None


def _is_superseded(run: RemoteRun, files: Files) -> bool:
    stored = run.read()
    return stored is None or any(stored.head.files.get(name) != parts for name, parts in files.items())
