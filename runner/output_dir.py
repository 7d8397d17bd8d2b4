"""`${hydra:runtime.output_dir}`, which is the run's directory.

The directory follows from the config, so the config cannot hold it. It keeps the interpolation as text, and the path is
filled in when a value is handed to the user's code.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

PLACEHOLDER = "${hydra:runtime.output_dir}"

_current = ContextVar("output_dir", default=".")


@contextlib.contextmanager
def set_to(directory: str | os.PathLike[str]) -> Iterator[None]:
    token = _current.set(os.path.abspath(directory))
    try:
        yield
    finally:
        _current.reset(token)


def fill_in(text: str) -> str:
    return text.replace(PLACEHOLDER, _current.get())
