"""Finding the tensors that do not train, and noticing when one changes after all."""

import copy
import logging
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.frozen.writing import frozen_copy
from runner.state.codec import is_dense
from runner.state.frozen_refs import frozen_in, ref_of
from runner.state.tensor_file import DTYPES, as_bytes

log = logging.getLogger(__name__)

_HINT_BYTES = 10**7


class FrozenTensors:
    """Holds one copy of each frozen tensor, which the best weights and every checkpoint share.

    A write through `.data` leaves no trace in torch's version counter, so each save compares a tensor with its copy.
    """

    def __init__(self, module: nn.Module, aux_modules: nn.ModuleDict) -> None:
        self._root = nn.ModuleDict({"model": module, **aux_modules})
        self._copies: dict[str, Tensor] = {}
        self._seen: set[str] = set()
        """The names that have a copy, and those that have turned out to change."""

    def begin(self, checkpoint: Mapping[str, Any] | None) -> None:
        """Call this once the state is restored. Buffers are frozen too, until they change."""
        stored = frozen_in({part: (checkpoint or {}).get(part) for part in self._root})
        self._copies = {ref.name: tensor for ref, tensor in stored.items()}
        self._unshare_with_modules(self._copies)
        candidates = {name: tensor for name, tensor in self._named_tensors() if _is_frozen(tensor)}
        if not stored:
            saved = {_view_key(value) for part in self._root.values() for value in part.state_dict().values()}
            self._copies = {name: frozen_copy(name, t) for name, t in candidates.items() if _view_key(t) in saved}
        self._seen = {*self._copies, *candidates}

    def share(self, weights: Any) -> Any:
        """A state_dict of the live modules, with the copies in place of the frozen tensors that are unchanged."""
        if not isinstance(weights, dict):
            return weights
        keys_by_view: dict[Hashable, list[str]] = {}
        for key, value in weights.items():
            keys_by_view.setdefault(_view_key(value), []).append(key)
        shared = copy.copy(weights)
        for name, tensor in self._named_tensors():
            if is_dense(tensor) and (keys := keys_by_view.get(_view_key(tensor))):
                if name not in self._seen and isinstance(tensor, nn.Parameter) and _is_frozen(tensor):
                    self._seen.add(name)  # A callback has frozen it.
                    self._copies[name] = frozen_copy(name, tensor)
                elif name not in self._copies or not _have_same_bits(tensor, self._copies[name]):
                    self._copies.pop(name, None)
                    continue
                shared.update(dict.fromkeys(keys, self._copies[name]))
        return shared

    def share_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """`share` for the model, the loss and the task in a run's state."""
        return {part: self.share(value) if part in self._root else value for part, value in state.items()}

    def share_earlier(self, weights: dict[str, Any], module: nn.Module) -> None:
        """Put the copies into weights that the module had earlier, wherever they are the same."""
        self._unshare_with_modules(weights)
        for key, now in self.share(module.state_dict()).items():
            then = weights.get(key)
            if ref_of(now) and then is not now and is_dense(then) and _have_same_bits(weights[key], now):
                weights[key] = now

    def _unshare_with_modules(self, held: dict[str, Any]) -> None:
        """Copy any held tensor whose memory a module has adopted in `load_state_dict`, since training may change it."""
        live = {tensor.untyped_storage().data_ptr() for _, tensor in self._named_tensors() if is_dense(tensor)}
        for key, value in held.items():
            if (ref := ref_of(value)) and value.untyped_storage().data_ptr() in live:
                held[key] = frozen_copy(ref.name, value)

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._root.named_parameters()
        yield from self._root.named_buffers()


def hint_if_mostly_frozen(module: nn.Module, aux_modules: nn.ModuleDict) -> None:
    params = list(nn.ModuleList([module, aux_modules]).parameters())
    frozen = sum(param.nbytes for param in params if _is_frozen(param))
    trained = sum(param.nbytes for param in params if param.requires_grad and is_dense(param))
    if frozen >= max(_HINT_BYTES, trained):
        log.info(
            "Only %s MB of the weights train, but every save also writes the %s MB that are frozen. "
            "With run.checkpoint.frozen=once they are stored once.",
            *(f"{size / 1e6:,.1f}" for size in (trained, frozen)),
        )


def _is_frozen(tensor: Tensor) -> bool:
    return not tensor.requires_grad and is_dense(tensor) and tensor.dtype in DTYPES and tensor.numel() > 0


def _view_key(value: Any) -> Hashable:
    """Matches a state_dict's tensor to the module's by its memory, since a wrapper may have changed its name."""
    return (value.device, value.data_ptr(), value.dtype, value.shape, value.stride()) if is_dense(value) else None


def _have_same_bits(tensor: Tensor, held: Tensor) -> bool:
    """It compares bytes, because as numbers 0.0 equals -0.0, and NaN does not equal itself."""
    if (tensor.dtype, tensor.shape) != (held.dtype, held.shape):
        return False
    one, other = as_bytes(tensor).cpu(), as_bytes(held)
    if not any(size % 8 for size in (len(one), one.storage_offset(), other.storage_offset())):
        one, other = one.view(torch.int64), other.view(torch.int64)  # These compare four times as fast.
    return torch.equal(one, other)
