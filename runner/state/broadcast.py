"""Handing the state that rank 0 has read to the other ranks. Its tensors are sent as bytes, and never pickled."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from runner.distributed.context import Distributed
from runner.state.codec import is_dense, materialize
from runner.state.stored_tensor import StoredTensor
from runner.state.tensor_file import as_bytes

T = TypeVar("T")

_BUCKET_BYTES = 2**22
"""Smaller tensors travel together, since each message costs a round trip between the ranks."""


class _Header(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    order: list[int]
    """The axes from the largest stride to the smallest."""
    attributes: dict[str, Any]
    """The marks of a tensor that is frozen, or was saved from a device."""


def broadcast_state(value: T, distributed: Distributed) -> T:
    """Rank 0's value, on every rank. Stored tensors are read on their way."""
    if distributed.world_size == 1:
        return value
    pickled, tensors = take_tensors(value)
    pickled = distributed.run_on_rank_zero(lambda: pickled)
    return put_tensors(pickled, broadcast_from_rank_zero(tensors, distributed))


def read_all(value: T) -> T:
    """A copy of a value that was read lazily, with its tensors in memory."""
    pickled, tensors = take_tensors(value)
    return put_tensors(pickled, [materialize(tensor) for tensor in tensors])


def broadcast_from_rank_zero(sources: Sequence[Tensor | StoredTensor], distributed: Distributed) -> list[Tensor]:
    """Rank 0's tensors, on the CPU, with their layouts and their marks."""
    assert distributed.groups
    tensors = distributed.keep_on_rank_zero(lambda: list(map(materialize, sources))) or []
    headers = distributed.groups.broadcast(list(map(_header, tensors)))
    if not distributed.is_rank_zero:
        for header in headers:
            tensors.append(torch.empty_permuted(header.shape, header.order, dtype=header.dtype))
            vars(tensors[-1]).update(header.attributes)
    group = distributed.groups.object_group
    for bucket in buckets([tensor.nbytes for tensor in tensors]):
        parts = [tensors[index].permute(headers[index].order) for index in bucket]
        move = send_packed if distributed.is_rank_zero else receive_packed
        move(parts, lambda message: torch.distributed.broadcast(message, 0, group))
    return tensors


def _header(tensor: Tensor) -> _Header:
    strides = tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda axis: 0 if tensor.is_contiguous() else -strides[axis])
    return _Header(tensor.dtype, tensor.shape, order, vars(tensor))


def buckets(sizes: Sequence[int]) -> Iterator[range]:
    """The indices of the tensors in each message, given their sizes in bytes. A large one travels alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > _BUCKET_BYTES:
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


def send_packed(tensors: Sequence[Tensor], send: Callable[[Tensor], object]) -> None:
    if parts := [as_bytes(tensor) for tensor in tensors if tensor.numel()]:
        send(torch.cat(parts) if len(parts) > 1 else parts[0])


def receive_packed(tensors: Sequence[Tensor], receive: Callable[[Tensor], object]) -> None:
    """Fill these contiguous tensors with the message of `send_packed`."""
    parts = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
    if len(parts) == 1:
        receive(parts[0])
    elif parts:
        receive(message := torch.empty(sum(map(len, parts)), dtype=torch.uint8))
        torch.split_with_sizes_copy(message, list(map(len, parts)), out=parts)


def take_tensors(value: Any) -> tuple[bytes, list[Any]]:
    """The value pickled without its tensors, and these. One that is tied is listed once."""
    found: dict[int, tuple[int, Any]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, StoredTensor) or (is_dense(item) and item.is_cpu):
                return found.setdefault(id(item), (len(found), item))[0]
            return None

    Pickler(stream := io.BytesIO()).dump(value)
    tensors = [tensor for _, tensor in found.values()]
    found.clear()  # The class is freed only by the garbage collector, and must not keep the tensors until then.
    return stream.getvalue(), tensors


def put_tensors(pickled: bytes, tensors: Sequence[Any]) -> Any:
    return _Unpickler(pickled, tensors).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.tensors = tensors

    def persistent_load(self, index: int) -> Any:
        return self.tensors[index]
