"""Handling the signals with which a terminal or a cluster asks a process to stop."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

_YIELDED_SIGNALS = (signal.SIGUSR2, signal.SIGHUP)
"""These are left to whoever else wants them, such as `nohup`, submitit or the user's code."""

_Handler = Callable[[int, Any], object] | signal.Handlers

_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_own_dispositions: dict[int, object] = {}


def _disposition(signum: int) -> object:
    """Python does not know of a handler that was later installed from C, as `faulthandler.register` does."""
    return signal.getsignal(signum), _c_handler(signum)


def stop_signals() -> list[signal.Signals]:
    """Those that runner may take over."""
    return [
        signum
        for signum in STOP_SIGNALS
        if signum not in _YIELDED_SIGNALS
        or _disposition(signum) in ((signal.SIG_DFL, None), _own_dispositions.get(signum))
    ]


def set_handler(signum: int, handler: _Handler) -> Any:
    """`signal.signal`, for a handler of runner's own, which a `handling_stop_signals` block may replace."""
    previous = signal.signal(signum, handler)
    _own_dispositions[signum] = _disposition(signum)
    return previous


@contextlib.contextmanager
def handling_stop_signals(handler: _Handler) -> Iterator[None]:
    """Install `handler` for the block. On any thread but the main one, which alone gets signals, this does nothing."""
    signums = stop_signals() if threading.current_thread() is threading.main_thread() else []
    # Python reports a handler that was installed from C as None, and cannot put that one back.
    previous: dict[int, Any] = {signum: signal.getsignal(signum) or signal.SIG_DFL for signum in signums}
    try:
        for signum in signums:
            set_handler(signum, handler)
        yield
    finally:
        for signum in set(signums) & set(stop_signals()):  # The user's code may have taken one since.
            set_handler(signum, previous[signum])


@contextlib.contextmanager
def deferring_stop_signals(on_signal: Callable[[int], object]) -> Iterator[None]:
    """Call `on_signal` instead of stopping, so that the block can save first. A further Ctrl-C stops it as usual."""
    ctrl_c_handler = signal.getsignal(signal.SIGINT) or signal.SIG_DFL

    def handler(signum: int, _: Any) -> None:
        signal.signal(signal.SIGINT, ctrl_c_handler)
        on_signal(signum)

    with handling_stop_signals(handler):
        yield
