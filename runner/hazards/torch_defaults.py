"""Undoing what the user's constructors and callbacks set for all of torch, so that the next trial starts as if alone.

What an import has set must stay, because the next trial does not import again. So must a setting that the user's code
never names, since a library may have made it while it was imported.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.rundir.version_recorder import sources_of
from runner.user_code.import_watch import watching_imports
from runner.user_code.snapshot import CodeSnapshot

_DEFAULTS: dict[bytes, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    b"set_default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    b"set_grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
    b"set_detect_anomaly": (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
    b"mkldnn": (lambda: torch.backends.mkldnn.enabled, lambda value: setattr(torch.backends.mkldnn, "enabled", value)),
}
"""How to get and to set each. The user's sources are searched for its key, to tell whether they may have set it."""


@contextlib.contextmanager
def restoring_torch_defaults(code: CodeSnapshot) -> Iterator[None]:
    wanted = _read()

    @contextlib.contextmanager
    def keep_changes(_: str) -> Iterator[None]:
        before = _read()
        yield
        wanted.update({word: value for word, value in _read().items() if value != before[word]})

    try:
        with watching_imports(keep_changes):
            yield
    finally:
        for word, value in _read().items():
            if value != wanted[word] and any(word in source for source in sources_of(code).values()):
                _DEFAULTS[word][1](wanted[word])


def _read() -> dict[bytes, Any]:
    return {word: get() for word, (get, _) in _DEFAULTS.items()}
