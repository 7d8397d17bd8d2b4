"""One version of one of the user's files, and the loader that imports that version whatever the disk holds now."""

import importlib.util
import linecache
import zlib
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.user_code.discovery import module_of
from runner.user_code.import_watch import watched_import


@dataclass(frozen=True)
class SourceFile:
    label: str
    """Its path from the folder that is on `sys.path`, such as models/net.py."""
    path: str
    source: bytes | None
    """None for a compiled module, and for one whose file was edited after the user's program had imported it."""
    byte_hash: str
    syntax_hash: str
    imports: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return module_of(self.label)

    @property
    def is_package(self) -> bool:
        return self.label.endswith("/__init__.py")


class SourceLoader(SourceFileLoader):
    def __init__(self, file: SourceFile, path: str, cache_bytecode: bool) -> None:
        super().__init__(file.module, path)
        self.file, self.source, self.cache_bytecode = file, file.source or b"", cache_bytecode

    def get_data(self, path: str) -> bytes:
        return self.source if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, Any]:
        """Cached bytecode is valid for one mtime and size. A checksum in place of the mtime ties it to this source."""
        if not self.cache_bytecode:
            raise OSError  # importlib then neither reads nor writes __pycache__.
        return {"mtime": zlib.crc32(self.source), "size": len(self.source)}

    def exec_module(self, module: ModuleType) -> None:
        if read_if_there(self.path) != self.source:  # Tracebacks, TorchScript and Triton read source from linecache.
            lines = importlib.util.decode_source(self.source).splitlines(keepends=True)
            linecache.cache[self.path] = len(self.source), None, lines, self.path
        with watched_import(self.file.label):
            super().exec_module(module)


def read_if_there(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None
