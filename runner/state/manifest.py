"""The files inside one checkpoint, and the manifest that lists their sizes and checksums."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runner.atomic import sync_descriptor
from runner.checkpoint_names import MANIFEST
from runner.errors import RunError
from runner.state.raw_safetensors import crc32_of

NEWEST_CHECKPOINT_FORMAT = 3
"""The newest format. A checkpoint has the oldest that fits: 3 if sharded, 2 with frozen references, otherwise 1."""
SHARDED_FORMAT = 3
"""Several files hold rows of one tensor. A reader of format 2 would mistake the last file's rows for all of it."""


class DamagedCheckpoint(Exception):
    """A checkpoint's files are not what was written."""


class FileEntry(NamedTuple):
    name: str
    role: str
    """`state` for the one file with the JSON tree, and `tensors` for each safetensors file."""
    size: int
    crc32: str


def write_file(path: Path, role: str, chunks: Iterable[Any]) -> FileEntry:
    """Write buffers to a new file, and wait until they are on the disk."""
    size = checksum = 0
    with open(path, "xb", buffering=1 << 20) as file:
        for chunk in chunks:
            size += file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.flush()
        sync_descriptor(file.fileno())
    return FileEntry(path.name, role, size, f"{checksum:08x}")


def prepend_checksum(body: bytes) -> bytes:
    """Prepend the line that opens a JSON object and holds the checksum of `body`.

    Every format keeps this line, so that a manifest of a newer format can be told from a damaged one.
    """
    return b'{"crc32": "%08x",\n' % zlib.crc32(body) + body


def json_with_checksum(content: Mapping[str, Any], indent: int | None = None) -> bytes:
    """A JSON object whose first entry is the checksum of the others. A dataclass in it is written as its fields."""
    entries = json.dumps(content, indent=indent, default=vars).removeprefix("{").removeprefix("\n")
    return prepend_checksum(entries.encode() + (b"\n" if indent else b""))


def matches_checksum(data: bytes) -> bool:
    """Whether this is still what `json_with_checksum` gave."""
    return data == prepend_checksum(data.partition(b"\n")[2])


def write_manifest(directory: Path, step: int, entries: Iterable[FileEntry], format: int = 1) -> None:
    manifest = {"format": format, "step": step, "files": [entry._asdict() for entry in entries]}
    write_file(directory / MANIFEST, "manifest", [json_with_checksum(manifest, indent=1)])


def verify(directory: Path, step: int) -> list[FileEntry]:
    """Check every byte of a checkpoint and return its files. An OSError means that it is unreadable, not damaged."""
    try:
        entries = read_manifest(directory, step)
        for entry in entries:
            _verify_file(directory / entry.name, entry)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise DamagedCheckpoint(f"{Path(error.filename or directory).name} is missing") from error
    return entries


def read_manifest(directory: Path, step: int) -> list[FileEntry]:
    data = (directory / MANIFEST).read_bytes()
    if not matches_checksum(data):
        raise DamagedCheckpoint(f"{MANIFEST} does not match its checksum")
    try:
        manifest = json.loads(data)
        if manifest["format"] > NEWEST_CHECKPOINT_FORMAT:
            raise RunError(
                f"{directory} has checkpoint format {manifest['format']}, but this release of runner reads up to "
                f"format {NEWEST_CHECKPOINT_FORMAT}. Upgrade runner. Nothing was changed."
            )
        entries = [FileEntry(*(file[field] for field in FileEntry._fields)) for file in manifest["files"]]
        if manifest["step"] != step:
            raise DamagedCheckpoint(f"{MANIFEST} is that of step {manifest['step']}")
        if any(Path(entry.name).name != entry.name or "\0" in entry.name for entry in entries):
            raise DamagedCheckpoint(f"{MANIFEST} names a file outside the checkpoint")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{MANIFEST} is malformed ({error!r})") from error
    return entries


def _verify_file(path: Path, entry: FileEntry) -> None:
    if (size := path.stat().st_size) != entry.size:
        raise DamagedCheckpoint(f"{entry.name} has {size} bytes instead of {entry.size}")
    with open(path, "rb") as file:
        if crc32_of(iter(lambda: file.read(1 << 20), b"")) != entry.crc32:
            raise DamagedCheckpoint(f"{entry.name} does not match its checksum")
