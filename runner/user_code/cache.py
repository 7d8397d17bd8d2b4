"""The user's cache folder, and what is remembered there of a project's files so that a start parses only new ones."""

import contextlib
import functools
import hashlib
import marshal
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from runner import atomic
from runner.user_code.syntax import hash_bytes

Entry = TypeVar("Entry", bound=tuple[Any, ...])

_MAX_UNUSED = 1000
"""This many entries are kept beside those in use, for an edit that is undone and for the project's other configs."""
_MIN_BYTES = 20_000
"""Less source than this is parsed about as quickly as the cache is written."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "runner")


def cache_path(kind: str, subject: str) -> Path:
    """The file in the user's cache folder for what is known about the path `subject`."""
    return cache_folder() / f"{kind}{hashlib.sha256(os.fsencode(os.path.realpath(subject))).hexdigest()}.json"


class SourceCache(Generic[Entry]):
    """Calls `parse` only for source that it has not seen. An entry is a named tuple of what `marshal` can hold."""

    def __init__(self, kind: type[Entry], parse: Callable[[bytes], Entry]) -> None:
        self._kind, self._parse, self._parsed_bytes = kind, parse, 0
        self._in_use: dict[str, Entry] = {}

    @functools.cached_property
    def _path(self) -> Path:
        # An entry may hold bytecode, which differs even between patch releases of Python, and with its -O flag.
        variant = _checksum(ascii([sys.version, sys.flags.optimize, self._kind.__annotations__]).encode()).hex()
        return cache_path(f"{self._kind.__name__.lower()}-{variant}-", os.getcwd()).with_suffix(".marshal")

    @functools.cached_property
    def _stored(self) -> dict[str, bytes]:
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
            if data[:4] == _checksum(data[4:]):  # `marshal` is not safe on damaged input.
                return marshal.loads(data[4:])
        return {}

    def read(self, source: bytes) -> Entry:
        if (key := hash_bytes(source)) not in self._in_use:
            if stored := self._stored.pop(key, None):
                self._in_use[key] = self._kind(*marshal.loads(stored))
            else:
                self._in_use[key] = self._parse(source)
                self._parsed_bytes += len(source)
            self._stored[key] = stored or marshal.dumps(tuple(self._in_use[key]))  # The most recently used come last.
        return self._in_use[key]

    def save(self) -> None:
        if self._parsed_bytes >= _MIN_BYTES:
            self._parsed_bytes = 0
            content = marshal.dumps(dict(list(self._stored.items())[-len(self._in_use) - _MAX_UNUSED :]))
            with contextlib.suppress(OSError):  # Without the cache, the next start is only slower.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with atomic.replacing(self._path) as temp_path:
                    temp_path.write_bytes(_checksum(content) + content)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)
