"""Proof that a run used a CUDA graph. One that cannot capture its step trains eagerly, with the same result."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch


@contextlib.contextmanager
def counting_replays() -> Iterator[SimpleNamespace]:
    """Yields an object whose `count` is the replays so far of the graphs captured in this block."""
    replays, replay = SimpleNamespace(count=0), torch.cuda.CUDAGraph.replay

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        replays.count += 1
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        yield replays
