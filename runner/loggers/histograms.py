"""Histograms of a model's weights and gradients, for `logger=histograms`."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from runner.state.shards import gathered
from runner.task import Histogram


def model_histograms(model: nn.Module) -> Iterator[tuple[str, Histogram]]:
    """Those of the trainable parameters. Every rank must take them all, since a sharded tensor is gathered."""
    for name, param in model.named_parameters():
        if param.requires_grad:
            yield f"weights/{name}", Histogram(_values(param))
            if param.grad is not None:
                yield f"gradients/{name}", Histogram(_values(param.grad))


def _values(tensor: Tensor) -> Tensor:
    tensor = gathered(tensor.detach())
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
