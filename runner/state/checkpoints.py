"""A directory of checkpoints: committing, pruning, and finding the newest sound one."""

import contextlib
import errno
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from runner.atomic import sync
from runner.errors import RunError
from runner.state.codec import decode, encode
from runner.state.manifest import MANIFEST, Damaged, Entry, verify, write_file, write_manifest
from runner.state.tensor_file import read_tensors, serialize

log = logging.getLogger(__name__)

_COMMITTED = re.compile(r"step-([0-9]+)")
_LEFTOVER = re.compile(r"\.(saving|pruning)-[0-9]+-\w+")
_DATA_FILE = re.compile(r"state(\.\w+)?\.json|tensors-[0-9]+(\.\w+)?\.safetensors")
_ADVICE = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EFBIG: "Raise the limit on the size of a file",
    errno.EROFS: "Make the directory writable",
    errno.EACCES: "Make the directory writable",
    errno.EPERM: "Make the directory writable",
}


class Checkpoints:
    """The newest `keep` checkpoints of one run. It has one writer; anyone may `load(repair=False)`."""

    def __init__(self, directory: Path | str, keep: int = 2) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, but is {keep}.")
        self.directory, self.keep = Path(directory), keep

    def committed(self) -> dict[int, Path]:
        """The committed checkpoints by step, oldest first, whether sound or not."""
        matches = filter(None, map(_COMMITTED.fullmatch, self._names()))
        return dict(sorted((int(match[1]), self.directory / match[0]) for match in matches))

    def save(self, step: int, state: Any) -> Path:
        """Commit `state` as the checkpoint of `step`, and only then prune older ones."""
        if step < 0:
            raise ValueError(f"step must be at least 0, but is {step}.")
        tree, tensors = encode(state)
        text = json.dumps(tree, ensure_ascii=False, allow_nan=False).encode("utf-8", "surrogatepass")
        try:
            path = self._commit(step, text, serialize(tensors))
        except OSError as error:
            raise RunError(
                f"Cannot save the checkpoint of step {step} in {self.directory}: {error.strerror or error}. "
                f"Earlier checkpoints are unharmed. {_ADVICE.get(error.errno or 0, 'Check the disk')} and run again."
            ) from error
        finally:
            self._clear_leftovers()
        self._prune()
        return path

    def load(self, *, repair: bool = True) -> tuple[int, Any] | None:
        """The step and state of the newest sound checkpoint, or None if there never was a checkpoint.

        With `repair`, damaged checkpoints are set aside and leftovers deleted, but only once a sound one is loaded.
        """
        try:
            while True:
                before = self._look()
                try:
                    return self._load(repair)
                except (RunError, OSError):
                    # A reader can lose a race with the writer, who prunes or replaces what is being read.
                    if repair or self._look() == before:
                        raise
        except OSError as error:
            raise RunError(
                f"Cannot read {error.filename or self.directory}: {error.strerror or error}. "
                "Nothing was changed. Check the permissions and the disk, and run again."
            ) from error

    def _commit(self, step: int, text: bytes, tensors: Iterable[Any]) -> Path:
        committed = self.committed()
        if step < max(committed, default=step):
            raise RunError(
                f"Cannot save step {step} in {self.directory}, which already holds step {max(committed)}. "
                "Load that checkpoint first, or save in another directory."
            )
        if not committed:
            self.directory.mkdir(parents=True, exist_ok=True)
            sync(self.directory.parent)
        self._clear_leftovers()  # They may hold the space that this save needs.
        scratch = self.directory / f".saving-{step}-{_token()}"
        os.mkdir(scratch)
        suffix = f".{_token()}" if step in committed else ""
        entries = [
            write_file(scratch / f"state{suffix}.json", "state", [text]),
            write_file(scratch / f"tensors-00000{suffix}.safetensors", "tensors", tensors),
        ]
        write_manifest(scratch, step, entries)
        if step in committed:
            _replace_contents(committed[step], scratch, entries)
            return committed[step]
        path = self.directory / f"step-{step:09d}"
        sync(scratch)
        os.rename(scratch, path)
        sync(self.directory)
        return path

    def _prune(self) -> None:
        try:
            for step, path in list(self.committed().items())[: -self.keep]:
                os.rename(path, self.directory / f".pruning-{step}-{_token()}")
                sync(self.directory)  # Or a power cut could leave a half-deleted checkpoint with its committed name.
        except OSError as error:
            log.warning("Cannot prune an old checkpoint in %s: %s. The next save tries again.", self.directory, error)
        else:
            self._clear_leftovers()

    def _load(self, repair: bool) -> tuple[int, Any] | None:
        damaged: dict[Path, Damaged] = {}
        for step, path in reversed(self.committed().items()):
            try:
                entries = verify(path, step)
            except Damaged as damage:
                damaged[path] = damage
                continue
            state = _read_state(path, entries)
            for other, reason in damaged.items():
                fate = f" It is kept as {_set_aside(other).name}." if repair else ""
                log.warning("Checkpoint %s is damaged: %s.%s Using step %d instead.", other, reason, fate, step)
            if repair:
                self._clear_leftovers()
                _drop_unlisted(path, entries)
            return step, state
        faults = [f"{path.name}: {damage}" for path, damage in damaged.items()]
        faults += [f"{name}: set aside earlier" for name in self._names() if name.startswith("damaged-")]
        if faults:
            raise RunError(
                f"No checkpoint in {self.directory} is sound ({'; '.join(faults)}). Nothing was deleted. "
                "Restore one from a backup, or start over with run.resume=restart."
            )
        return None

    def _names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.directory))
        except FileNotFoundError:
            return []

    def _look(self) -> list[Any]:
        """Something that differs after any commit."""
        return [(step, sorted(path.glob("*"))) for step, path in self.committed().items()]

    def _clear_leftovers(self) -> None:
        with contextlib.suppress(OSError):  # Whoever needs the listing reports that it cannot be had.
            for name in filter(_LEFTOVER.fullmatch, self._names()):
                _delete(self.directory / name)


def _token() -> str:
    return uuid.uuid4().hex[:8]


def _replace_contents(path: Path, scratch: Path, entries: list[Entry]) -> None:
    """No rename replaces a directory that has files. So new files join the old ones, and the manifest commits them."""
    for entry in entries:
        os.rename(scratch / entry.name, path / entry.name)
    sync(path)
    os.replace(scratch / MANIFEST, path / MANIFEST)
    sync(path)
    _drop_unlisted(path, entries)


def _drop_unlisted(path: Path, entries: list[Entry]) -> None:
    listed = {entry.name for entry in entries}
    for file in path.glob("*"):
        if _DATA_FILE.fullmatch(file.name) and file.name not in listed:
            _delete(file)


def _delete(path: Path) -> None:
    """Delete what nothing depends on. A failure costs only space, so it does not stop the run."""
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            os.unlink(path)
    except OSError as error:
        log.warning("Cannot delete %s: %s.", path, error.strerror or error)


def _set_aside(path: Path) -> Path:
    aside = path.with_name(f"damaged-{path.name.removeprefix('step-')}-{_token()}")
    try:
        os.rename(path, aside)
        sync(path.parent)
    except OSError as error:
        raise RunError(
            f"Checkpoint {path} is damaged, and cannot be set aside: {error.strerror or error}. "
            "Make the directory writable and run again."
        ) from error
    return aside


def _read_state(path: Path, entries: list[Entry]) -> Any:
    try:
        (tree,) = (json.loads((path / each.name).read_bytes()) for each in entries if each.role == "state")
        tensors = {}
        for entry in entries:
            if entry.role == "tensors":
                tensors.update(read_tensors(path / entry.name)[0])
        return decode(tree, tensors)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise RunError(
            f"Checkpoint {path} matches its checksums, but cannot be decoded: {error}. Nothing was changed. "
            "Move it away to go on from the checkpoint before it."
        ) from error
