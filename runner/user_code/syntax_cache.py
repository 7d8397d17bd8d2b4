"""Remembers the syntax of a project's files by their bytes, so that a start parses only those that were edited."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from runner import atomic
from runner.user_code.syntax import Syntax, hash_bytes, read_syntax

_MAX_ENTRIES = 5000
_MIN_BYTES = 20_000
"""Less source than this is parsed about as quickly as the cache is written."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "runner")


def cache_path(kind: str, subject: str) -> Path:
    """The file in the user's cache folder for what is known about the path `subject`."""
    return cache_folder() / f"{kind}{hashlib.sha256(os.fsencode(os.path.realpath(subject))).hexdigest()}.json"


class SyntaxCache:
    def __init__(self) -> None:
        self._path, self._parsed_bytes = cache_path("syntax-", os.getcwd()), 0
        self._entries: dict[str, Syntax] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._entries = {key: Syntax(*entry) for key, entry in json.loads(self._path.read_bytes())}

    def read(self, source: bytes) -> Syntax:
        if (syntax := self._entries.pop(key := hash_bytes(source), None)) is None:
            syntax = read_syntax(source)
            self._parsed_bytes += len(source)
        self._entries[key] = syntax  # The most recently used come last.
        return syntax

    def save(self) -> None:
        if self._parsed_bytes >= _MIN_BYTES:
            self._parsed_bytes = 0
            with contextlib.suppress(OSError):  # Without the cache, the next start is only slower.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                atomic.write_text(self._path, json.dumps(list(self._entries.items())[-_MAX_ENTRIES:]))
