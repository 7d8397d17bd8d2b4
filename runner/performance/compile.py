"""torch.compile around a phase's loss. The module itself stays plain, and so do the keys of its state."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from runner.task import Batch

log = logging.getLogger(__name__)

_TOO_MANY_SHAPES = (
    "run.compile: torch compiles only the first %d shapes of batch that an attempt meets, and this run has more. The "
    "rest run uncompiled, so a resume may differ in the last bits. Pad the batches to fewer shapes, or do not compile."
)


def compile_loss(loss: Callable[[Batch], Any], deterministic: bool) -> Callable[[Batch], Any]:
    """`loss` compiled, or as it is once compiling has failed.

    `deterministic` stops Inductor from choosing CUDA kernels by timing them, by which two attempts could differ.
    """
    from torch._dynamo.exc import TorchDynamoException

    options: dict[str, Any] | None = {"deterministic": True} if deterministic else None
    # With dynamic shapes, the kernels would depend on which shapes came first, and so on where a run resumed.
    current: Callable[[Batch], Any] = torch.compile(loss, dynamic=False, options=options)
    shapes: set[tuple[torch.Size, ...]] = set()
    limit = torch.compiler.config.recompile_limit

    def call(batch: Batch) -> Any:
        nonlocal current
        if len(shapes) <= limit and current is not loss:
            shapes.add(tuple(value.shape for value in batch.values() if isinstance(value, torch.Tensor)))
            if len(shapes) > limit:
                log.warning(_TOO_MANY_SHAPES, limit)
        try:
            return current(batch)
        except TorchDynamoException as error:
            current = loss
            output = loss(batch)  # If the fault is in the model, this raises it without the compiler's traceback.
            log.warning("run.compile: training uncompiled, because compiling failed: %s", str(error).partition("\n")[0])
            return output

    return call
