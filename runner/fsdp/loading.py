"""Giving each rank its rows of a state, whether that was saved whole or by any number of ranks."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardPlacement
from torch.optim import Optimizer

from runner.distributed.context import Distributed
from runner.fsdp.initial_rows import row_range
from runner.state.broadcast import (
    broadcast_from_rank_zero,
    buckets,
    put_tensors,
    receive_packed,
    send_packed,
    take_tensors,
)
from runner.state.codec import is_dense
from runner.state.shards import Shard, is_dtensor
from runner.state.stored_tensor import StoredTensor

T = TypeVar("T")

_TAG = 1
"""A rank that fails breaks its connections by a receive with the tag 0, which must not match a shard."""


class _Scattered(NamedTuple):
    position: int
    """Among all the state's tensors."""
    dtype: torch.dtype
    shape: torch.Size
    is_weight: bool


def as_dtensor(value: Tensor | Shard, mesh: DeviceMesh) -> DTensor:
    """From this rank's rows, or from the whole tensor. It takes no collective."""
    if isinstance(value, Tensor):
        value = Shard(value.detach()[row_range(len(value), mesh.get_local_rank(), mesh.size())].clone(), value.shape)
    stride = torch.empty(value.shape, device="meta").stride()
    return DTensor.from_local(value.rows.contiguous(), mesh, [ShardPlacement(0)], shape=value.shape, stride=stride)


def accept_weights(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`, by which a sharded layer loads whole tensors and `Shard`s too."""
    for name, param in layer.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(param, DTensor) and _is_loadable(value, param):
            state[prefix + name] = as_dtensor(value, param.device_mesh)  # type: ignore[arg-type]


def shard_optimizer_state(optimizer: Optimizer) -> None:
    """A hook after `load_state_dict`, for the state that `scatter_state` could not match to a parameter."""
    for param, values in optimizer.state.items():
        if isinstance(param, DTensor):
            whole = {key: value for key, value in values.items() if _is_loadable(value, param)}
            values.update({key: as_dtensor(value, param.device_mesh) for key, value in whole.items()})


def scatter_state(
    value: T, states: Sequence[Mapping[str, Any]], model: nn.Module, mesh: DeviceMesh, distributed: Distributed
) -> T:
    """Rank 0 reads one rank's rows of one tensor, or of a few small ones, at a time, and sends them there.

    Weights arrive as `Shard`s, which stay on the host. Any other sharded tensor arrives as a DTensor.
    """
    pickled, tensors = take_tensors(value)
    named = (*model.state_dict().items(), *model.named_parameters())
    shapes = {name: tensor.shape for name, tensor in named if is_dtensor(tensor)}
    parts = [part for state in states for part in _weights_in(state)]
    weights = {id(tensor) for part in parts for tensor in part.values()}
    by_rows = {
        id(tensor)
        for state in states
        for name, tensor in _by_parameter(state)
        if name in shapes and getattr(tensor, "shape", None) == shapes[name]
    }
    # What was a sharded parameter in the source may be a buffer here, as in a frozen BatchNorm.
    unsharded = {name for name, tensor in named if not is_dtensor(tensor)}
    stay_whole = {id(tensor) for part in parts for name, tensor in part.items() if name in unsharded}
    plan = [
        _Scattered(position, tensor.dtype, tensor.shape, id(tensor) in weights)
        for position, tensor in enumerate(tensors)
        if id(tensor) in by_rows or (getattr(tensor, "was_sharded", False) and id(tensor) not in stay_whole)
    ]
    pickled, plan, count = distributed.run_on_rank_zero(lambda: (pickled, plan, len(tensors)))
    whole = sorted(set(range(count)) - {entry.position for entry in plan})
    sources = [tensors[position] for position in whole] if distributed.is_rank_zero else []
    received: dict[int, Any] = dict(zip(whole, broadcast_from_rank_zero(sources, distributed), strict=True))
    for bucket in buckets([entry.shape.numel() * entry.dtype.itemsize for entry in plan]):
        entries = [plan[index] for index in bucket]
        for entry, rows in zip(entries, _scatter_rows(tensors, entries, distributed), strict=True):
            shard = Shard(rows, entry.shape)
            received[entry.position] = shard if entry.is_weight else as_dtensor(shard, mesh)
    return put_tensors(pickled, [received[position] for position in range(count)])


def _scatter_rows(tensors: Sequence[Any], entries: Sequence[_Scattered], distributed: Distributed) -> list[Tensor]:
    assert distributed.groups
    group, size = distributed.groups.object_group, distributed.world_size

    def rows_of(rank: int, entry: _Scattered) -> Tensor:
        rows = row_range(entry.shape[0], rank, size)
        if not distributed.is_rank_zero:
            return torch.empty((rows.stop - rows.start, *entry.shape[1:]), dtype=entry.dtype)
        if isinstance(source := tensors[entry.position], StoredTensor):
            return source.read(rows)
        return source.detach()[rows].clone(memory_format=torch.contiguous_format)

    for rank in range(1, size) if distributed.is_rank_zero else ():
        send = functools.partial(dist.send, dst=rank, group=group, tag=_TAG)
        send_packed([rows_of(rank, entry) for entry in entries], send)
    own = [rows_of(distributed.rank, entry) for entry in entries]
    if not distributed.is_rank_zero:
        receive_packed(own, functools.partial(dist.recv, src=0, group=group, tag=_TAG))
    return own


def _weights_in(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    best = state.get("best") or {}
    return [part for part in (state.get("model"), best.get("weights"), best.get("learnt")) if part]


def _by_parameter(state: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """What a run's state holds under the name of a parameter."""
    for part in (*_weights_in(state), (state.get("ema") or {}).get("sums", {})):
        yield from part.items()
    for optimizer in (state.get("optimizer") or {}).values():
        for name, values in optimizer["state"].items():
            yield from ((name, value) for value in (values.values() if isinstance(values, dict) else ()))


def _is_loadable(value: Any, param: Tensor) -> bool:
    return (is_dense(value) or isinstance(value, Shard)) and value.shape == param.shape
