"""A run works on copies. An object that it changed would have another hash, and would not find the run again."""

import copy
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.objects.content import Content

_MAX_COPIED_BYTES, _MAX_COPIED_ARRAYS = 2**26, 1000


def shared_parts(dataset: Content) -> dict[int, Any]:
    """By id, what all copies of a dataset share: its data, unless that is small, and what cannot be copied."""
    arrays = [item for _, item in dataset.seen.values() if isinstance(item, Tensor | np.ndarray)]
    arrays.sort(key=_held_bytes)
    totals = np.cumsum([_held_bytes(array) for array in arrays[:_MAX_COPIED_ARRAYS]])
    shared = arrays[np.searchsorted(totals, _MAX_COPIED_BYTES, "right") :]
    return {id(item): item for item in [*shared, *dataset.uncopyable]} | _detached(arrays)


def copy_module(module: nn.Module, content: Content, *, weights: bool = True) -> nn.Module:
    """Without `weights`, the copy's parameters take no memory until it is copied in turn."""
    memo = {id(item): item for item in content.uncopyable} | _detached(item for _, item in content.seen.values())
    params = [param for param in module.parameters() if type(param) is nn.Parameter]
    if not weights:
        stored = {id(value) for value in module.state_dict(keep_vars=True).values()}
        for param in params:
            if id(param) in stored and param.layout is torch.strided:
                memo[id(param)] = nn.Parameter(param.new_zeros(()).expand(param.shape), param.requires_grad)
    result = copy.deepcopy(module, memo)
    for original_id, (_, original) in content.seen.items():
        if (copied := memo.get(original_id, original)) is not original:
            _rebind_closures(copied, memo)
    for param in params:  # torch copies neither a parameter's attributes nor its hooks.
        if (copied := memo.get(id(param))) is not None:
            vars(copied).update(copy.deepcopy(vars(param), memo))
            for hook in (param._backward_hooks or {}).values() if param.requires_grad else ():
                copied.register_hook(_rebound(hook, memo))
    return result


def _held_bytes(array: Any) -> float:
    """What a copy would take. That of a tensor's view has the whole storage."""
    if isinstance(array, np.ndarray):
        return array.nbytes if array.flags.writeable and not isinstance(array, np.memmap) else np.inf
    return array.untyped_storage().nbytes() if array.layout is torch.strided else np.inf


def _detached(items: Iterable[Any]) -> dict[int, Any]:
    """torch refuses to copy a tensor that has a graph, such as an output that a module has kept."""
    return {id(item): item.detach().clone() for item in items if isinstance(item, Tensor) and not item.is_leaf}


def _rebind_closures(copied: Any, memo: dict[int, Any]) -> None:
    """`deepcopy` shares functions, so a `lambda x: self.layer(x)` in the copy would still call the original's layer."""
    for holder in [copied, *vars(copied).values()] if isinstance(copied, nn.Module) else [copied]:
        slots = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
        for key, item in list(slots.items() if hasattr(slots, "items") else enumerate(slots)):
            if isinstance(item, FunctionType) and (rebound := _rebound(item, memo)) is not item:
                slots[key] = rebound


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    if id(value) in memo or not isinstance(value, FunctionType | MethodType):
        return memo.get(id(value), value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, memo[id(value.__self__)]) if id(value.__self__) in memo else value
    memo[id(value)] = value  # A function can be in its own closure.
    old = [*(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
    new = [_rebound(item, memo) for item in old]
    if any(before is not after for before, after in zip(old, new, strict=True)):
        count = len(value.__closure__ or ())
        cells = tuple(map(CellType, new[:count]))
        function = FunctionType(value.__code__, value.__globals__, value.__name__, tuple(new[count:]) or None, cells)
        function.__kwdefaults__, function.__dict__ = value.__kwdefaults__, dict(vars(value))
        memo[id(value)] = function
    return memo[id(value)]
