"""Optimizers that use the device's fast kernels, and whose state loads with or without them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from runner.errors import UsageError
from runner.imports import parameters as signature_of
from runner.spec.optimizers import OptimizerSpec

_OF_THIS_PROCESS = ("params", "param_names", "fused", "foreach", "capturable")


def build_optimizer(spec: OptimizerSpec, named: Sequence[tuple[str, nn.Parameter]], *, sparse: bool) -> Optimizer:
    """Fuse where torch can. On CUDA the rate then lives on the device, whether or not the step is captured."""
    optimizer = spec.build(named)
    closure = (signature_of(optimizer.step) or {}).get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(f"optimizer._target_: {type(optimizer).__name__} needs a closure, which a step does not have.")
    damped = any(group.get("dampening") for group in optimizer.param_groups)
    fusable = type(optimizer) in (Adam, AdamW, SGD) and not damped
    trained = [each for _, each in named if each.requires_grad]
    suited = all(each.is_floating_point() and each.device.type in ("cpu", "cuda") for each in trained)
    if not (trained and fusable and suited and not sparse and spec.accepts("fused")):
        return optimizer
    device = trained[0].device
    capturable = {"capturable": True} if device.type == "cuda" and spec.accepts("capturable") else {}
    optimizer = spec.build(named, fused=True, **capturable)
    if device.type == "cuda":
        for group in optimizer.param_groups:
            group["lr"] = torch.tensor(float(group["lr"]), device=device)
    if type(optimizer) is SGD:
        optimizer.register_step_pre_hook(_start_momentum)
    return optimizer


def _start_momentum(optimizer: Optimizer, *_: Any) -> None:
    """Fused SGD fails if a parameter's first gradient comes late, and keeps garbage if fp16 skips the first step.

    Without dampening, momentum that starts from zero gives the same update.
    """
    for group in optimizer.param_groups:
        for each in group["params"] if group["momentum"] else ():
            if each.grad is not None and optimizer.state[each].get("momentum_buffer") is None:
                optimizer.state[each]["momentum_buffer"] = torch.zeros_like(each)


class OptimizerState:
    """An optimizer as a state source, with each parameter's state under the parameter's name."""

    def __init__(self, optimizer: Optimizer, module: nn.Module) -> None:
        self.optimizer = optimizer
        names = {each: name for name, each in module.named_parameters()}
        flat = [each for group in optimizer.param_groups for each in group["params"]]
        self.names: dict[Any, str] = {index: names.get(each, f"#{index}") for index, each in enumerate(flat)}

    def state_dict(self) -> dict[str, Any]:
        rest = self.optimizer.state_dict()
        state, groups = rest.pop("state"), rest.pop("param_groups")
        return {
            "class": type(self.optimizer).__name__,
            "state": {self.names.get(index, index): each for index, each in state.items()},
            "groups": [{k: v for k, v in group.items() if k not in _OF_THIS_PROCESS} for group in groups],
            "rest": rest,
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Without "groups" in `stored`, the hyperparameters stay as they are."""
        if stored["class"] != (own := type(self.optimizer).__name__):
            raise UsageError(f"The stored optimizer is {stored['class']}, and its state does not suit {own}.")
        positions = {name: index for index, name in self.names.items()}
        state = {positions[name]: each for name, each in stored["state"].items() if name in positions}
        groups = self.optimizer.state_dict()["param_groups"]
        rates = [group.get("lr") for group in groups]
        for group, values in zip(groups, stored.get("groups", ()), strict=False):
            group.update(values)
        self.optimizer.load_state_dict({**stored["rest"], "state": state, "param_groups": groups})
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if rate is not None:
                group["lr"] = rate.fill_(float(group["lr"])) if isinstance(rate, Tensor) else float(group["lr"])
        # A fused kernel walks a parameter and its state as flat memory, so both need one layout (channels-last, say).
        for parameter, values in self.optimizer.state.items():
            for key, value in values.items():
                if (
                    isinstance(value, Tensor)
                    and value.shape == parameter.shape
                    and value.stride() != parameter.stride()
                ):
                    values[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
