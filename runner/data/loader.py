"""The loader: batches on the device, from any step on, whatever the placement, workers and ranks."""

import contextlib
import functools
import itertools
import logging
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from runner.data.devices import move_to_device
from runner.data.feeds import DeviceFeed, HostFeed, ReadPlan, StreamFeed, is_in_memory, is_stream
from runner.data.order import BatchPartition, row_bits
from runner.data.sampler import BatchBlock, Sampler, Sequential, Shuffle
from runner.data.schema import Split
from runner.data.workers import RANDOM_BITS, collate
from runner.distributed.world import cores_per_rank, usable_cores
from runner.errors import UsageError, suggest
from runner.seeds import derive_seed
from runner.state.rng import fork_rng, seed_host
from runner.task import Batch

log = logging.getLogger(__name__)

_PLACEMENTS = ("auto", "device", "host")
_MAX_PRELOADED_BYTES = 2**28
"""Columns on disk are read into the host's memory up to this size."""


class StepBatch(NamedTuple):
    """This rank's part of one step's batch."""

    micro_batches: list[tuple[Batch, int]]
    """Each with the number of its rows that count. They are staged: on the device, but not yet gathered by index or
    transformed, which `Loader.finish` does."""
    rows: int
    """The rows of the whole step, over all ranks."""


class Loader:
    """Batches of `data`: a dict of equally long arrays, a map-style dataset of dicts, or a stateful iterable one.

    The order is a function of the seed and the epoch, so only an iterable dataset has state to save.
    With `placement="auto"`, columns that fit stay on the device and are batched by index.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        device: torch.device | str = "cpu",
        shuffle: bool = True,
        seed: int = 0,
        workers: int | Literal["auto"] = "auto",
        placement: Literal["auto", "device", "host"] = "auto",
        sharing: BatchPartition | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        if batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, but is {batch_size}.")
        if placement not in _PLACEMENTS:
            log.warning("placement=%r is taken as 'auto'. %s", placement, suggest(placement, _PLACEMENTS))
        self.split = data if isinstance(data, Split) else Split(data)
        self.batch_size, self.device, self.shuffle, self.seed = batch_size, torch.device(device), shuffle, seed
        self.sharing = sharing or BatchPartition()
        """How a batch is divided among ranks and micro-batches. The name is release 1's public one, so it stays."""
        self.waited = 0.0
        """Seconds spent waiting for batches so far."""
        self.rows_served = 0
        """The rows of all steps so far, over all ranks."""
        source = self.split.rows
        self.rows = self.split.count_rows()
        self.sampler = sampler or (Shuffle if shuffle else Sequential)(self.rows or 0, batch_size, seed)
        self.workers = 0
        self._feed: DeviceFeed | HostFeed | StreamFeed
        if is_stream(source):
            self._feed = StreamFeed(source)
        elif placement != "host" and _fits_on_device(source, self.device, forced=placement == "device"):
            self._feed = DeviceFeed(self.split, self.device)
        else:
            self.workers = _auto_workers(source, self.device) if workers == "auto" else workers
            self._feed = HostFeed(self.split, self.device, self.workers)

    @property
    def placement(self) -> str:
        return {DeviceFeed: "device", HostFeed: "host", StreamFeed: "stream"}[type(self._feed)]

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a stream that does not tell its length."""
        return None if self.rows is None else self.sampler.steps_per_epoch

    def starting_at(self, step: int, stop: int | None = None) -> Iterator[Batch]:
        """The batches that follow `step` finished ones, across epochs, until `stop` are done or for ever."""
        with contextlib.closing(self.step_batches(step, stop)) as batches:
            yield from (self.finish(staged) for batch in batches for staged, rows in batch.micro_batches if rows)

    def __iter__(self) -> Iterator[Batch]:
        """The first epoch."""
        return (batch for _, batch, _ in self.one_pass())

    def step_batches(self, step: int, stop: int | None = None) -> Generator[StepBatch, None, None]:
        """As `starting_at`, but with each step's micro-batches kept together and not yet finished."""
        steps = itertools.count(step) if stop is None else range(step, stop)
        if isinstance(self._feed, StreamFeed):
            spans = self.sharing.micro_batches(self.batch_size)
            for current in steps:
                staged = self._from_stream(self._feed, current, [span[:2] for span in spans], repeat=True)
                self.rows_served += self.batch_size
                yield StepBatch([(batch, span[2]) for batch, span in zip(staged, spans, strict=True)], self.batch_size)
            return
        if not self.rows:
            raise UsageError("There are no rows to make batches of.")
        spans_of = functools.cache(self.sharing.micro_batches)
        sizes: deque[int] = deque()  # The feed reads ahead, so planned batches' sizes queue up here.

        def plan(block: BatchBlock) -> ReadPlan:
            sizes.extend(block.sizes)
            spans = [(at + a, at + b) for at, end in block.bounds() for a, b, _ in spans_of(end - at)]
            return ReadPlan(block.rows, block.bits, spans)

        with contextlib.closing(self._feed.stage(map(plan, self._blocks(step, stop)))) as feed:
            for _ in steps:
                began = time.perf_counter()
                first, size = next(feed), sizes.popleft()
                parts = [(next(feed) if at else first, span[2]) for at, span in enumerate(spans_of(size))]
                self.waited += time.perf_counter() - began
                self.rows_served += size
                yield StepBatch(parts, size)

    updates = step_batches  # Release 1's name.

    def one_pass(self) -> Generator[tuple[int, Batch, int], None, None]:
        """For evaluation: every row once. Ranks take whole batches in turn; each comes with its position and rows."""
        rank, world_size = self.sharing.rank, self.sharing.world_size
        if isinstance(self._feed, StreamFeed):
            self._feed.rewind()
            for position in itertools.count():
                batches = self._from_stream(self._feed, position, [(0, self.batch_size)], repeat=False)
                if not batches:
                    return
                if position % world_size == rank:
                    yield position, self.finish(batches[0]), len(batches[0][RANDOM_BITS])
        assert not isinstance(self._feed, StreamFeed)
        own: deque[tuple[int, int]] = deque()

        def plans() -> Iterator[ReadPlan]:
            position = 0
            for block in self._blocks(0, self.steps_per_epoch):
                mine = slice((rank - position) % world_size, None, world_size)
                own.extend(list(enumerate(block.sizes, position))[mine])
                position += len(block.sizes)
                yield ReadPlan(block.rows, block.bits, block.bounds()[mine])

        # A run cannot be saved halfway through a validation, so a failed worker must not end one.
        with contextlib.closing(self._feed.stage(plans(), retry=True)) as feed:
            for staged in feed:
                position, rows = own.popleft()
                yield position, self.finish(staged), rows

    def finish(self, staged: Batch) -> Batch:
        """Gather and transform a staged micro-batch. This runs on the device alone, so a CUDA graph can hold it."""
        if isinstance(self._feed, DeviceFeed):
            batch = self._feed.gather(staged)
        else:
            batch = {key: column for key, column in staged.items() if key != RANDOM_BITS}
        return self.split.transform(batch, staged[RANDOM_BITS]) if self.split.transform else batch

    def state_dict(self) -> Any:
        return self._feed.dataset.state_dict() if isinstance(self._feed, StreamFeed) else None

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._feed, StreamFeed):
            self._feed.dataset.load_state_dict(state)
            self._feed.examples = None

    def _blocks(self, step: int, stop: int | None) -> Iterator[BatchBlock]:
        per_epoch = self.sampler.steps_per_epoch
        while stop is None or step < stop:
            epoch, first = divmod(step, per_epoch)
            last = per_epoch if stop is None else min(per_epoch, first + stop - step)
            yield from self.sampler.blocks(epoch, first, last)
            step += last - first

    def _from_stream(self, stream: StreamFeed, step: int, spans: list[tuple[int, int]], repeat: bool) -> list[Batch]:
        """Every rank reads the whole step's examples and keeps its own, so the stream's state suits any world size."""
        began = time.perf_counter()
        bits = torch.from_numpy(row_bits(np.arange(self.batch_size), self.seed, step))
        with fork_rng():
            seed_host(derive_seed(self.seed, "stream", step))
            examples = stream.take(self.batch_size, repeat=repeat)
            bits = bits[: len(examples)]
            staged = [collate(self.split, examples[a:b]) | {RANDOM_BITS: bits[a:b]} for a, b in spans if examples]
        self.waited += time.perf_counter() - began
        return move_to_device(staged, self.device, non_blocking=self.device.type == "cuda")


def _fits_on_device(source: Any, device: torch.device, forced: bool) -> bool:
    if not isinstance(source, Mapping):
        return False
    columns = list(source.values())
    if any(isinstance(column, np.ndarray) and column.dtype.kind in "OUS" for column in columns):
        return False
    if forced:
        return True
    size = sum(column.nbytes for column in columns)
    if device.type == "cuda":
        return size <= torch.cuda.mem_get_info(device)[0] // 3  # The rest is for the model and its activations.
    return size <= _MAX_PRELOADED_BYTES or (device.type == "cpu" and all(map(is_in_memory, columns)))


def _auto_workers(source: Any, device: torch.device) -> int:
    if isinstance(source, Mapping) and all(map(is_in_memory, source.values())):
        return 0  # Indexing an array costs less than sending the result to another process.
    if sys.platform != "linux":
        return 0  # Workers are spawned there: each imports torch, for each validation, and the dataset must pickle.
    cores = cores_per_rank(usable_cores())
    return min(8, cores // 4 if device.type == "cpu" else cores - 1)
