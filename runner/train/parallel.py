"""The parallel strategy: all that depends on how the model's state is spread over the ranks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from runner.distributed.collectives import broadcast_tensors
from runner.distributed.context import Distributed
from runner.state.broadcast import broadcast_state
from runner.task import Batch
from runner.train.checkpointer import Checkpointer
from runner.train.ddp import wrap_in_ddp
from runner.train.gradients import GradientAccumulator, PhaseLoss
from runner.train.retention import RetainedCheckpoints

T = TypeVar("T")
NamedParameters: TypeAlias = Sequence[tuple[str, nn.Parameter]]


class ParallelStrategy:
    """Each rank has the whole model, and DDP keeps them alike. runner/fsdp/ has the other strategy.

    Every rank calls these methods in the same order, outside `run_on_all_ranks`.
    """

    sharded = False
    """If the model is sharded, all ranks must run each forward pass together, and none can hold a checkpoint."""
    accumulator_class: Callable[..., GradientAccumulator] = GradientAccumulator
    checkpointer_class: type[Checkpointer] = Checkpointer
    checkpoints_class: type[RetainedCheckpoints] = RetainedCheckpoints

    def __init__(self, distributed: Distributed, device: torch.device) -> None:
        self.distributed, self.device = distributed, device
        self.build_device = device
        """The device on which the model is built, before `place` is called."""
        self.initial_checksums: list[str] = []
        """A strategy that shards the parameters leaves here the checksums of their whole initial values."""

    def place(self, module: nn.Module, aux_modules: nn.Module, blocks: Mapping[str, nn.Module]) -> None:
        """Give each rank its part of rank 0's initial weights. This may replace the parameters."""
        if self.distributed.world_size > 1:
            broadcast_tensors([*module.parameters(), *module.buffers()])

    def wrap(
        self,
        loss: PhaseLoss,
        params: list[nn.Parameter],
        accumulator: GradientAccumulator,
        example: Batch,
        user_code: list[Any],
    ) -> PhaseLoss:
        """A loss whose backward pass averages the gradients over several ranks. The arguments are `wrap_in_ddp`'s."""
        return wrap_in_ddp(loss, params, accumulator, example, user_code)

    def adopt_optimizer(
        self, optimizer: Optimizer, params: NamedParameters, build: Callable[[NamedParameters], Optimizer]
    ) -> None:
        """Check a new optimizer, and adapt it to the strategy. `build` makes one like it, for a trial step."""

    def call_model(self, function: Callable[[], T]) -> T:
        """Call a function that uses the model outside a training step."""
        return function()

    def callback_context(self) -> contextlib.AbstractContextManager[None]:
        """The context in which callbacks run."""
        return contextlib.nullcontext()

    def evaluation_batches(self, batches: Iterator[tuple[int, Batch, int]]) -> Iterator[tuple[int, Batch, int]]:
        """The batches of `Loader.one_pass`, and any that this rank must run besides. Those count as 0 rows."""
        return batches

    def check_directory(self, directory: Path) -> None:
        """Refuse a run directory in which the ranks cannot save."""

    def distribute(self, value: T, states: Sequence[Mapping[str, Any]]) -> T:
        """Send rank 0's `value` to every rank.

        On rank 0, `states` are the run states within `value`. A sharded strategy sends only each rank's rows of them.
        """
        return broadcast_state(value, self.distributed)
