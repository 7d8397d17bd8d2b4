"""The parallel strategy that shards the parameters, and with them the gradients, the optimizers and the EMA."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from runner.data.loader import StepBatch
from runner.distributed.collectives import broadcast_tensors
from runner.distributed.context import Distributed
from runner.errors import RunError, UsageError, first_line
from runner.fsdp import loading, refusals
from runner.fsdp.callback_access import CallbackAccess
from runner.fsdp.checkpoints import RetainedShardedCheckpoints
from runner.fsdp.gradients import ShardedAccumulator, ShardedLoss, UnusedParameters
from runner.fsdp.initial_rows import InitialRows
from runner.fsdp.lockstep import Lockstep
from runner.fsdp.saving import ShardedCheckpointer, check_shared_directory
from runner.fsdp.units import Root, Unit, copy_views, plan_units
from runner.spec.combined_optimizer import parts_of
from runner.state.shards import is_dtensor
from runner.state.tensor_file import checksum
from runner.task import Batch, Loss
from runner.train.device_errors import is_out_of_memory
from runner.train.gradients import GradientAccumulator, PhaseLoss
from runner.train.parallel import NamedParameters, ParallelStrategy
from runner.train.task_output import as_loss

log = logging.getLogger(__name__)
T = TypeVar("T")

_EXAMPLE_ROWS = 2
_USE_INSIDE = (
    "A block's parameters are whole only inside its own forward pass, so name other blocks in run.blocks, or none "
    "with run.blocks=[]"
)


class FullySharded(ParallelStrategy):
    sharded = True
    accumulator_class = ShardedAccumulator
    checkpointer_class = ShardedCheckpointer
    checkpoints_class = RetainedShardedCheckpoints
    # `place` sets these four, and `wrap` the example.
    _mesh: DeviceMesh
    _units: list[Unit]
    """The blocks, and last the root, which has the rest of the parameters."""
    _root: Any
    _lockstep: Lockstep
    _example: Batch

    def __init__(self, distributed: Distributed, device: torch.device) -> None:
        super().__init__(distributed, device)
        self.build_device = torch.device("cpu")
        self.initial_rows = InitialRows(distributed.world)
        self._unused: UnusedParameters | None = None

    def place(self, module: nn.Module, aux_modules: nn.Module, blocks: Mapping[str, nn.Module]) -> None:
        root = Root(module, aux_modules)
        with self.distributed.run_on_all_ranks():
            refusals.check_parameters(root)
        assert self.distributed.groups
        self._mesh = DeviceMesh.from_group(self.distributed.groups.default_group, self.device.type)
        for layer in root.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN would move the gathered weights out of FSDP's memory.
                layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
        self._units = plan_units(root, blocks)
        for unit in self._units:
            self._shard(unit)
        self._root = self._units[-1].module.to(self.device)  # A module may move more than parameters and buffers.
        broadcast_tensors(root.buffers())
        for layer in root.modules():
            layer.register_load_state_dict_pre_hook(loading.accept_weights)
        self._lockstep = Lockstep(self.distributed, self._units[:-1])
        rest = sum(param.numel() for _, param in self._units[-1].parameters())
        total = sum(param.numel() for param in root.parameters())
        log.info(
            "Sharding %s parameters over %d ranks, in %d blocks and a rest of %s.",
            *(f"{total:,}", self.distributed.world_size, len(self._units) - 1, f"{rest:,}"),
        )

    def _shard(self, unit: Unit) -> None:
        """Only this unit is whole on the device at any time."""
        params = [param for _, param in unit.parameters()]
        for param in params:
            if param in self.initial_rows:
                param.data = self.initial_rows.pop(param, self.device)
            else:
                param.data = param.data.to(self.device).contiguous()
                broadcast_tensors([param])
            if self.distributed.is_rank_zero:
                self.initial_checksums.append(checksum(param))
        unit.module.register_forward_hook(copy_views)
        try:
            fully_shard(unit.module, mesh=self._mesh)
        except RuntimeError as error:  # torch 2.11 asks for the gradient of every shard, even that of a frozen one.
            integers = [name for name, param in unit.parameters() if not param.dtype.is_floating_point]
            if not integers or "can require gradients" not in str(error):
                raise
            problem = f"{integers[0]} is a parameter of integers, which torch {torch.__version__} cannot shard"
            refusal = refusals.refusal(problem, "Make it a buffer, or use torch 2.13 or later")
            raise self.distributed.raised_on_all_ranks(refusal) from error
        if f"{self.device.type}:gloo" in dist.get_backend_config():  # gloo can add up, but not average.
            unit.module.set_force_sum_reduction_for_comms(True)
        for param in params:  # Code that has kept the whole parameter must fail, rather than use one that never trains.
            param.data = param.new_empty(0)
            param.requires_grad_(False)

    def wrap(
        self,
        loss: PhaseLoss,
        params: list[nn.Parameter],
        accumulator: GradientAccumulator,
        example: Batch,
        user_code: list[Any],
    ) -> PhaseLoss:
        self._example = example
        if user_code and not self._unused:
            self._unused = UnusedParameters(self._units, self.distributed)
            self._lockstep.watch_blocks()
            for block in self._units[:-1]:
                refusals.refuse_second_derivatives(block)
            for name, param in self._root.named_parameters():
                if param.requires_grad:  # FSDP sets the gradients itself, so only a use of the shard gets here.
                    param.register_hook(lambda _, name=name: self._refuse_use_of(name))

        def compute(batch: Batch) -> Loss:
            losses: list[Loss] = []

            def forward() -> Tensor:
                losses.append(as_loss(loss.compute(batch)))
                if is_dtensor(losses[0].value):
                    self._refuse_use_of("a parameter")
                return losses[0].value

            return Loss(self._forward(forward), losses[0].weight, losses[0].metrics)

        wrapped = ShardedLoss(
            compute, loss.metric_prefix, root=self._root, distributed=self.distributed, unused=self._unused
        )
        self._dry_run(wrapped, params, accumulator)
        return wrapped

    def _dry_run(self, loss: ShardedLoss, params: list[nn.Parameter], accumulator: GradientAccumulator) -> None:
        with refusals.watching_for_changes(self._units) as changed:
            try:
                accumulator(loss, params, StepBatch([(dict(self._example), _EXAMPLE_ROWS)], _EXAMPLE_ROWS))
            except (RuntimeError, AssertionError, NotImplementedError) as error:
                is_ours = isinstance(error, UsageError | RunError) or is_out_of_memory(error)
                if is_ours or not any(word in str(error) for word in ("DTensor", "FSDP")):
                    raise
                advice = _USE_INSIDE if "DTensor" in str(error) else "Change the model"
                raise refusals.refusal(f"the sharded model fails ({first_line(error)})", advice) from error
        for param in self._root.parameters():
            param.grad = None
        with self.distributed.run_on_all_ranks():
            if changed:
                raise refusals.refusal(
                    f"the forward pass changes {changed[0]}, which would be lost", "Make it a buffer"
                )

    def _refuse_use_of(self, name: str) -> None:
        raise refusals.refusal(f"the loss uses {name} outside its block, where a rank has only a part", _USE_INSIDE)

    def adopt_optimizer(
        self, optimizer: Optimizer, params: NamedParameters, build: Callable[[NamedParameters], Optimizer]
    ) -> None:
        problem = refusals.optimizer_problem(optimizer, params, build, self._mesh)
        with self.distributed.run_on_all_ranks():
            if problem:
                names = " with ".join(type(part).__name__ for part in parts_of(optimizer))
                raise refusals.refusal(f"the optimizer {names} {problem}", "Choose another, such as AdamW")
        for part in parts_of(optimizer):
            part.register_load_state_dict_post_hook(loading.shard_optimizer_state)

    def call_model(self, function: Callable[[], T]) -> T:
        values: list[T] = []
        self._forward(lambda: values.append(function()))
        self._root.reshard()  # FSDP leaves the root gathered for a backward pass, where no new weights would reach it.
        return values[0]

    def _forward(self, function: Callable[[], Any]) -> Any:
        value = self._root(function)
        if self._unused:
            self._lockstep.end_forward(value)
        return value

    def callback_context(self) -> contextlib.AbstractContextManager[None]:
        return self._access.active()

    @functools.cached_property
    def _access(self) -> CallbackAccess:
        """It is made late, so that its hooks lie around all others, and a run without callbacks has none of them."""
        return CallbackAccess(self._units, self._lockstep)

    def evaluation_batches(self, batches: Iterator[tuple[int, Batch, int]]) -> Iterator[tuple[int, Batch, int]]:
        for own in itertools.chain(batches, itertools.repeat(None)):
            if not any(self.distributed.all_gather(own is not None)):
                return
            yield own or (-1, dict(self._example), 0)

    def check_directory(self, directory: Path) -> None:
        check_shared_directory(directory, self.distributed)

    def distribute(self, value: T, states: Sequence[Mapping[str, Any]]) -> T:
        return loading.scatter_state(value, states, self._root.model, self._mesh, self.distributed)
