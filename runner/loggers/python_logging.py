"""Python's `logging` during an attempt: run.log, and the messages of the user's own loggers."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.errors import RunError, UsageError, explain_write_errors

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class _RunLogHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Say nothing. If the disk is full, the next checkpoint or line of metrics reports it."""


class _Forwarder(logging.Handler):
    """On the root logger, it hands other loggers' records to runner's handlers. Of a library's, it takes warnings."""

    def __init__(self, verbose: Sequence[str]) -> None:
        super().__init__()
        self.named = tuple(f"{name}." for name in verbose if name)

    def emit(self, record: logging.LogRecord) -> None:
        is_library = not _LIBRARY_FOLDERS.isdisjoint(record.pathname.split(os.sep))
        is_wanted = record.levelno >= logging.WARNING or not is_library or f"{record.name}.".startswith(self.named)
        if is_wanted and not is_from_runner(record):
            for handler in logging.getLogger("runner").handlers:
                is_repeated = not isinstance(handler, logging.FileHandler) and _has_own_console(record)
                if max(record.levelno, logging.INFO) >= handler.level and not is_repeated:
                    handler.handle(record)


def _has_own_console(record: logging.LogRecord) -> bool:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger and not any(type(handler) is logging.StreamHandler for handler in logger.handlers):
        logger = logger.parent
    return logger is not None


def is_from_runner(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] == "runner"


@contextlib.contextmanager
def logging_to(path: Path, verbose: Sequence[str] = ()) -> Iterator[None]:
    """`verbose` names the loggers whose debug messages count. The root's name is empty."""
    logger, root = logging.getLogger("runner"), logging.getLogger()
    levels = {logger: logger.level or logging.INFO}
    if logger.handlers:  # The console is runner's. A program that has set up logging itself keeps its levels.
        levels[root] = min(root.level, logging.INFO)
    levels |= {logging.getLogger(name): logging.DEBUG for name in verbose}
    with explain_write_errors(path):
        handler = _RunLogHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with contextlib.ExitStack() as undo:
        undo.callback(_close, handler)
        for owner, added in (logger, handler), (root, _Forwarder(verbose)):
            owner.addHandler(added)
            undo.callback(owner.removeHandler, added)
        for owner, level in levels.items():
            undo.callback(owner.setLevel, owner.level)
            owner.setLevel(level)
        try:
            yield
        except Exception as error:
            trace = None if isinstance(error, UsageError | RunError) else (type(error), error, error.__traceback__)
            handler.handle(logger.makeRecord(logger.name, logging.ERROR, "", 0, "%s", (error,), trace))
            raise


def _close(handler: logging.Handler) -> None:
    with contextlib.suppress(OSError):
        handler.close()


@contextlib.contextmanager
def logging_only_errors() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
