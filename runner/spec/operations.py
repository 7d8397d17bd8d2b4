"""Tensor operations as layers. Axes count as in torch: axis 0 is the batch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.spec.arguments import to_dtype


def concatenate(tensors: Sequence[Tensor], dim: int | None) -> Tensor:
    """By default along the channels of images, and along the last axis of anything else."""
    # A tensor of shape [batch] would otherwise be joined along the batch axis.
    tensors = [tensor.unsqueeze(1) if tensor.ndim == 1 else tensor for tensor in tensors]
    return torch.cat(tensors, (1 if tensors[0].ndim > 3 else -1) if dim is None else dim)


class Concat(nn.Module):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, *tensors: Tensor) -> Tensor:
        return concatenate(tensors, self.dim)


class Add(nn.Module):
    def forward(self, *tensors: Tensor) -> Tensor:
        return functools.reduce(torch.add, tensors)


class Multiply(nn.Module):
    def forward(self, *tensors: Tensor) -> Tensor:
        return functools.reduce(torch.mul, tensors)


class Astype(nn.Module):
    def __init__(self, cast_type: str) -> None:
        super().__init__()
        self.cast_type = to_dtype(cast_type, "cast_type")

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.cast_type)


class Reshape(nn.Module):
    """`shape` includes the batch axis, usually as -1."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)


class Permute(nn.Module):
    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims = tuple(dims)

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class Index(nn.Module):
    """An item of a tuple, such as an LSTM returns."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, items: Any) -> Any:
        return items[self.index]


class Select(nn.Module):
    def __init__(self, dim: int, index: int) -> None:
        super().__init__()
        self.dim, self.index = dim, index

    def forward(self, x: Tensor) -> Tensor:
        return x.select(self.dim, self.index)


class Slice(nn.Module):
    """Positions `start` up to `end` along `dim`."""

    def __init__(self, dim: int, start: int | None = None, end: int | None = None) -> None:
        super().__init__()
        self.dim, self.start, self.end = dim, start, end

    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(self.dim, -1)[..., self.start : self.end].transpose(self.dim, -1)


class SelectRange(Slice):
    """As in FATE: the last position along `dim`, then `start` up to `end` of the first axis that is left."""

    def forward(self, x: Tensor) -> Tensor:
        return x.select(self.dim, -1)[self.start : self.end]


class Squeeze(nn.Module):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.squeeze() if self.dim is None else x.squeeze(self.dim)


class Unsqueeze(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(self.dim)


class _Reduction(nn.Module):
    def __init__(self, dim: int | Sequence[int]) -> None:
        super().__init__()
        self.dim = dim if isinstance(dim, int) else tuple(dim)


class Sum(_Reduction):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(self.dim)


class Mean(_Reduction):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.dim)


class Max(_Reduction):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(self.dim)


class MaskedMean(nn.Module):
    """The mean of [batch, length, features] over the positions whose token is not padding."""

    def __init__(self, padding_idx: int = 0) -> None:
        super().__init__()
        self.padding_idx = padding_idx

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        mask = (tokens != self.padding_idx).unsqueeze(-1)
        return (x * mask).sum(1) / mask.sum(1).clamp(min=1)


class AddPositions(nn.Module):
    """Adds a learned vector to each position of [batch, length, features], since attention ignores order."""

    def __init__(self, sequence_length: int, embed_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(sequence_length, embed_dim))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight[: x.shape[1]]
