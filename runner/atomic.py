"""Atomic file writes: after a crash, a file has either its old content or all of its new content."""

import contextlib
import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from runner.errors import RENAME_REFUSED


def sync_descriptor(descriptor: int) -> None:
    """Wait until an open file is on the disk."""
    # On macOS, fsync leaves the bytes in the drive's cache, which may write them in any order.
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):  # As on SMB.
                raise
    os.fsync(descriptor)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a directory's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a directory, and say so in this way.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` unless the block raises."""
    temp_path = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temp_path
        sync(temp_path)
        os.replace(temp_path, path)
        sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            temp_path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def try_rename(source: Path, target: Path) -> bool:
    """Rename a directory in one step. Returns False if the mount will not do that, though it may move single files."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno not in RENAME_REFUSED:
            raise
        return False
    return True


def move(source: Path, target: Path) -> None:
    """Rename a file or a directory. Where the mount cannot do that in one step, a crash may leave half of it moved."""
    if source.is_symlink() or not source.is_dir():
        os.rename(source, target)
    elif not try_rename(source, target):
        target.mkdir()
        for path in sorted(source.iterdir()):
            move(path, target / path.name)
        source.rmdir()


def remove_leftovers(directory: Path) -> None:
    """Delete the temporary files of a writer that was killed. Only the directory's one writer may call this."""
    for temp_path in directory.glob(".*.partial"):
        if temp_path.is_file():
            temp_path.unlink()
