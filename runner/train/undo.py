"""Undoing what a forward pass has changed: after a dry run, or so that a step that failed can be run again."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.devices import named_tensors
from runner.data.loader import StepBatch
from runner.state.codec import is_dense, map_tensors, refuse_compressed
from runner.state.manager import StateDictSource
from runner.state.rng import RandomState

_SMALL_BYTES = 2**20
_BUILT_IN = ("torch.nn.", "runner.")


def modules_in(objects: Sequence[Any]) -> list[nn.Module]:
    """All modules in these objects, such as a teacher network that a plain task holds as an attribute."""
    candidates = [*objects, *(value for owner in objects for value in getattr(owner, "__dict__", {}).values())]
    roots = (root for root in candidates if isinstance(root, nn.Module))
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


@contextlib.contextmanager
def restoring_state(objects: Sequence[Any]) -> Iterator[None]:
    """Undo what a dry run does to these objects' `state_dict`s. That is all that a resume would bring back."""
    saved = []
    for source in objects:
        if isinstance(source, StateDictSource):
            state = source.state_dict()
            for path, tensor in named_tensors(state, f"{type(source).__name__}."):
                refuse_compressed(tensor, path)  # torch cannot even copy one.
            saved.append((source, copy.deepcopy(state)))
    yield
    for source, state in saved:
        source.load_state_dict(state)


class StepUndo:
    """Takes snapshots of all that a forward pass may change in `objects`: the model, the task and the loss."""

    def __init__(self, objects: Sequence[Any] = (), device: torch.device | str = "cpu") -> None:
        self.device, self.rng = torch.device(device), RandomState(device)
        modules, plain = modules_in(objects), [owner for owner in objects if not isinstance(owner, nn.Module)]
        # Built-in layers keep all that changes in buffers. A user's code may also count in its attributes.
        user_code = [owner for owner in (*modules, *plain) if not type(owner).__module__.startswith(_BUILT_IN)]
        self._namespaces: list[dict[str, Any]] = [vars(owner) for owner in user_code if hasattr(owner, "__dict__")]
        # A forward pass may change parameters too, such as those of a momentum encoder or a codebook.
        self._namespaces += [named for module in modules for named in (module._buffers, module._parameters) if named]
        self._states = [
            (source.state_dict, source.load_state_dict) for source in plain if isinstance(source, StateDictSource)
        ]
        self._states += [(module.get_extra_state, module.set_extra_state) for module in modules if _has_extra(module)]

    @torch.no_grad()
    def snapshot(self, batch: StepBatch) -> Callable[[], None]:
        """Copy the generators, parameters, buffers, attributes and the batch, and return what restores them.

        This is too slow for an ordinary step.
        """
        rng_state = self.rng.state_dict()
        columns = [micro_batch for micro_batch, _ in batch.micro_batches]
        namespaces = [(namespace, dict(namespace)) for namespace in (*self._namespaces, *columns)]
        tensors = {value for _, items in namespaces for value in items.values() if is_dense(value) and value.is_leaf}
        copies = [(tensor, tensor.detach(), _copy(tensor)) for tensor in tensors]
        states = []
        for get, load in self._states:
            with contextlib.suppress(Exception):  # A state may not exist until the first step has made it.
                states.append((load, map_tensors(Tensor.clone, get())))
        return functools.partial(self._restore, rng_state, namespaces, copies, states)

    @torch.no_grad()
    def _restore(self, rng_state: Any, namespaces: list[Any], copies: list[Any], states: list[Any]) -> None:
        for namespace, items in namespaces:
            namespace.clear()
            namespace.update(items)
        for tensor, data, before in copies:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            if not torch.equal(tensor.to(before.device), before):  # A constant may be a read-only view.
                tensor.copy_(before)
        for load, state in states:
            load(state)
        self.rng.load_state_dict(rng_state)


def _copy(tensor: Tensor) -> Tensor:
    """A large tensor goes to the host, as the device may have no room for it. A small one need not wait for that."""
    return tensor.to("cpu" if tensor.nbytes > _SMALL_BYTES else tensor.device, copy=True)


def _has_extra(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
