"""Watching the file system, and making it fail."""

import io
import os
from pathlib import Path
from types import SimpleNamespace

from runner.loggers import log_file
from runner.state import manifest, weights


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def intercept(patch, before):
    """Call `before(name, target)` ahead of every operation that changes the file system.

    A write is cut in two at that point, as a full disk or a kill would cut it.
    """

    def wrap(name, real):
        return lambda target, *args, **options: (before(name, target), real(target, *args, **options))[1]

    def in_halves(write, data, target):
        count = write(data[: len(data) // 2])
        before("write", target)
        return count + write(data[len(data) // 2 :])

    class File(io.FileIO):
        def write(self, data):
            return in_halves(super().write, data, self.name)

        def writelines(self, chunks):
            self.write(b"".join(chunks))

    def write_text(path, text, encoding):
        with File(path, "w") as file:
            file.write(text.encode(encoding))

    for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir", "truncate"):
        patch.setattr(os, name, wrap(name, getattr(os, name)))
    for module in (manifest, weights):
        patch.setattr(module, "open", lambda path, mode, **_: File(path, mode), raising=False)
    patch.setattr(Path, "write_text", write_text)
    patch.setattr(log_file, "io", SimpleNamespace(FileIO=File))
