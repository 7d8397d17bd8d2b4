"""Undoing what a forward pass has changed, so that a step that failed half-way can be run again."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.loader import StepBatch
from runner.state.codec import is_dense, map_tensors
from runner.state.manager import StateDictSource
from runner.state.rng import RandomState

_SMALL_BYTES = 2**20
_BUILT_IN = ("torch.nn.", "runner.")


def modules_in(objects: Sequence[Any]) -> list[nn.Module]:
    """All modules in these objects, such as a teacher network that a plain task holds as an attribute."""
    candidates = [*objects, *(value for owner in objects for value in getattr(owner, "__dict__", {}).values())]
    roots = (root for root in candidates if isinstance(root, nn.Module))
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


class Rollback:
    """`objects` are the model, the task and the loss. Their parameters are left out: only an optimizer changes them."""

    def __init__(self, objects: Sequence[Any] = (), device: torch.device | str = "cpu") -> None:
        self.device, self.rng = torch.device(device), RandomState(device)
        modules, plain = modules_in(objects), [owner for owner in objects if not isinstance(owner, nn.Module)]
        # Built-in layers keep all that changes in buffers. A user's code may also count in its attributes.
        user_code = [owner for owner in (*modules, *plain) if not type(owner).__module__.startswith(_BUILT_IN)]
        self._namespaces: list[dict[str, Any]] = [vars(owner) for owner in user_code if hasattr(owner, "__dict__")]
        self._namespaces += [module._buffers for module in modules if module._buffers]
        self._states = [
            (source.state_dict, source.load_state_dict) for source in plain if isinstance(source, StateDictSource)
        ]
        self._states += [(module.get_extra_state, module.set_extra_state) for module in modules if _has_extra(module)]

    @torch.no_grad()
    def snapshot(self, batch: StepBatch, *, full: bool) -> Callable[[], None]:
        """Copy the generators, buffers and attributes, and return what restores them.

        Without `full`, this is cheap enough for every step, and reads nothing from the device. It then leaves out
        tensors over 1 MiB and those of the batch, and calls no `state_dict`.
        """
        rng_state = self.rng.state_dict()
        columns = [micro_batch for micro_batch, _ in batch.micro_batches]
        namespaces = [(namespace, dict(namespace)) for namespace in (*self._namespaces, *columns)]
        watched = (*self._namespaces, *columns) if full else self._namespaces
        values = (value for namespace in watched for value in namespace.values())
        copies = _copy([value for value in values if is_dense(value) and not value.requires_grad], large_too=full)
        states = []
        for get, load in self._states if full else ():
            with contextlib.suppress(Exception):  # A state may not exist until the first step has made it.
                states.append((load, map_tensors(Tensor.clone, get())))
        return functools.partial(self._restore, rng_state, namespaces, copies, states)

    @torch.no_grad()
    def _restore(self, rng_state: Any, namespaces: list[Any], copies: list[Any], states: list[Any]) -> None:
        for namespace, items in namespaces:
            namespace.clear()
            namespace.update(items)
        for tensors, joined in copies:
            for tensor, before in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
                if not torch.equal(tensor.flatten().cpu(), before.cpu()):  # A constant may be a read-only view.
                    tensor.copy_(before.view(tensor.shape))
        for load, state in states:
            load(state)
        self.rng.load_state_dict(rng_state)


def _copy(tensors: list[Tensor], large_too: bool) -> list[tuple[list[Tensor], Tensor]]:
    """Groups of tensors, each with one flat copy. Joining takes one kernel, where cloning would take one for each."""
    small: dict[Any, list[Tensor]] = {}
    copies = []
    for tensor in tensors:
        if tensor.nbytes <= _SMALL_BYTES:
            small.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        elif large_too:
            copies.append(([tensor], tensor.to("cpu", copy=True).flatten()))  # The device may have no room for it.
    return copies + [(group, torch.cat([tensor.flatten() for tensor in group])) for group in small.values()]


def _has_extra(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
