"""Checking a safetensors file as plain bytes. torch is not imported, so rerunning a finished run stays quick."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

CHECKSUM_KEY = "runner.crc32"
EXTRA_KEY = "runner.extra"
"""Whatever is not a plain tensor is encoded under this metadata key. It also prefixes the names of tensors in that."""

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading a header or a tree of JSON raises when it is damaged."""


def weights_checksum(header: Mapping[str, Any], data: Iterable[Any]) -> str:
    """The checksum of a weights file: its tensors' entries and bytes, and its extra state, but no other metadata."""
    covered = {**header, "__metadata__": header["__metadata__"][EXTRA_KEY]}
    return crc32_of(data, zlib.crc32(json.dumps(covered, sort_keys=True).encode()))


class RawSafetensors:
    """An open safetensors file. A damaged one raises one of `MALFORMED`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if (start := 8 + length) > self._size:
            raise ValueError("the header is longer than the file")
        self.start, self.header = start, json.loads(file.read(length))
        self.metadata: dict[str, str] = dict(self.header.get("__metadata__") or {})
        self.names = [name for name in self.header if name != "__metadata__"]
        if start + max((self.header[name]["data_offsets"][1] for name in self.names), default=0) != self._size:
            raise ValueError("the tensors do not end where the file does")

    def matches_checksum(self) -> bool:
        return self.metadata[CHECKSUM_KEY] == weights_checksum(self.header, self._read(0, self._size - self.start))

    def summary(self, name: str) -> tuple[str, list[int], str]:
        """A tensor's dtype, shape and checksum."""
        entry = self.header[name]
        return entry["dtype"], entry["shape"], crc32_of(self._read(*entry["data_offsets"]))

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        self._file.seek(self.start + start)
        for position in range(start, min(end, self._size), 1 << 20):
            yield self._file.read(min(1 << 20, end - position))


def crc32_of(chunks: Iterable[Any], value: int = 0) -> str:
    """As eight hexadecimal digits. `value` is the CRC-32 of what came before the chunks."""
    for chunk in chunks:
        value = zlib.crc32(chunk, value)
    return f"{value:08x}"
