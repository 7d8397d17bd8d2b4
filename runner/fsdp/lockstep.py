"""Checking that all ranks take the same path through a user's model.

FSDP's collectives carry no names. If one rank skipped a block, it would get another block's weights without an error.
"""

import functools
import time
import uuid
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from runner.distributed.context import Distributed
from runner.fsdp.refusals import refusal
from runner.fsdp.units import Unit, differentiable

MAX_WAIT_SECONDS = 120.0
"""How long a rank whose callback needs the whole model waits for the others to do so."""


class Lockstep:
    """Its collectives are between the hosts, and wait for no device."""

    def __init__(self, distributed: Distributed, blocks: Sequence[Unit]) -> None:
        assert distributed.groups
        self.distributed, self.groups = distributed, distributed.groups
        self._calls: list[list[Any]] = []
        """For each call of a block in this forward pass, the autograd nodes of its outputs."""
        self._key, self._meetings = distributed.run_on_rank_zero(lambda: f"fsdp/{uuid.uuid4().hex}"), 0
        self._blocks, self._autograd = blocks, ModuleTracker()

    def watch_blocks(self) -> None:
        for index, block in enumerate(self._blocks):
            block.module.register_forward_pre_hook(functools.partial(self._before_block, index), prepend=True)
            block.module.register_forward_hook(self._after_block)

    def end_forward(self, loss: Tensor | None = None) -> None:
        """The backward pass gathers a block only if the loss depends on it, so that must agree too."""
        reached, pending = set(), [loss.grad_fn] if loss is not None and self._calls else []
        while pending:
            if (node := pending.pop()) is not None and node not in reached:
                reached.add(node)
                pending += [child for child, _ in node.next_functions]
        used = tuple(any(node in reached for node in nodes) for nodes in self._calls)
        self.forget_calls()
        self._agree(-1 - hash(used) % 2**62, "the end of the forward pass")

    def forget_calls(self) -> None:
        self._calls = []

    def meet(self, action: str) -> None:
        """Wait for all ranks. The others may be in any collective, so this goes through the store."""
        self._meetings += 1
        deadline, store = time.monotonic() + MAX_WAIT_SECONDS, self.groups.store
        arrived = store.add(self._key, 1)
        while arrived < self._meetings * self.distributed.world_size:
            if time.monotonic() > deadline:
                problem = f"a callback has {action} on rank {self.distributed.rank}, but not on all ranks"
                raise refusal(problem, "No rank has the whole model, so do that on all of them")
            time.sleep(0.001)
            arrived = store.add(self._key, 0)

    def _before_block(self, index: int, *_: Any) -> None:
        if not self._autograd.is_bw:  # The backward pass repeats calls that were checked before.
            self._agree(index, self._blocks[index].path)

    def _after_block(self, _: Any, __: Any, output: Any) -> None:
        if torch.is_grad_enabled() and not self._autograd.is_bw:
            self._calls.append([tensor.grad_fn for tensor in differentiable(output)])

    def _agree(self, number: int, place: str) -> None:
        extremes = torch.tensor([number, -number], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.groups.object_group)
        if extremes[0] != -extremes[1]:
            places = list(dict.fromkeys(self.distributed.all_gather(place)))
            how = f"they are at {' and at '.join(places)}" if len(places) > 1 else "their losses depend on other blocks"
            advice = "Name blocks in run.blocks that every batch passes through, with the choice inside them"
            error = refusal(f"all ranks must run the same blocks in the same order, but {how}", advice)
            raise self.distributed.raised_on_all_ranks(error)
