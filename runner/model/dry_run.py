"""Running a module to check it or to learn its shapes, without real data and without side effects."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from runner.data.schema import Schema
from runner.state.eval_mode import eval_mode
from runner.task import Batch


def dummy_batch(schema: Schema, rows: int = 2) -> Batch:
    """A batch with the schema's shapes and dtypes. It is the same each time, and draws from no global generator."""
    generator = torch.Generator().manual_seed(0)
    batch: Batch = {column.name: [""] * rows for column in schema.columns if column.type == "raw"}
    for input in schema.inputs:
        dtype, shape = getattr(torch, input.dtype), (rows, *input.shape)
        if input.sizes:
            batch[input.key] = torch.randint(2**31, shape, generator=generator) % torch.tensor(input.sizes)
        elif dtype.is_floating_point:
            batch[input.key] = torch.randn(shape, generator=generator).to(dtype)
        else:
            batch[input.key] = torch.ones(shape, dtype=dtype)
    if (target := schema.target) and target.kind == "category":
        batch[target.key] = torch.arange(rows) % len(target.labels)
    elif target and target.kind in ("number", "multilabel", "mixed"):
        batch[target.key] = torch.zeros(rows, target.width)
    return batch


@contextlib.contextmanager
def dry_run_mode(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation mode without gradients. Modes, buffers and the global generators are restored afterwards."""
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
