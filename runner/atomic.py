"""Atomic file writes: after a crash, a file has either its old content or all of its new content."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a directory's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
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


def remove_leftovers(directory: Path) -> None:
    """Delete the temporary files of a writer that was killed. Only the directory's one writer may call this."""
    for temp_path in directory.glob(".*.partial"):
        if temp_path.is_file():
            temp_path.unlink()
