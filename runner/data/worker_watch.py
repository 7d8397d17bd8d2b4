"""Noticing a loader worker that has died, that never starts, or that hangs while the run wants to leave."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from multiprocessing.connection import Connection, wait
from typing import Any

from runner.errors import RunError

POLL_SECONDS = 0.25
STALL_SECONDS = 5.0
"""The least time that a batch gets before a run that wants to leave gives up on it."""

_wants_to_leave: ContextVar[Callable[[], object]] = ContextVar("wants_to_leave", default=lambda: False)


class WorkerFailed(RunError):
    """A batch will not come. The state of training is untouched by this."""


class WorkerStalled(WorkerFailed):
    """The run wants to leave, and has waited long enough."""


@contextlib.contextmanager
def giving_up_when(wants_to_leave: Callable[[], object]) -> Iterator[None]:
    """Without this, or while it is false, a worker may take any time."""
    token = _wants_to_leave.set(wants_to_leave)
    try:
        yield
    finally:
        _wants_to_leave.reset(token)


def start_without_torch_watch(loader: Iterable[Any]) -> Any:
    """`iter(loader)` for a DataLoader with workers, whose deaths are left for `watched` to report.

    torch's handler of SIGCHLD would raise wherever this thread is, such as halfway through an optimizer step.
    """
    from torch.utils.data._utils import signal_handling

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # A worker may die before `iter` has returned.
            signal_handling._set_SIGCHLD_handler()  # torch does this once, and other loaders need it to last.
            undo.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))
        batches: Any = iter(loader)
        if getattr(batches, "_worker_pids_set", False):
            signal_handling._remove_worker_pids(id(batches))
            batches._worker_pids_set = False
    return batches


def not_started(workers: list[Any], reports: Connection, seconds: float) -> list[Any]:
    """The workers that have neither ended nor sent their process id to `reports` in this time."""
    waiting, deadline = {worker.pid: worker for worker in workers}, time.monotonic() + seconds
    while waiting and (left := deadline - time.monotonic()) > 0:
        ready = wait([reports, *(worker.sentinel for worker in waiting.values())], left)
        reported = reports.recv() if reports in ready else None
        waiting = {pid: worker for pid, worker in waiting.items() if pid != reported and worker.sentinel not in ready}
    return list(waiting.values())


def watched(batches: Any, is_retry: bool) -> Iterator[Any]:
    """The batches of a DataLoader's iterator that has workers, and `POLL_SECONDS` as its timeout."""
    least = STALL_SECONDS * (6 if is_retry else 1)  # Giving up on a retry loses steps.
    began, longest, extra = time.monotonic(), 0.0, STALL_SECONDS  # The first batch also waits for the workers' start.
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            is_timeout = isinstance(error, RuntimeError) and str(error).startswith("DataLoader timed out")
            if not is_timeout:
                _raise_if_dead(batches._workers, error)
                raise
            waited = time.monotonic() - began
            if waited > max(least + extra, 3 * longest) and _wants_to_leave.get()():
                raise WorkerStalled(
                    f"A loader worker has given no batch for {waited:.0f} s, so it was ended. If it hangs again, "
                    "check the dataset's code and its disk, or use run.workers=0."
                ) from None
        else:
            longest, extra = max(longest, time.monotonic() - began), 0
            yield batch
            began = time.monotonic()


def _raise_if_dead(workers: list[Any], error: Exception) -> None:
    if str(error).startswith("Caught "):  # This is how torch passes on an exception in the dataset's code.
        return
    # A dying worker's connections break a moment before it has an exit status.
    ended = wait([worker.sentinel for worker in workers], timeout=1)
    for worker in workers:
        if worker.sentinel in ended:
            worker.join(1)
        if (status := worker.exitcode) is not None:
            raise WorkerFailed(f"A loader worker (process {worker.pid}) {_cause(status)}") from None


def _cause(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory. Lower run.workers, or give the job more memory."
    if status == -signal.SIGBUS:
        return "died of a bus error, most likely for lack of shared memory. Enlarge /dev/shm, or lower run.workers."
    how = f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return f"{how}. Check the dataset's code, which run.workers=0 runs in the main process."
