"""Reading batches on the host, in this process or in workers, with the same result."""

import ctypes
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from runner.data.schema import Split, as_tensor
from runner.data.worker_watch import POLL_SECONDS, WorkerFailed, not_started, start_without_torch_watch, watched
from runner.errors import RunError, UsageError
from runner.signals import STOP_SIGNALS
from runner.state.rng import fork_rng, seed_host
from runner.task import Batch

log = logging.getLogger(__name__)

RANDOM_BITS = "__bits__"
"""The key under which a batch's random bits travel with it to the device."""
START_SECONDS = 5.0
"""How long forked workers get to start, before others take over."""

_PREFETCH = 2
"""The requests that each worker is given ahead."""
_PR_SET_PDEATHSIG = 1


class BatchRequest(NamedTuple):
    """The row numbers of one batch, and the random bits of each row."""

    rows: np.ndarray
    bits: np.ndarray


def collate(split: Split, examples: list[Any]) -> Batch:
    batch = (split.collate or default_collate)(examples)
    if not isinstance(batch, Mapping):
        raise UsageError(f"A batch must be a dict of columns, but collating gave a {type(batch).__name__}.")
    return dict(batch)


class BatchReader(Dataset):
    """Turns a request into a batch. The generators are seeded for each row, so it does not matter who reads it."""

    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, request: BatchRequest) -> Any:
        try:
            return self._batch(request) | {RANDOM_BITS: torch.from_numpy(request.bits.copy())}
        except (UsageError, RunError) as error:
            return error  # If it were raised, torch would bury the message in a worker's traceback.

    def _batch(self, request: BatchRequest) -> Batch:
        source = self.split.rows
        if isinstance(source, Mapping):
            return {key: as_tensor(column[request.rows]) for key, column in source.items()}
        with fork_rng():
            examples = []
            for row, bits in zip(request.rows.tolist(), request.bits.tolist(), strict=True):
                seed_host(bits)
                examples.append(source[row])
            return collate(self.split, examples)


def _init_worker(_: int) -> None:
    gc.freeze()  # The parent's garbage may hold CUDA objects, and freeing one here would abort the worker.
    # A terminal or a cluster signals the whole process group; the main process alone decides when to stop.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _init_and_report(reports: Connection, worker_id: int) -> None:
    try:
        _init_worker(worker_id)
    finally:
        reports.send(os.getpid())  # torch passes an error on with the first batch.


def _die_with_parent() -> None:
    """For systems without prctl, and for a parent that was killed before this worker could call it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_method() -> str | None:
    """Fork on Linux, unless the program has chosen another method than Python's default.

    From Python 3.14 that default is a fork server. Its workers import torch anew, and need a dataset that pickles.
    """
    default = multiprocessing.get_all_start_methods()[0]
    chosen = multiprocessing.get_start_method(allow_none=True)
    return "fork" if sys.platform == "linux" and chosen in (None, default) else chosen


def _identity(batch: Any) -> Any:
    return batch


def _start(split: Split, requests: Iterable[BatchRequest], workers: int, pin: bool, init: Callable[[int], None]) -> Any:
    loader = DataLoader(
        BatchReader(split),
        batch_size=None,
        sampler=requests,
        collate_fn=_identity,
        num_workers=workers,
        pin_memory=pin,
        timeout=POLL_SECONDS if workers else 0,
        prefetch_factor=_PREFETCH if workers else None,
        worker_init_fn=init,
        multiprocessing_context=_start_method() if workers else None,
        generator=torch.Generator(),  # Without one, starting the loader draws from the training RNG.
    )
    # Workers inherit the blocked signals, so none can kill them before `_init_worker` runs.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if workers else ())
    try:
        return start_without_torch_watch(loader) if workers else iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_forked(split: Split, requests: Iterable[BatchRequest], workers: int, pin: bool) -> Any:
    """As `_start`, but if a worker hangs before it has run any of the dataset's code, all are started once more.

    A lock that another thread holds during a fork stays locked in the child. Before Python 3.11.8 that can happen to
    the interpreter's own list of threads, which gloo's threads lock just after a collective (CPython's gh-112275).
    """
    requests = iter(requests)
    first = list(itertools.islice(requests, _PREFETCH * workers))  # A loader takes these as it starts.
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        init = functools.partial(_init_and_report, writer)
        batches = _start(split, itertools.chain(first, requests), workers, pin, init)
        try:
            hung = not_started(batches._workers, reader, START_SECONDS)
        except KeyboardInterrupt:
            _shut_down(batches)
            raise
    if hung:
        log.warning(
            "A loader worker (process %d) did not start within %.0f s. New ones take over.", hung[0].pid, START_SECONDS
        )
        for worker in hung:
            worker.kill()
        _shut_down(batches)
        # The machine may only be slow, so these have no limit.
        batches = _start(split, itertools.chain(first, requests), workers, pin, _init_worker)
    first.clear()  # The loader has taken them, and each is a view that keeps its whole epoch's order in memory.
    return batches


def _shut_down(batches: Any) -> None:
    # torch has no public call that ends the workers while a traceback still refers to their iterator.
    shut_down: Callable[[], None] | None = getattr(batches, "_shutdown_workers", None)
    if shut_down:
        shut_down()
        for worker in getattr(batches, "_workers", ()):
            worker.kill()  # One that is stuck in a dataset's code has ignored torch's SIGTERM.
            worker.join()


def read_batches(
    split: Split, requests: Iterable[BatchRequest], workers: int, pin: bool, is_retry: bool = False
) -> Generator[Batch, None, None]:
    """One batch for each request, in order. Closing the iterator ends the workers."""
    if workers and _start_method() == "fork":
        batches = _start_forked(split, requests, workers, pin)
    else:
        batches = _start(split, requests, workers, pin, _init_worker)
    try:
        for batch in watched(batches, is_retry) if workers else batches:
            if isinstance(batch, Exception):
                raise batch
            yield batch
    except WorkerFailed:
        for worker in getattr(batches, "_workers", ()):
            worker.kill()  # torch would wait ten seconds for each that hangs, and the run has yet to save.
        raise
    finally:
        _shut_down(batches)
