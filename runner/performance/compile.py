"""torch.compile around a phase's loss. The module itself stays plain, and so do the keys of its state."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from runner.task import Batch

log = logging.getLogger(__name__)


def compile_loss(loss: Callable[[Batch], Any], deterministic: bool) -> Callable[[Batch], Any]:
    """`loss` compiled, or as it is once compiling has failed.

    `deterministic` stops Inductor from choosing CUDA kernels by timing them, by which two attempts could differ.
    """
    from torch._dynamo.exc import TorchDynamoException

    options: dict[str, Any] | None = {"deterministic": True} if deterministic else None
    # With dynamic shapes, the kernels would depend on which shapes came first, and so on where a run resumed.
    current: Callable[[Batch], Any] = torch.compile(loss, dynamic=False, options=options)

    def call(batch: Batch) -> Any:
        nonlocal current
        try:
            return current(batch)
        except TorchDynamoException as error:
            current = loss
            output = loss(batch)  # If the fault is in the model, this raises it without the compiler's traceback.
            log.warning("run.compile: training uncompiled, because compiling failed: %s", str(error).partition("\n")[0])
            return output

    return call
