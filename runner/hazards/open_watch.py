"""Seeing which files the user's code reads, through Python's audit event for `open`."""

import contextlib
import functools
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from runner.hazards.opened_files import hash_files
from runner.user_code.discovery import label_of
from runner.user_code.snapshot import CodeSnapshot
from runner.user_code.source_file import SourceFile

_MAX_PER_SUFFIX = 10
"""A dataset may read every image. A limit for each suffix still leaves room for the table that it reads next."""
_CODE = (".py", ".pyc")
_INSTALLED = ("site-packages", "dist-packages", ".dist-info", ".egg-info")
_SYSTEM = tuple(map(Path, ["/dev", "/etc", "/proc", "/sys", "/usr", sys.prefix, sys.base_prefix]))

_current = ContextVar["OpenWatch | None"]("open_watch", default=None)
_read_at_import: dict[tuple[str, str], dict[str, str]] = {}
"""What each version of a module has read as it was imported. The later runs of a process use what was read then."""


class OpenWatch:
    """Collects the files that are only read, apart from those at or below the `known` paths."""

    def __init__(self, code: CodeSnapshot, known: Iterable[str]) -> None:
        self._code, self._folder = code, Path.cwd()
        self._known = [self._absolute(os.path.expanduser(path)) for path in known]
        self._read: dict[str, set[tuple[str, str]]] = {}
        """Each file, with the versions of the modules that were being imported when it was read."""
        self._written: set[str] = set()
        self._counts = Counter[str]()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _add_audit_hook()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            for path, value in self._hash_read().items():
                for module in self._read[path]:
                    _read_at_import.setdefault(module, {})[path] = value

    def hashes(self) -> dict[str, str]:
        """By path, which is relative if the file is in the working directory, so that a project can be moved."""
        found = self._hash_read()
        for file in (self._code.files | self._code.late_files).values():
            found |= _read_at_import.get(_version_of(file), {})
        return found

    def note(self, path: str, flags: int) -> None:
        is_write, suffix = flags & (os.O_WRONLY | os.O_RDWR), os.path.splitext(path)[1]
        suffix = suffix if suffix[1:].isalpha() else ""  # Numbered parts, such as train.00001, count as one kind.
        if not is_write and self._counts[suffix] >= _MAX_PER_SUFFIX:
            return
        file = self._absolute(path)
        name = file.relative_to(self._folder) if file.is_relative_to(self._folder) else file
        if is_write:
            self._written.add(str(name))
        elif (importing := self._modules_being_imported()) is not None and self._is_input(file, name):
            self._counts[suffix] += str(name) not in self._read
            self._read.setdefault(str(name), set()).update(map(_version_of, importing))

    def _absolute(self, path: str) -> Path:
        return Path(os.path.normpath(self._folder / path))

    def _is_input(self, file: Path, name: Path) -> bool:
        if any(part.startswith(".") or part.endswith(_INSTALLED) for part in name.parts):
            return False
        skipped = [*self._known, *(_SYSTEM if name.is_absolute() else ())]  # A project may lie in /usr/src.
        return not any(file.is_relative_to(folder) for folder in skipped) and os.path.isfile(file)

    def _hash_read(self) -> dict[str, str]:
        return hash_files([path for path in self._read if path not in self._written])

    def _modules_being_imported(self) -> list[SourceFile] | None:
        """Those of the user's that have led to this `open`. None if it is not the user's code that opens the file."""
        importing, is_users = [], False
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module = str(frame.f_globals.get("__name__"))
            if module.startswith("runner.") and module != __name__:
                break
            label = label_of(module, frame.f_code.co_filename)
            file = self._code.files.get(label) or self._code.late_files.get(label)
            is_users = is_users or file is not None or module == "__main__"
            if file and frame.f_code.co_name == "<module>":
                importing.append(file)
        return importing if is_users else None


def _version_of(file: SourceFile) -> tuple[str, str]:
    return file.path, file.syntax_hash


@functools.cache
def _add_audit_hook() -> None:
    """A hook cannot be removed, so a process gets one, which does nothing between builds."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (watch := _current.get()):
            path, _, flags = arguments
            if not isinstance(path, int) and not (path := os.fsdecode(path)).endswith(_CODE):
                watch.note(path, flags)

    sys.addaudithook(hook)
