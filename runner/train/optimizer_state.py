"""An optimizer's state in a form that loads on any device, with or without fused kernels."""

import contextlib
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from runner.data.devices import named_tensors
from runner.errors import UsageError
from runner.state.codec import is_dense
from runner.state.device_loading import return_to_device
from runner.train import optimizer_groups
from runner.train.optimizer_groups import group_sizes, is_standard

log = logging.getLogger(__name__)

FUSABLE = (Adam, AdamW, SGD)
_UNSAVED_GROUP_KEYS = ("params", "param_names", "fused", "foreach", "capturable")


class OptimizerState:
    """A state source that stores each parameter's state under the parameter's name, not under its position.

    A parameter outside the model is called `#<position>`. If it is in `aux_modules`, its name there is stored too.
    """

    def __init__(self, optimizer: Optimizer, module: nn.Module, aux_modules: nn.Module | None = None) -> None:
        self.optimizer, self._initial_values = optimizer, optimizer_groups.group_values(optimizer)
        names = {param: name for name, param in module.named_parameters()}
        self._model_names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        self.params = params = [param for group in optimizer.param_groups for param in group["params"]]
        self.device = params[0].device if params else torch.device("cpu")
        self.names: dict[Any, str] = {index: names.get(param, f"#{index}") for index, param in enumerate(params)}
        aux = {param: name for name, param in aux_modules.named_parameters()} if aux_modules is not None else {}
        self.aux_names = {
            f"#{at}": aux[param] for at, param in enumerate(params) if param in aux and param not in names
        }

    def state_dict(self) -> dict[str, Any]:
        if not hasattr(self.optimizer, "state_dict"):
            raise UsageError(
                f"The optimizer {type(self.optimizer).__name__} has no state_dict(), which a checkpoint needs. "
                "A wrapper can pass state_dict() and load_state_dict() on to the optimizer that it holds."
            )
        rest = self.optimizer.state_dict()
        if not is_standard(rest):
            return {"class": type(self.optimizer).__name__, "state": {}, "groups": [], "rest": rest}
        state, groups = rest.pop("state"), rest.pop("param_groups")
        by_position = {index: values for index, values in state.items() if index in self.names}
        optional = {
            # Some optimizers, such as MADGRAD, keep a counter beside the parameters' states, under a key of their own.
            "shared": {key: values for key, values in state.items() if key not in self.names},
            "aux_names": self.aux_names,
            "param_dtypes": {
                self.names[index]: str(self.params[index].dtype)
                for index, values in by_position.items()
                if _has_other_dtype(values, self.params[index])
            },
        }
        counter_keys = optimizer_groups.counter_keys(self.optimizer, self._initial_values)
        return {
            "class": type(self.optimizer).__name__,
            "state": {self.names[index]: values for index, values in by_position.items()},
            "groups": [{k: v for k, v in group.items() if k not in _UNSAVED_GROUP_KEYS} for group in groups],
            "rest": rest,
            **{key: value for key, value in optional.items() if value},
            **({} if counter_keys is None else {"counter_keys": counter_keys}),
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """A warm start gives "source_groups" in place of "groups", and the hyperparameters then stay as they are.

        `without_hyperparameters` explains the other keys that it adds.
        """
        is_warm_start, fresh = "source_groups" in stored, self.optimizer.state_dict()
        if is_warm_start and (reason := self._why_unsuited(stored, fresh)):
            return log.info(
                "init.source: its state of the optimizer %s is left out, because %s.", stored["class"], reason
            )
        if stored["class"] != (own := type(self.optimizer).__name__):
            raise UsageError(f"The stored optimizer is {stored['class']}, and its state does not suit {own}.")
        if not is_standard(fresh):
            rest = stored["rest"]
            if stored.get("is_reconfigured"):
                rest = optimizer_groups.with_own_hyperparameters(self.optimizer, rest)
            self.optimizer.load_state_dict(return_to_device(rest, self.device))
            return
        if stored.get("expects_same_lr"):
            optimizer_groups.warn_of_reset_rate(self.optimizer, stored["source_groups"])
        positions = self._positions(stored)
        state = {index: stored["state"][name] for name, index in positions.items()}
        stored_groups = optimizer_groups.counters(self.optimizer, stored) if is_warm_start else stored.get("groups", [])
        groups = fresh["param_groups"]
        own_lrs = [group.get("lr") for group in groups]
        # torch moves each parameter's state to its device, but nothing else.
        stored_groups, rest, shared = return_to_device(
            (stored_groups, stored["rest"], self._shared(stored)), self.device
        )
        for group, values in zip(groups, stored_groups, strict=False):
            group.update(values)
        # Newer torch warns that it will stop casting. State must still follow a parameter whose dtype has changed.
        with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(False):
            self.optimizer.load_state_dict({**rest, "state": state | shared, "param_groups": groups})
        # The learning rate keeps the form that it has here, whether it was stored as a tensor or as a float.
        for group, lr in zip(self.optimizer.param_groups, own_lrs, strict=True):
            if lr is not None:
                group["lr"] = lr.fill_(float(group["lr"])) if isinstance(lr, Tensor) else float(group["lr"])
        # torch casts the state to the parameter's dtype, which would round float32 moments of a bfloat16 weight.
        for name, index in positions.items():
            if stored.get("param_dtypes", {}).get(name) == str((param := self.params[index]).dtype):
                _undo_cast(self.optimizer.state.get(param), state[index])
        if isinstance(self.optimizer, FUSABLE) or any(group.get("fused") for group in groups):
            self._match_layouts()

    def _why_unsuited(self, stored: dict[str, Any], fresh: Any) -> str | None:
        if stored["class"] != (own := type(self.optimizer).__name__):
            return f"this run has {own} in its place"
        if not is_standard(fresh) and group_sizes(stored["rest"]) != group_sizes(fresh):
            return "it had other parameters"
        return None

    def _match_layouts(self) -> None:
        """A fused kernel walks a parameter and its state as flat memory, so both need one layout, as channels-last."""
        for param, values in self.optimizer.state.items():
            for key, value in values.items() if isinstance(param, Tensor) else ():
                if is_dense(value) and value.shape == param.shape and value.stride() != param.stride():
                    values[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)

    def _positions(self, stored: dict[str, Any]) -> dict[str, int]:
        """The position of each stored state's parameter, in the stored order. Those that have none are left out."""
        # Freezing parameters in a warm start moves the others, so a name in the loss or task goes before a number.
        aux_names = stored.get("aux_names", {})
        own_aux_names = self.aux_names if aux_names else {}  # An older checkpoint has only the numbers.
        own = {own_aux_names.get(name, name): index for index, name in self.names.items()}
        found = {}
        for key, values in stored["state"].items():
            if (name := aux_names.get(key, key)) in own:
                if self._fits(values, self.params[own[name]]):
                    found[key] = own[name]
                else:
                    log.info("The optimizer's state of %s has another shape, and is left out.", name)
        return found

    def _shared(self, stored: dict[str, Any]) -> dict[Any, Any]:
        """The state that belongs to no parameter. An older checkpoint has it among the parameters' states."""
        others = (key for key in stored["state"] if key not in self._model_names and not str(key).startswith("#"))
        return stored.get("shared") or {key: stored["state"][key] for key in others}

    def _fits(self, values: dict[str, Any], param: Tensor) -> bool:
        """The fused kernels of these classes do not check shapes, and would read past the end of their state."""
        if type(self.optimizer) not in FUSABLE or not isinstance(values, dict):
            return True
        moments = (values.get(key) for key in ("exp_avg", "momentum_buffer"))
        return all(moment is None or moment.shape == param.shape for moment in moments)


def _has_other_dtype(values: Any, param: Tensor) -> bool:
    return any(tensor.dtype != param.dtype for path, tensor in named_tensors(values) if path != "step")


def _undo_cast(loaded: Any, stored: Any) -> None:
    """Put the stored tensors back into a parameter's state, wherever loading has given them another dtype."""
    if isinstance(loaded, dict) and isinstance(stored, dict):
        keys = (loaded.keys() & stored.keys()) - {"step"}
    elif isinstance(loaded, list) and isinstance(stored, list) and len(loaded) == len(stored):
        keys = set(range(len(loaded)))
    else:
        return
    for key in keys:
        now, then = loaded[key], stored[key]
        if isinstance(now, Tensor) and type(then) is type(now) and now.dtype != then.dtype:
            loaded[key] = then.to(now.device)
        else:
            _undo_cast(now, then)
