"""An optimizer's state in a form that loads on any device, with or without fused kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.errors import UsageError
from runner.imports import parameters
from runner.state.codec import is_dense
from runner.state.device_loading import return_to_device

_UNSAVED_GROUP_KEYS = ("params", "param_names", "fused", "foreach", "capturable")
_SCHEDULED_GROUP_KEYS = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"}


class OptimizerState:
    """A state source that stores each parameter's state under the parameter's name, not under its position."""

    def __init__(self, optimizer: Optimizer, module: nn.Module) -> None:
        self.optimizer = optimizer
        names = {param: name for name, param in module.named_parameters()}
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self.device = params[0].device if params else torch.device("cpu")
        self.names: dict[Any, str] = {index: names.get(param, f"#{index}") for index, param in enumerate(params)}

    def state_dict(self) -> dict[str, Any]:
        rest = self.optimizer.state_dict()
        if not _is_standard(rest):  # A wrapper of other optimizers may have a layout of its own.
            return {"class": type(self.optimizer).__name__, "state": {}, "groups": [], "rest": rest}
        state, groups = rest.pop("state"), rest.pop("param_groups")
        # Some optimizers, such as MADGRAD, keep a counter beside the parameters' states, under a key of their own.
        shared = {key: values for key, values in state.items() if key not in self.names}
        return {
            "class": type(self.optimizer).__name__,
            "state": {self.names[index]: values for index, values in state.items() if index in self.names},
            "groups": [{k: v for k, v in group.items() if k not in _UNSAVED_GROUP_KEYS} for group in groups],
            "rest": rest,
            **({"shared": shared} if shared else {}),
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Without "groups" in `stored`, the hyperparameters stay as they are.

        A warm start may give the groups as "counters" instead, of which only what is no hyperparameter is loaded.
        """
        if stored["class"] != (own := type(self.optimizer).__name__):
            raise UsageError(f"The stored optimizer is {stored['class']}, and its state does not suit {own}.")
        if not _is_standard(self.optimizer.state_dict()):
            self.optimizer.load_state_dict(return_to_device(stored["rest"], self.device))
            return
        positions = {name: index for index, name in self.names.items()}
        state = {positions[name]: values for name, values in stored["state"].items() if name in positions}
        groups = self.optimizer.state_dict()["param_groups"]
        own_lrs = [group.get("lr") for group in groups]
        # An older checkpoint has the shared entries among the parameters' states, each of which is a dict.
        shared = {key: value for key, value in stored["state"].items() if not isinstance(value, dict)}
        # torch moves each parameter's state to its device, but nothing else.
        stored_groups, rest, shared = return_to_device(
            (stored.get("groups") or self._counters(stored), stored["rest"], stored.get("shared", shared)), self.device
        )
        for group, values in zip(groups, stored_groups, strict=False):
            group.update(values)
        self.optimizer.load_state_dict({**rest, "state": state | shared, "param_groups": groups})
        # The learning rate keeps the form that it has here, whether it was stored as a tensor or as a float.
        for group, lr in zip(self.optimizer.param_groups, own_lrs, strict=True):
            if lr is not None:
                group["lr"] = lr.fill_(float(group["lr"])) if isinstance(lr, Tensor) else float(group["lr"])
        # A fused kernel walks a parameter and its state as flat memory, so both need one layout (channels-last, say).
        for param, values in self.optimizer.state.items():
            for key, value in values.items() if isinstance(param, Tensor) else ():
                if is_dense(value) and value.shape == param.shape and value.stride() != param.stride():
                    values[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)

    def _counters(self, stored: dict[str, Any]) -> list[dict[str, Any]]:
        """Some optimizers, such as schedule-free ones, keep state in their groups, beside their arguments."""
        constructors = (parameters(cls) or () for cls in type(self.optimizer).__mro__)
        hyperparameters = _SCHEDULED_GROUP_KEYS.union(*constructors)
        by_name = {group.get("name"): group for group in stored.get("counters", ())}
        groups = (by_name.get(group.get("name"), {}) for group in self.optimizer.param_groups)
        return [{key: value for key, value in group.items() if key not in hyperparameters} for group in groups]


def _is_standard(state_dict: dict[str, Any]) -> bool:
    return "state" in state_dict and "param_groups" in state_dict
