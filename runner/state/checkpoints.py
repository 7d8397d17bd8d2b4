"""A directory of checkpoints: committing, pruning, and finding the newest intact one.

A save writes a hidden temporary directory and commits it with one rename, so a crash leaves it whole or absent.
Where a mount cannot rename a directory, an `.incomplete-N` marker hides `step-N` for as long as that has no manifest.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.atomic import move, sync, try_rename
from runner.checkpoint_names import MANIFEST, checkpoint_name, checkpoints_among
from runner.errors import RunError, advice_for_write_error
from runner.state.codec import decode, encode
from runner.state.frozen_files import folder_for
from runner.state.frozen_refs import Rebuild, has_refs, with_frozen_tensors
from runner.state.manifest import DamagedCheckpoint, FileEntry, verify, write_file, write_manifest
from runner.state.raw_safetensors import MALFORMED
from runner.state.tensor_file import open_tensors, serialize
from runner.urls import refuse_url

log = logging.getLogger(__name__)

_LEFTOVER_DIR = re.compile(r"\.(saving|pruning)-[0-9]+-\w+")
_MARKER = re.compile(r"\.incomplete-([0-9]+)")
_DATA_FILE = re.compile(r"state(\.\w+)?\.json|tensors-[0-9]+(\.\w+)?\.safetensors")


class NoIntactCheckpoint(RunError):
    """Its one argument is the problem. The advice is for a run's own checkpoints."""

    def __str__(self) -> str:
        return f"{self.args[0]} Nothing was deleted. Restore one from a backup, or start over with run.resume=restart."


class Draft(NamedTuple):
    """The hidden directory in which a checkpoint is written before its commit."""

    path: Path
    step: int
    suffix: str
    """A random part of its files' names if the step is committed already, so that none is overwritten. Else empty."""

    @property
    def state_file(self) -> Path:
        return self.path / f"state{self.suffix}.json"

    def tensor_file(self, rank: int) -> Path:
        return self.path / f"tensors-{rank:05d}{self.suffix}.safetensors"


class Checkpoints:
    """The newest `keep` checkpoints of one run. It has one writer; anyone may `load(repair=False)`."""

    _lazy = False

    def __init__(self, directory: Path | str, keep: int = 2, *, rebuild: Rebuild | None = None) -> None:
        refuse_url(directory, "Checkpoints", "To keep a run in a bucket, use run.mirror.")
        if keep < 1:
            raise ValueError(f"keep must be at least 1, but is {keep}.")
        self.directory, self.keep = Path(directory), keep
        self.rebuild = rebuild
        """Called for frozen tensors that a checkpoint refers to, if their files are lost."""

    def committed(self) -> dict[int, Path]:
        """The committed checkpoints by step, oldest first, whether intact or not."""
        return dict(self._committed_with_copies())

    def _committed_with_copies(self) -> list[tuple[int, Path]]:
        names = self._listdir()
        marked = {int(marker[1]) for marker in map(_MARKER.fullmatch, names) if marker}
        found = checkpoints_among(self.directory / name for name in names)
        return [(step, path) for step, path in found if step not in marked or (path / MANIFEST).exists()]

    def save(self, step: int, state: Any) -> Path:
        """Commit `state` as the checkpoint of `step`, and only then prune older ones."""
        if step < 0:
            raise ValueError(f"step must be at least 0, but is {step}.")
        tree, tensors = encode(state)
        try:
            with explain_save_errors(self.directory, step):
                path = self._commit(step, tree_as_json(tree), serialize(tensors), 2 if has_refs(state) else 1)
        finally:
            self._remove_leftovers()
        self._prune()
        return path

    def load(self, *, repair: bool = True) -> tuple[int, Any] | None:
        """The step and state of the newest intact checkpoint, or None if there never was a checkpoint.

        With `repair`, damaged checkpoints are renamed and temporary files deleted, but only once an intact one loads.
        """
        try:
            while True:
                before = self._list_files()
                try:
                    return self._load_newest(repair)
                except (RunError, OSError):
                    # A reader can lose a race with the writer, which prunes or replaces files. If so, it retries.
                    if repair or self._list_files() == before:
                        raise
        except OSError as error:
            raise RunError(
                f"Cannot read {error.filename or self.directory}: {error.strerror or error}. "
                "Nothing was changed. Check the permissions and the disk, and run again."
            ) from error

    def _commit(self, step: int, tree_json: bytes, tensors: Iterable[Any], format: int) -> Path:
        draft = self._begin(step)
        entries = [
            write_file(draft.state_file, "state", [tree_json]),
            write_file(draft.tensor_file(0), "tensors", tensors),
        ]
        return self._finish(draft, entries, format)

    def _begin(self, step: int) -> Draft:
        """Make the hidden directory that the checkpoint's files are written to."""
        committed = self.committed()
        if step < max(committed, default=step):
            raise RunError(
                f"Cannot save step {step} in {self.directory}, which already holds step {max(committed)}. "
                "Load that checkpoint first, or save in another directory."
            )
        if not committed:
            self.directory.mkdir(parents=True, exist_ok=True)
            sync(self.directory.parent)
        self._remove_leftovers()  # They may hold the space that this save needs.
        temp_dir = self.directory / f".saving-{step}-{_random_suffix()}"
        os.mkdir(temp_dir)
        suffix = f".{_random_suffix()}" if step in committed else ""  # Never overwrite a committed file.
        return Draft(temp_dir, step, suffix)

    def _finish(self, draft: Draft, entries: list[FileEntry], format: int) -> Path:
        """Add the manifest, and commit. A step that is saved again is committed by replacing its manifest."""
        temp_dir, step, committed = draft.path, draft.step, self.committed()
        write_manifest(temp_dir, step, entries, format)
        if step in committed:
            _replace_contents(committed[step], temp_dir, entries)
            return committed[step]
        path = self._path(step)
        sync(temp_dir)
        if not try_rename(temp_dir, path):
            self._mark_incomplete(step)
            path.mkdir(exist_ok=True)
            _replace_contents(path, temp_dir, entries)
        sync(self.directory)
        return path

    def _path(self, step: int) -> Path:
        return self.directory / checkpoint_name(step)

    def _mark_incomplete(self, step: int) -> None:
        (self.directory / f".incomplete-{step}").touch()
        sync(self.directory)

    def _expired(self) -> dict[int, Path]:
        """A folder that the user has named may also hold their own files, so it never expires."""
        older = list(self.committed().items())[: -self.keep]
        return {step: path for step, path in older if path == self._path(step)}

    def _prune(self) -> None:
        try:
            for step, path in self._expired().items():
                if not try_rename(path, self.directory / f".pruning-{step}-{_random_suffix()}"):
                    self._mark_incomplete(step)
                    (path / MANIFEST).unlink(missing_ok=True)
                sync(self.directory)  # Otherwise a power cut could leave a half-deleted step-* directory.
        except OSError as error:
            log.warning("Cannot prune an old checkpoint in %s: %s. The next save tries again.", self.directory, error)
        else:
            self._remove_leftovers()

    def _load_newest(self, repair: bool) -> tuple[int, Any] | None:
        damaged: dict[Path, DamagedCheckpoint] = {}
        for step, path in reversed(self._committed_with_copies()):
            try:
                entries = verify(path, step)
            except DamagedCheckpoint as damage:
                damaged[path] = damage
                continue
            state = with_frozen_tensors(decode_state(path, entries, self._lazy), folder_for(path), self.rebuild)
            for other, reason in damaged.items():
                kept_as = f" It is kept as {_set_aside(other).name}." if repair else ""
                log.warning("Checkpoint %s is damaged: %s.%s Using step %d instead.", other, reason, kept_as, step)
            if repair:
                self._remove_leftovers()
                _delete_unlisted(path, entries)
            return step, state
        problems = [f"{path.name}: {damage}" for path, damage in damaged.items()]
        problems += [f"{name}: set aside earlier" for name in self._listdir() if name.startswith("damaged-")]
        if problems:
            raise NoIntactCheckpoint(f"No checkpoint in {self.directory} is intact ({'; '.join(problems)}).")
        return None

    def _listdir(self) -> list[str]:
        try:
            return sorted(os.listdir(self.directory))
        except FileNotFoundError:
            return []

    def _list_files(self) -> list[Any]:
        """The files of every committed checkpoint. Any commit changes this list."""
        return [(step, sorted(path.glob("*"))) for step, path in self.committed().items()]

    def _remove_leftovers(self) -> None:
        with contextlib.suppress(OSError):  # If the directory cannot be listed, save() and load() report it.
            for name in filter(_LEFTOVER_DIR.fullmatch, self._listdir()):
                _delete(self.directory / name)
            for marker in filter(None, map(_MARKER.fullmatch, self._listdir())):
                path = self._path(int(marker[1]))
                if path.exists() and not (path / MANIFEST).exists():
                    _delete(path)
                if not path.exists() or (path / MANIFEST).exists():
                    _delete(self.directory / marker[0])


class LazyCheckpoints(Checkpoints):
    """`load` still checks every byte, but leaves the tensors in their files, as `StoredTensor`s."""

    _lazy = True


def read_checkpoint(path: Path, step: int, rebuild: Rebuild | None = None, *, lazy: bool = False) -> Any:
    """The state in one checkpoint, wherever it lies. Raises `DamagedCheckpoint`, and changes nothing."""
    return with_frozen_tensors(decode_state(path, verify(path, step), lazy), folder_for(path), rebuild)


def read_checkpoint_with_refs(path: Path, step: int) -> Any:
    """As `read_checkpoint`, but the frozen tensors stay references, and frozen/ is not read."""
    return decode_state(path, verify(path, step))


def tree_as_json(tree: Any) -> bytes:
    return json.dumps(tree, ensure_ascii=False, allow_nan=False).encode("utf-8", "surrogatepass")


@contextlib.contextmanager
def explain_save_errors(directory: Path, step: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot save the checkpoint of step {step} in {directory}: {error.strerror or error}. "
            f"Earlier checkpoints are unharmed. {advice_for_write_error(error)}, then run the command again."
        ) from error


def _random_suffix() -> str:
    return uuid.uuid4().hex[:8]


def _replace_contents(path: Path, temp_dir: Path, entries: list[FileEntry]) -> None:
    """A rename cannot replace a full directory, so move the new files in and commit them by replacing the manifest."""
    for entry in entries:
        os.rename(temp_dir / entry.name, path / entry.name)
    sync(path)
    os.replace(temp_dir / MANIFEST, path / MANIFEST)
    sync(path)
    _delete_unlisted(path, entries)


def _delete_unlisted(path: Path, entries: list[FileEntry]) -> None:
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
    aside = path.with_name(f"damaged-{path.name.removeprefix('step-')}-{_random_suffix()}")
    try:
        move(path, aside)
        sync(path.parent)
    except OSError as error:
        raise RunError(
            f"Checkpoint {path} is damaged, and cannot be set aside: {error.strerror or error}. "
            f"{advice_for_write_error(error)}, and run again."
        ) from error
    return aside


def decode_state(path: Path, entries: list[FileEntry], lazy: bool = False) -> Any:
    try:
        (tree,) = (json.loads((path / entry.name).read_bytes()) for entry in entries if entry.role == "state")
        stored, _ = open_tensors(path / entry.name for entry in entries if entry.role == "tensors")
        return decode(tree, stored if lazy else {name: tensor.read() for name, tensor in stored.items()})
    except RunError:
        raise
    except (*MALFORMED, RuntimeError) as error:
        raise RunError(
            f"Checkpoint {path} matches its checksums, but cannot be decoded: {error}. Nothing was changed. "
            "Move it away to go on from the checkpoint before it."
        ) from error
