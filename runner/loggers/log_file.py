"""A file that a logger appends to."""

import contextlib
import io
from pathlib import Path

from runner import atomic
from runner.errors import explain_write_errors


class LogFile:
    """It has no buffer of its own, so readers see each write at once, and a forked worker cannot repeat one."""

    def __init__(self, path: Path, mode: str) -> None:
        self.path = path
        with explain_write_errors(path):
            self._file = io.FileIO(path, mode)

    def write(self, data: bytes) -> None:
        with explain_write_errors(self.path):
            while data:
                data = data[self._file.write(data) :]

    def size(self) -> int:
        return self._file.tell()

    def sync(self) -> None:
        for path in (self.path, self.path.parent):
            # A log that someone deleted is no reason to lose the checkpoint. The next resume reports it.
            with explain_write_errors(path), contextlib.suppress(FileNotFoundError):
                atomic.sync(path)

    def close(self) -> None:
        with explain_write_errors(self.path):
            self._file.close()
