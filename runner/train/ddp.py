"""DistributedDataParallel around each phase's loss."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.data.loader import StepBatch
from runner.distributed.collectives import as_sendable, broadcast_tensors
from runner.distributed.sparse import SPARSE_LAYOUTS
from runner.errors import UsageError
from runner.task import Batch, Loss
from runner.train.gradients import GradientAccumulator, PhaseLoss
from runner.train.task_output import as_loss

_EXAMPLE_ROWS = 2


def wrap_in_ddp(
    loss: PhaseLoss, params: list[nn.Parameter], accumulator: GradientAccumulator, example: Batch, user_code: list[Any]
) -> PhaseLoss:
    """A loss whose backward pass averages the gradients of `params` over the ranks. It runs the model on `example`.

    `user_code` is the model, the task and the loss, or nothing if all are built in. A user's code may skip parameters
    in some steps, or read a buffer that it changes. So DDP then looks for unused ones, and broadcasts the buffers.
    """
    if not params:
        return loss
    _refuse_sparse_parameters(params, user_code)
    dry_run_batch = StepBatch([(example, _EXAMPLE_ROWS)], _EXAMPLE_ROWS)
    accumulator(loss, params, dry_run_batch)  # This shows which gradients are sparse or absent.
    _refuse_sparse_gradients_under_nccl(params)
    with accumulator.autocast():
        may_have_weight = bool(user_code) or as_loss(loss.compute(example)).weight is not None
    carrier = nn.Parameter(torch.zeros((), device=params[0].device)) if may_have_weight else None
    module = _PhaseModule(loss, params, carrier, user_code)
    find_unused = bool(user_code) or any(param.grad is None for param in params)
    ddp = DistributedDataParallel(module, find_unused_parameters=find_unused, gradient_as_bucket_view=True)
    has_sparse_buffers = bool(module.buffers_by_layout(sparse=True))

    def compute(batch: Batch) -> Loss:
        if has_sparse_buffers and ddp.require_forward_param_sync:  # This is when DDP broadcasts the dense ones.
            broadcast_tensors(module.buffers_by_layout(sparse=True))
        value = ddp(lambda: batch)  # Hidden in a function, the batch is spared DDP's search for tensors.
        return Loss(value, module.last_loss.weight, module.last_loss.metrics)

    wrapped = PhaseLoss(compute, loss.metric_prefix, ddp.no_sync, carrier)
    # DDP lays its buckets out anew after its first backward pass, and the layout decides the order in which three or
    # more ranks are added up. If that pass were a real step, a resumed run would differ from an unbroken one.
    accumulator(wrapped, params, dry_run_batch)
    return wrapped


def _refuse_sparse_parameters(params: list[nn.Parameter], user_code: list[Any]) -> None:
    sparse = {param for param in params if param.layout in SPARSE_LAYOUTS}
    for owner in user_code:
        for name, param in owner.named_parameters() if isinstance(owner, nn.Module) else ():
            if param in sparse:
                raise UsageError(
                    f"{type(owner).__name__}.{name} is a sparse parameter, which several ranks cannot train. Make its "
                    "values a dense parameter and build the sparse tensor in forward, or train in one process."
                )


def _refuse_sparse_gradients_under_nccl(params: list[nn.Parameter]) -> None:
    for param in params:
        if param.grad is not None and param.grad.is_sparse and f"{param.device.type}:nccl" in dist.get_backend_config():
            raise UsageError(
                f"model: the parameter of shape {list(param.shape)} has sparse gradients, which NCCL cannot add up "
                "across GPUs. Give its Embedding or EmbeddingBag sparse=false, or train on one GPU."
            )


class _PhaseModule(nn.Module):
    """Shows DDP one phase's parameters and its loss, so that a task may call the model in any way that it likes."""

    def __init__(self, loss: PhaseLoss, params: list[nn.Parameter], carrier: Tensor | None, owners: list[Any]) -> None:
        super().__init__()
        self.compute, self.denominator_carrier = loss.compute, carrier
        self.buffer_owners = [owner for owner in owners if isinstance(owner, nn.Module)]
        self.holders = nn.ModuleList(map(_holder, params))

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        """DDP broadcasts these before each step. Only rank 0's are saved, so no other rank's may affect training."""
        return ((str(index), as_sendable(buffer)) for index, buffer in enumerate(self.buffers_by_layout(sparse=False)))

    def buffers_by_layout(self, *, sparse: bool) -> list[Tensor]:
        buffers = (buffer for module in self.buffer_owners for buffer in module.buffers())
        return [buffer for buffer in buffers if (buffer.layout in SPARSE_LAYOUTS) == sparse]

    def forward(self, get_batch: Callable[[], Batch]) -> Tensor:
        self.last_loss = as_loss(self.compute(get_batch()))
        if self.denominator_carrier is None:
            return self.last_loss.value
        return self.last_loss.value + 0 * self.denominator_carrier  # DDP reduces only what the backward pass reaches.


def _holder(param: nn.Parameter) -> nn.Module:
    """A module with this one parameter. DDP expects a sparse gradient only for the weight of a sparse Embedding."""
    holder = nn.Embedding(1, 1, sparse=True) if getattr(param.grad, "is_sparse", False) else nn.Module()
    holder.weight = param
    return holder
