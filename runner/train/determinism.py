"""Going on when an operation has no deterministic kernel."""

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

log = logging.getLogger(__name__)
T = TypeVar("T")

_NO_KERNEL = "(.*?) does not have a deterministic implementation"


@contextlib.contextmanager
def logging_nondeterministic_ops() -> Iterator[None]:
    """Turn torch's warnings about such operations into one log line for each."""
    show_other_warning, logged = warnings.showwarning, set()

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not (op := re.match(_NO_KERNEL, str(message))):
            show_other_warning(message, *args, **kwargs)
        elif op[1] not in logged:
            logged.add(op[1])
            log.warning("%s has no deterministic kernel. The run goes on, but a rerun may differ in its bits.", op[1])

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        warnings.filterwarnings("always", _NO_KERNEL)
        yield


class DeterminismFallback:
    """Calls a function in torch's strict mode. Once that raises, it repeats the call, and only warns from then on.

    The strict mode comes first because, with warnings alone, CUDA's attention keeps its non-deterministic backward.
    """

    def __init__(self) -> None:
        self.fell_back = False

    def __call__(self, function: Callable[..., T], *args: Any) -> T:
        if not self.fell_back:
            torch.set_deterministic_debug_mode("error")
            try:
                return function(*args)
            except RuntimeError as error:
                if not re.match(_NO_KERNEL, str(error)):
                    raise
                self.fell_back = True
            finally:
                torch.set_deterministic_debug_mode("warn")
        return function(*args)
