"""A run's files as they were at one commit, for an upload that goes on while training replaces them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from runner.checkpoint_names import checkpoints_among
from runner.mirror.download import is_log
from runner.mirror.head import is_mirrored_name, step_of
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import read_json

_MAX_OPEN = 200


class Stamp(NamedTuple):
    """A file that still has these has not been written since."""

    inode: int
    size: int
    modified: int


@dataclass
class Snapshot:
    """The newest checkpoint and the views are held open, so their contents outlive pruning and replacing."""

    run: RunDirectory
    files: dict[str, Stamp] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    """Those of its checkpoints, oldest first."""
    retained: set[str] = field(default_factory=set)
    """The steps that are to outlive the newest few. The store may have one that has been deleted from the disk."""
    _descriptors: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, entry in _walk(self.run.path):
            with contextlib.suppress(FileNotFoundError):
                self.files[name] = _stamp(entry.stat())
        self.steps = sorted({step for name in self.files if (step := step_of(name)) is not None})
        retention = read_json(self.run.path / "retention.json") or {}
        self.retained = {str(step) for kind in ("pinned", "best") for step in retention.get(kind) or ()}
        newest = [name for name in self.files if step_of(name) in self.steps[-1:] or name.startswith("weights/")]
        small = [name for name in self.files if "/" not in name and not is_log(name)]
        for name in [*newest, *small[:_MAX_OPEN]]:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._descriptors[name] = descriptor = os.open(self.run.path / name, os.O_RDONLY)
                self.files[name] = _stamp(os.fstat(descriptor))

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Raises FileNotFoundError if the file has gone, or has been written again. It may have been appended to."""
        with contextlib.ExitStack() as cleanup:
            if (descriptor := self._descriptors.get(name)) is None:
                cleanup.callback(os.close, descriptor := os.open(self.run.path / name, os.O_RDONLY))
            content, then, now = os.pread(descriptor, size, offset), self.files[name], _stamp(os.fstat(descriptor))
        has_grown = now.inode == then.inode and now.size > then.size
        if len(content) != size or not (now == then or has_grown or is_log(name)):
            raise FileNotFoundError(name)
        return content

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _walk(root: Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Links are left out, but for the run's own folders, which may have been put on another disk."""
    try:
        entries = sorted(os.scandir(f"{root}/{prefix}"), key=lambda entry: entry.name)
    except (FileNotFoundError, PermissionError):
        return
    for entry in entries:
        name = prefix + entry.name
        is_temporary = name.startswith(".replay-") or (entry.name.startswith(".") and name.endswith(".partial"))
        is_beside_checkpoints = prefix == "checkpoints/" and not checkpoints_among([Path(entry.path)])
        if is_temporary or not is_mirrored_name(name) or is_beside_checkpoints:
            continue
        if entry.is_dir(follow_symlinks=name in ("checkpoints", "weights", "frozen", "tensorboard")):
            yield from _walk(root, f"{name}/")
        elif entry.is_file(follow_symlinks=False):
            yield name, entry
