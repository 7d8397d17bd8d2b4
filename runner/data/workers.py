"""Reading batches on the host, in this process or in workers, with the same result."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from runner.data.schema import Split, as_tensor
from runner.data.worker_watch import POLL_SECONDS, WorkerFailed, watched
from runner.errors import RunError, UsageError
from runner.signals import STOP_SIGNALS
from runner.state.rng import fork_rng, seed_host
from runner.task import Batch

RANDOM_BITS = "__bits__"
"""The key under which a batch's random bits travel with it to the device."""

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


def read_batches(
    split: Split, requests: Iterable[BatchRequest], workers: int, pin: bool, is_retry: bool = False
) -> Generator[Batch, None, None]:
    """One batch for each request, in order. Closing the iterator ends the workers."""
    loader = DataLoader(
        BatchReader(split),
        batch_size=None,
        sampler=requests,
        collate_fn=_identity,
        num_workers=workers,
        pin_memory=pin,
        timeout=POLL_SECONDS if workers else 0,
        worker_init_fn=_init_worker,
        multiprocessing_context=_start_method() if workers else None,
        generator=torch.Generator(),  # Without one, starting the loader draws from the training RNG.
    )
    # Workers inherit the blocked signals, so none can kill them before `_init_worker` runs.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if workers else ())
    try:
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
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
        # torch has no public call that ends the workers while a traceback still refers to their iterator.
        shut_down: Callable[[], None] | None = getattr(batches, "_shutdown_workers", None)
        if shut_down:
            shut_down()
            for worker in getattr(batches, "_workers", ()):
                worker.kill()  # One that is stuck in a dataset's code has ignored torch's SIGTERM.
                worker.join()
