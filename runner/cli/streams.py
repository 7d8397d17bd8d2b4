"""Keeping a run alive when its terminal closes, or when it is started without one of its standard streams."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

_READER_IS_GONE = (errno.EIO, errno.EPIPE, errno.EBADF, errno.ENXIO, errno.ECONNRESET)


def open_missing_streams() -> None:
    """After `2>&-`, the next file to be opened would get descriptor 2, and with it whatever a library prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115


@contextlib.contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Within the block, printing to a closed terminal or pipe is no error, whether runner does it or a user's code."""
    open_missing_streams()
    with contextlib.ExitStack() as undo:
        for stream, original, redirect in (
            (sys.stdout, sys.__stdout__, contextlib.redirect_stdout),
            (sys.stderr, sys.__stderr__, contextlib.redirect_stderr),
        ):
            if original is not None and stream is original:  # A notebook's stream, say, is best left alone.
                undo.callback(undo.enter_context(redirect(_Stream(original))).flush)  # type: ignore[type-var]
        yield


class _Stream:
    """A standard stream that goes to /dev/null from the moment at which nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_when_unread():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._discarding_when_unread():
            self._stream.flush()

    @contextlib.contextmanager
    def _discarding_when_unread(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())
