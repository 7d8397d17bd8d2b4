"""Handing the state that rank 0 has read to the other ranks. Its tensors are sent one by one, and never pickled."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from runner.distributed.context import Distributed
from runner.state.codec import as_tensor, is_dense
from runner.state.stored_tensor import StoredTensor
from runner.state.tensor_file import as_bytes

T = TypeVar("T")


class _Header(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    order: list[int]
    """The axes from the largest stride to the smallest."""
    attributes: dict[str, Any]
    """The marks of a tensor that is frozen, or was saved from a device."""


def only_on_rank_zero(distributed: Distributed, compute: Callable[[], T]) -> T | None:
    """As `run_on_rank_zero`, but the value stays there, and the other ranks get None."""
    with distributed.run_on_all_ranks():
        return compute() if distributed.is_rank_zero else None


def broadcast_state(value: T, distributed: Distributed) -> T:
    """Rank 0's value, on every rank. Stored tensors are read on their way."""
    if distributed.world_size == 1:
        return value
    outline, tensors = take_tensors(value)
    outline, count = distributed.run_on_rank_zero(lambda: (outline, len(tensors)))
    received = [broadcast_tensor(tensors[index] if tensors else None, distributed) for index in range(count)]
    return put_tensors(outline, received)


def read_all(value: T) -> T:
    """A copy of a value that was read lazily, with its tensors in memory."""
    outline, tensors = take_tensors(value)
    return put_tensors(outline, [as_tensor(tensor) for tensor in tensors])


def broadcast_tensor(source: Tensor | StoredTensor | None, distributed: Distributed) -> Tensor:
    """Rank 0's tensor, on the CPU, with its layout and its marks."""
    assert distributed.groups
    tensor: Any = as_tensor(source) if distributed.is_rank_zero else None
    header: Any = None
    if distributed.is_rank_zero:
        order = sorted(range(tensor.ndim), key=lambda axis: 0 if tensor.is_contiguous() else -tensor.stride(axis))
        header = _Header(tensor.dtype, tensor.shape, order, vars(tensor))
    header = distributed.groups.broadcast(header)
    if not distributed.is_rank_zero:
        tensor = torch.empty_permuted(header.shape, header.order, dtype=header.dtype)
        vars(tensor).update(header.attributes)
    if tensor.numel():
        torch.distributed.broadcast(as_bytes(tensor.permute(header.order)), 0, distributed.groups.object_group)
    return tensor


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


def put_tensors(outline: bytes, tensors: Sequence[Any]) -> Any:
    return _Unpickler(outline, tensors).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(outline))
        self.tensors = tensors

    def persistent_load(self, index: int) -> Any:
        return self.tensors[index]
