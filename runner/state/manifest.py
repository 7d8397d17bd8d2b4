"""The files inside one checkpoint, and the manifest that vouches for them."""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import RunError

FORMAT = 1
MANIFEST = "manifest.json"


class Damaged(Exception):
    """A checkpoint's files are not what was written."""


class Entry(NamedTuple):
    name: str
    role: str
    """`state` for the JSON tree; `tensors` for a shard, of which there may be any number."""
    size: int
    crc32: str


def write_file(path: Path, role: str, pieces: Iterable[Any]) -> Entry:
    """Write buffers to a new file, and wait until they are on the disk."""
    size = checksum = 0
    with open(path, "xb", buffering=1 << 20) as file:
        for piece in pieces:
            size += file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.flush()
        os.fsync(file.fileno())
    return Entry(path.name, role, size, f"{checksum:08x}")


def seal(rest: bytes) -> bytes:
    """A manifest's first line, which is the checksum of all that follows it, and that rest.

    Every format keeps this envelope, so that a newer version number can be told from a damaged one.
    """
    return b'{"crc32": "%08x",\n' % zlib.crc32(rest) + rest


def write_manifest(directory: Path, step: int, entries: Iterable[Entry]) -> None:
    text = json.dumps({"format": FORMAT, "step": step, "files": [each._asdict() for each in entries]}, indent=1)
    write_file(directory / MANIFEST, "manifest", [seal(text.removeprefix("{\n").encode() + b"\n")])


def verify(directory: Path, step: int) -> list[Entry]:
    """A checkpoint's files, once every byte is checked. An OSError means that it could not be checked."""
    try:
        entries = _read_manifest(directory, step)
        for entry in entries:
            _verify_file(directory / entry.name, entry)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise Damaged(f"{Path(error.filename or directory).name} is missing") from error
    return entries


def _read_manifest(directory: Path, step: int) -> list[Entry]:
    data = (directory / MANIFEST).read_bytes()
    if data != seal(data.partition(b"\n")[2]):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    try:
        manifest = json.loads(data)
        if manifest["format"] > FORMAT:
            raise RunError(
                f"{directory} has checkpoint format {manifest['format']}, but this release of runner reads up to "
                f"format {FORMAT}. Upgrade runner. Nothing was changed."
            )
        entries = [Entry(*(each[field] for field in Entry._fields)) for each in manifest["files"]]
        if manifest["step"] != step:
            raise Damaged(f"{MANIFEST} is that of step {manifest['step']}")
        if any(Path(each.name).name != each.name or "\0" in each.name for each in entries):
            raise Damaged(f"{MANIFEST} names a file outside the checkpoint")
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{MANIFEST} is malformed ({error!r})") from error
    return entries


def _verify_file(path: Path, entry: Entry) -> None:
    if (size := path.stat().st_size) != entry.size:
        raise Damaged(f"{entry.name} has {size} bytes instead of {entry.size}")
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    if f"{checksum:08x}" != entry.crc32:
        raise Damaged(f"{entry.name} does not match its checksum")
