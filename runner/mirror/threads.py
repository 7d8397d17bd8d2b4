"""Several requests at once."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 8


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """An executor would do, but Python joins its threads at exit, and so would wait for a request that hangs."""
    pending = list(enumerate(items))[::-1]
    results: list[Any] = [None] * len(pending)
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                index, item = pending.pop()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=work, name="mirror", daemon=True) for _ in range(min(THREADS, len(pending)))]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    except BaseException as interruption:
        errors.append(interruption)
    if errors:
        raise errors[0]
    return results
