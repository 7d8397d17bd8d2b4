"""The three ways in which rows reach the device: they live there, are read on the host, or come from a stream.

A feed *stages* a batch: it does the host's part of the work. `Loader.finish` does the rest on the device.
"""

import contextlib
import copy
import itertools
import logging
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from runner.data.devices import map_movable, move_to_device
from runner.data.schema import Split
from runner.data.worker_watch import WorkerFailed
from runner.data.workers import RANDOM_BITS, BatchRequest, read_batches
from runner.errors import UsageError
from runner.task import Batch

log = logging.getLogger(__name__)

_UPLOAD_BYTES = 2**26


class ReadPlan(NamedTuple):
    """Row numbers in their order, their random bits, and the spans of them to be read as batches."""

    rows: np.ndarray
    bits: np.ndarray
    spans: list[tuple[int, int]]


def is_in_memory(column: Any) -> bool:
    return isinstance(column, torch.Tensor | np.ndarray) and not isinstance(column, np.memmap)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def _upload(column: Any, device: torch.device) -> torch.Tensor:
    def tensor(array: Any) -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):  # The array may be read-only; nothing writes to it.
            return torch.as_tensor(array)

    if is_in_memory(column):
        return tensor(column).to(device).contiguous()
    rows = column.shape[0]
    chunk = max(1, _UPLOAD_BYTES * rows // max(1, column.nbytes))
    full = torch.empty(tuple(column.shape), dtype=tensor(column[np.arange(1)]).dtype, device=device)
    for start in range(0, rows, chunk):
        full[start : start + chunk] = tensor(column[np.arange(start, min(start + chunk, rows))])
    return full


class DeviceFeed:
    """Columns that live on the device. All that a step needs from the host is a view of the order."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.device = device
        self.columns = {key: _upload(column, device) for key, column in split.rows.items()}
        self.needs_bits = split.transform is not None

    def stage(self, plans: Iterable[ReadPlan], *, retry: bool = False) -> Generator[Batch, None, None]:
        for plan in plans:
            rows = self._send(plan.rows)
            if self.needs_bits:
                bits = self._send(plan.bits)
                yield from ({"rows": rows[start:end], RANDOM_BITS: bits[start:end]} for start, end in plan.spans)
            else:
                yield from ({"rows": rows[start:end]} for start, end in plan.spans)

    def _send(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":  # A plain copy would wait for all the steps that are queued.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def gather(self, staged: Batch) -> Batch:
        rows = staged["rows"]
        return {key: column.index_select(0, rows) for key, column in self.columns.items()}


class HostFeed:
    """Rows that are read on the host, by workers if there are any, and copied one batch ahead of their use."""

    def __init__(self, split: Split, device: torch.device, workers: int) -> None:
        self.split, self.device, self.workers = split, device, workers
        # Freeing a batch that has crossed streams calls CUDA, which aborts the process after a device-side assert.
        # An error closes the generators, so the feed holds the last batch, both pinned and on the device.
        self._last_copy: tuple[Batch, Batch] | None = None

    def stage(self, plans: Iterable[ReadPlan], *, retry: bool = False) -> Generator[Batch, None, None]:
        """With `retry`, new workers take over once from those that fail."""
        cuda, read = self.device.type == "cuda", _read_with_retry if retry else read_batches
        requests = (BatchRequest(plan.rows[a:b], plan.bits[a:b]) for plan in plans for a, b in plan.spans)
        with contextlib.closing(read(self.split, requests, self.workers, pin=cuda)) as batches:
            if cuda:
                for pinned, batch in _prefetch_to_device(batches, self.device):
                    self._last_copy = pinned, batch
                    yield batch
                self._last_copy = None
            else:
                yield from (move_to_device(batch, self.device) for batch in batches)


def _read_with_retry(
    split: Split, requests: Iterable[BatchRequest], workers: int, pin: bool
) -> Generator[Batch, None, None]:
    requests = iter(requests)
    unanswered: deque[BatchRequest] = deque()

    def noted() -> Iterator[BatchRequest]:
        for request in requests:
            unanswered.append(request)
            yield request

    try:
        with contextlib.closing(read_batches(split, noted(), workers, pin)) as batches:
            for batch in batches:
                unanswered.popleft()
                yield batch
        return
    except WorkerFailed as failure:
        log.warning("%s New workers go on with the evaluation.", failure)
    yield from read_batches(split, itertools.chain(unanswered, requests), workers, pin, is_retry=True)


def _prefetch_to_device(batches: Iterable[Batch], device: torch.device) -> Iterator[tuple[Batch, Batch]]:
    """Each pinned batch with its copy, made on a stream of its own while the device works on the batch before it."""
    copies = torch.cuda.Stream(device)

    def send(item: Any) -> Any:
        # Memory that crosses streams must be reported to the allocator, and what another object holds is unknown.
        if not isinstance(item, torch.Tensor) or item.layout is not torch.strided:
            return move_to_device(item, device, non_blocking=True)
        with torch.cuda.stream(copies):
            tensor = item.to(device, non_blocking=True)
        tensor.record_stream(current)
        return tensor

    for pinned in batches:
        current = torch.cuda.current_stream(device)
        batch = map_movable(send, pinned)
        # The host runs ahead of the device, so this wait is queued behind steps that the copy overlaps.
        current.wait_stream(copies)
        yield pinned, batch


class StreamFeed:
    """An iterable dataset, read in this process and never ahead, so that its state is that of the last step."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.start = copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
        self.examples: Iterator[Any] | None = None

    def take(self, rows: int, *, repeat: bool) -> list[Any]:
        """The next examples. At the stream's end there are fewer, unless it is to `repeat`."""
        taken = self._next(rows)
        while repeat and len(taken) < rows:
            self.examples = None
            more = self._next(rows - len(taken))
            if not more:  # This dataset does not go back to its start by itself.
                self.rewind()
                more = self._next(rows - len(taken))
            if not more:
                raise UsageError(f"The iterable dataset {type(self.dataset).__name__} gives no examples.")
            taken += more
        return taken

    def _next(self, rows: int) -> list[Any]:
        if self.examples is None:
            self.examples = iter(self.dataset)
        return list(itertools.islice(self.examples, rows))

    def rewind(self) -> None:
        self.examples = None
        if self.start is not None:
            self.dataset.load_state_dict(copy.deepcopy(self.start))
