"""Tensors of which each rank holds some rows, as under FSDP. This does not import DTensor, which is slow."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's rows of a tensor of this shape. Unlike a DTensor, it belongs to no process group and no device."""

    rows: Tensor
    shape: torch.Size


def is_dtensor(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.tensor")
    return library is not None and isinstance(value, library.DTensor)


def as_shard(value: Any) -> Shard | None:
    """This rank's rows of a `Shard` or of a DTensor that is divided by rows, without a copy. Otherwise None."""
    if is_dtensor(value) and len(value.placements) == 1 and value.placements[0].is_shard(0):
        return Shard(value.detach().to_local(), value.shape)
    return value if isinstance(value, Shard) else None


def local(tensor: Any) -> Tensor:
    """What this rank holds of a tensor, which for an ordinary one is all of it. Call it without gradients."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. For a DTensor, every rank must call this."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor
