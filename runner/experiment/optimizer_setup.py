"""A task's phases, the parameters that each one trains, and its optimizer."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from runner import imports
from runner.errors import UsageError
from runner.spec.combined_optimizer import combine, parts_of
from runner.spec.optimizers import OptimizerSpec, group_matches, parameter_groups, refuse_tied_names
from runner.state.shards import is_dtensor
from runner.task import MAIN_PHASE, Phase, Task
from runner.train.learning_rates import DeviceLearningRates
from runner.train.optimizer_modes import set_mode
from runner.train.optimizer_state import FUSABLE, OptimizerState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PhasePlan:
    """A `Phase` with its optimizer's config worked out."""

    name: str
    loss: Task
    optimizer: OptimizerSpec
    named_params: list[tuple[str, nn.Parameter]]
    trainable: list[nn.Parameter]
    """In the optimizer's order, which DDP follows. With three ranks or more, another order gives other bits."""


def plan_phases(optimizer: dict[str, Any], task: Any, module: nn.Module, aux_modules: nn.Module) -> list[PhasePlan]:
    if not hasattr(task, "phases"):
        return [_plan(Phase(MAIN_PHASE, task, [*module.parameters(), *aux_modules.parameters()]), optimizer, module)]
    phases = list(task.phases(module))
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise UsageError("task: phases(model) must return a list of runner.Phase.")
    if len({phase.name for phase in phases}) < len(phases):
        raise UsageError(f"task: each phase needs a name of its own, but they are {[phase.name for phase in phases]}.")
    return [_plan(phase, optimizer, module) for phase in phases]


def _plan(phase: Phase, optimizer: dict[str, Any], module: nn.Module) -> PhasePlan:
    names = {param: name for name, param in module.named_parameters()}
    named = [(names.get(param, f"#{index}"), param) for index, param in enumerate(dict.fromkeys(phase.parameters))]
    is_main = phase.name == MAIN_PHASE
    if not any(param.requires_grad for _, param in named):
        log.warning("The %s has no parameters to train.", "model" if is_main else f"phase {phase.name}")
    same_class = phase.optimizer.get("_target_") in (None, optimizer.get("_target_"))
    spec = OptimizerSpec.from_dict({**(optimizer if same_class else {}), **phase.optimizer})
    refuse_tied_names(spec, module)
    if not is_main:  # Leave out the groups that lie wholly in other phases. One that matches nothing is still an error.
        own, others = dict(named), set(names.values()) - dict(named).keys()
        spec.groups = [group for group in spec.groups if group_matches(group, own) or not group_matches(group, others)]
    trainable = [param for params in parameter_groups(spec, named).values() for param in params]
    return PhasePlan(phase.name, phase.loss, spec, named, trainable)


def build_optimizers(
    plans: Sequence[PhasePlan], *, sparse: bool
) -> tuple[dict[str, Optimizer], DeviceLearningRates | None]:
    """Each phase's optimizer, and the learning rates that their steps read on a GPU.

    `sparse` says whether some gradients are sparse.
    """
    parts = {plan.name: _build_parts(plan.optimizer, plan.named_params, sparse) for plan in plans}
    on_gpu = [part.optimizer for of_phase in parts.values() for part in of_phase if part.is_fused_on_gpu]
    optimizers = {name: combine([part.optimizer for part in of_phase]) for name, of_phase in parts.items()}
    return optimizers, DeviceLearningRates(on_gpu) if on_gpu else None


def build_optimizer(spec: OptimizerSpec, named: Sequence[tuple[str, nn.Parameter]], *, sparse: bool) -> Optimizer:
    """An optimizer as a phase would get it, for any parameters."""
    return combine([part.optimizer for part in _build_parts(spec, named, sparse)])


class _Part(NamedTuple):
    """The optimizer of one class. A phase has several if some of its groups have a class of their own."""

    optimizer: Optimizer
    is_fused_on_gpu: bool = False
    """Whether runner has fused it there. One that the user has fused keeps a float as its learning rate."""


def _build_parts(spec: OptimizerSpec, named: Sequence[tuple[str, nn.Parameter]], sparse: bool) -> list[_Part]:
    parts = [_build_part(part, members, sparse) for part, members in spec.by_class(named)]
    for part in parts:
        set_mode(part.optimizer, "train")  # A checkpoint is saved in this mode, so this comes before one is loaded.
    return parts


def _build_part(spec: OptimizerSpec, members: dict[str, list[nn.Parameter]], sparse: bool) -> _Part:
    """Build one optimizer. It is built a second time, fused, if the first one shows that torch has kernels for it."""
    optimizer = spec.build_groups(members)
    closure = (imports.parameters(optimizer.step) or {}).get("closure")
    if closure and closure.default is closure.empty:
        name = type(optimizer).__name__
        raise UsageError(f"{spec.where}._target_: {name} needs a closure, which a step does not have.")
    has_dampening = any(group.get("dampening") for group in optimizer.param_groups)
    can_fuse = type(optimizer) in FUSABLE and not has_dampening and not sparse and spec.accepts("fused")
    trainable = [param for params in members.values() for param in params]
    supported = all(param.is_floating_point() and param.device.type in ("cpu", "cuda") for param in trainable)
    is_sharded_sgd = type(optimizer) is SGD and any(map(is_dtensor, trainable))  # Its fused kernel takes no shards.
    if not (can_fuse and trainable and supported) or is_sharded_sgd:
        return _Part(optimizer)
    on_gpu = trainable[0].device.type == "cuda"
    capturable = {"capturable": True} if on_gpu and spec.accepts("capturable") else {}
    optimizer = spec.build_groups(members, fused=True, **capturable)
    if type(optimizer) is SGD:
        optimizer.register_step_pre_hook(_init_momentum_buffers)
    return _Part(optimizer, on_gpu)


def _init_momentum_buffers(optimizer: Optimizer, *_: Any) -> None:
    """Fused SGD fails if a parameter's first gradient comes late, and keeps garbage if fp16 skips the first step.

    Without dampening, momentum that starts from zero gives the same update.
    """
    for group in optimizer.param_groups:
        for param in group["params"] if group["momentum"] else ():
            if param.grad is not None and optimizer.state[param].get("momentum_buffer") is None:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def optimizer_states(
    optimizers: Mapping[str, Optimizer], module: nn.Module, aux_modules: nn.Module
) -> dict[str, OptimizerState]:
    """By their names in a checkpoint: a phase's, and `<phase>/<group>` for each further class in that phase."""
    states = {}
    for phase, optimizer in optimizers.items():
        for index, part in enumerate(parts_of(optimizer)):
            name = f"{phase}/{part.param_groups[0].get('name', index)}" if index else phase
            states[name] = OptimizerState(part, module, aux_modules)
    return states
