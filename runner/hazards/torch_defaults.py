"""Undoing what a constructor or a callback sets for all of torch, so that the next trial of a sweep starts as it would
alone. What an import has set stays, because the next trial does not import again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.import_watch import watching_imports

_DEFAULTS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomalies": (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
    "mkldnn": (lambda: torch.backends.mkldnn.enabled, lambda value: setattr(torch.backends.mkldnn, "enabled", value)),
}
"""How to get and to set each."""


@contextlib.contextmanager
def restoring_torch_defaults() -> Iterator[None]:
    wanted = _read()

    @contextlib.contextmanager
    def keep_changes(_: str | None) -> Iterator[None]:
        before = _read()
        yield
        wanted.update(_read().items() - before.items())

    try:
        with watching_imports(keep_changes):
            yield
    finally:
        for name, value in wanted.items() - _read().items():
            _DEFAULTS[name][1](value)


def _read() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _DEFAULTS.items()}
