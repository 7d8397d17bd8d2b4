"""Handling the signals with which a terminal or a cluster asks a process to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

_handled: list[signal.Signals] = []
"""The signals that the enclosing `handling_stop_signals` blocks have taken over."""


def stop_signals() -> list[signal.Signals]:
    """Those that runner may take over. `nohup` ignores SIGHUP, and a caller such as submitit may handle SIGUSR2."""
    is_claimed = {
        signal.SIGHUP: signal.getsignal(signal.SIGHUP) == signal.SIG_IGN,
        signal.SIGUSR2: signal.getsignal(signal.SIGUSR2) != signal.SIG_DFL,
    }
    return [signum for signum in STOP_SIGNALS if signum in _handled or not is_claimed.get(signum)]


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, Any], object] | signal.Handlers) -> Iterator[None]:
    """Install `handler` for the block. On any thread but the main one, which alone gets signals, this does nothing."""
    signums = stop_signals() if threading.current_thread() is threading.main_thread() else []
    # Python reports a handler that was installed from C as None, and cannot put that one back.
    previous = {signum: signal.getsignal(signum) or signal.SIG_DFL for signum in signums}
    _handled.extend(signums)
    try:
        for signum in signums:
            signal.signal(signum, handler)
        yield
    finally:
        for signum, old_handler in previous.items():
            signal.signal(signum, old_handler)
            _handled.remove(signum)


@contextlib.contextmanager
def deferring_stop_signals(on_signal: Callable[[int], object]) -> Iterator[None]:
    """Call `on_signal` instead of stopping, so that the block can save first. A further Ctrl-C stops it as usual."""
    ctrl_c_handler = signal.getsignal(signal.SIGINT) or signal.SIG_DFL

    def handler(signum: int, _: Any) -> None:
        signal.signal(signal.SIGINT, ctrl_c_handler)
        on_signal(signum)

    with handling_stop_signals(handler):
        yield
