"""Letting a run see what the user's code does while it is imported, which happens only once in a process."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

Watcher: TypeAlias = Callable[[str], contextlib.AbstractContextManager[object]]
"""Gives, for a file's label, the context in which that file's code is run."""

_watchers = ContextVar[tuple[Watcher, ...]]("watchers", default=())


@contextlib.contextmanager
def watching_imports(watcher: Watcher) -> Iterator[None]:
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


@contextlib.contextmanager
def watched_import(label: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for watcher in _watchers.get():
            stack.enter_context(watcher(label))
        yield
