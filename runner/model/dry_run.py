"""Running a module to see what it does, where there may be no data and nothing may change."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from runner.data.schema import Schema
from runner.state.eval_mode import eval_mode
from runner.task import Batch


def dummy_batch(schema: Schema, rows: int = 2) -> Batch:
    """A made-up batch of the right shapes and types, the same each time."""
    generator = torch.Generator().manual_seed(0)
    batch: Batch = {each.name: [""] * rows for each in schema.columns if each.type == "raw"}
    for each in schema.inputs:
        dtype, shape = getattr(torch, each.dtype), (rows, *each.shape)
        if each.sizes:
            batch[each.key] = torch.randint(2**31, shape, generator=generator) % torch.tensor(each.sizes)
        elif dtype.is_floating_point:
            batch[each.key] = torch.randn(shape, generator=generator).to(dtype)
        else:
            batch[each.key] = torch.ones(shape, dtype=dtype)
    if (target := schema.target) and target.kind == "number":
        batch[target.key] = torch.zeros(rows, len(target.center))
    elif target and target.kind == "category":
        batch[target.key] = torch.arange(rows) % len(target.labels)
    return batch


@contextlib.contextmanager
def dry_run_mode(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation mode without gradients. Modes, buffers and the global generators are put back afterwards."""
    buffers = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    with eval_mode([module], device, call_train=False):
        try:
            yield
        finally:
            for owner, name, buffer, before in buffers:
                setattr(owner, name, buffer.copy_(before) if buffer.shape == before.shape else before)
