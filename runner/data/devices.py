"""Choosing a device, and moving nested batches to it."""

import copy
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from runner.distributed.world import World
from runner.errors import UsageError, suggest
from runner.imports import signature


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """The device that `run.device` names. "auto" is CUDA, then MPS, then the CPU; "cuda" is this rank's GPU."""
    if name == "auto":
        # MPS is one device, and gloo cannot reach it, so the processes of a distributed job use the CPU.
        mps = torch.backends.mps.is_available() and not local_rank and World.from_environment().size == 1
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if not (match := re.fullmatch(r"(cpu|cuda|mps)(?::(\d+))?", name)):
        hint = "Did you mean 'cuda'?" if name.lower() == "gpu" else suggest(name, ["auto", "cpu", "cuda", "mps"])
        raise UsageError(f"run.device: there is no device {name!r}. {hint}")
    kind, index = match[1], int(match[2] or local_rank)
    if kind == "cpu":
        return torch.device("cpu")
    if not (torch.cuda.is_available() if kind == "cuda" else torch.backends.mps.is_available()):
        raise UsageError(f"run.device: torch {torch.__version__} finds no {kind} device here. Use run.device=auto.")
    if index >= (count := torch.cuda.device_count() if kind == "cuda" else 1):
        raise UsageError(
            f"run.device: {kind}:{index} is needed, but this machine has {count} such devices, numbered from 0. "
            "Name another, start fewer processes, or use run.device=cpu."
        )
    return torch.device(kind, index)


def has_tensor(obj: Any) -> bool:
    """Whether `obj` is a tensor, or holds one in its mappings, lists, tuples and dataclasses."""
    return any(named_tensors(obj))


def named_tensors(obj: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in nested mappings, lists, tuples and dataclasses, with its dotted path."""
    if isinstance(obj, torch.Tensor):
        yield prefix.removesuffix("."), obj
    for key, item in _items(obj):
        yield from named_tensors(item, f"{prefix}{key}.")


def move_to_device(obj: Any, device: torch.device | str | int, non_blocking: bool = False) -> Any:
    """`obj` with its tensors on `device`, in containers of the same types. What needs no move is the same object.

    An object that has a method `to` is moved by it; to the CPU, only if its attributes hold a tensor that is elsewhere.
    An integer is a CUDA index, and a negative one means stay.
    """
    if isinstance(device, int):
        if device < 0:
            return obj
        device = f"cuda:{device}"
    target = torch.device(device)

    def move(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(target, non_blocking=non_blocking)
        options = {"non_blocking": True} if non_blocking and _takes_non_blocking(item.__class__) else {}
        try:
            moved = item.to(target, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UsageError(
                f"A batch's {type(item).__name__} cannot be moved: its to({str(target)!r}) fails with {error!r}. "
                "If that method is not for devices, put the object in a plain class that has no method to."
            ) from error
        return item if moved is None else moved

    return map_movable(move, obj, _needs_move_to_cpu if target.type == "cpu" else _has_to)


def _has_to(obj: Any) -> bool:
    return callable(getattr(type(obj), "to", None))


def _needs_move_to_cpu(obj: Any) -> bool:
    """A method `to` may mean something else, as a conversion of units does, so it is not called without need."""
    if isinstance(obj, torch.Tensor):
        return True
    return _has_to(obj) and not all(tensor.is_cpu for _, tensor in named_tensors(getattr(obj, "__dict__", None)))


def map_movable(function: Callable[[Any], Any], obj: Any, is_movable: Callable[[Any], bool] = _has_to) -> Any:
    """`obj` with the function applied to its tensors, and to whatever else in it has a method `to`."""
    if is_movable(obj):
        return function(obj)
    items = dict(_items(obj))
    moved = {key: map_movable(function, item, is_movable) for key, item in items.items()}
    if all(moved[key] is item for key, item in items.items()):
        return obj
    kind: Any = type(obj)
    if isinstance(obj, tuple):
        return kind._make(moved.values()) if hasattr(obj, "_fields") else kind(list(moved.values()))
    if isinstance(obj, Mapping) and not isinstance(obj, dict) and not _copies_itself(obj):
        return kind(moved)
    # A copy keeps what a constructor would not be told, such as a defaultdict's factory.
    result = copy.copy(obj)
    for key, item in moved.items():
        if isinstance(result, MutableMapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # A dataclass may be frozen.
    return result


@functools.cache
def _takes_non_blocking(kind: Any) -> bool:
    if not inspect.isfunction(kind.to):  # A method that is written in C does not show its arguments.
        return False
    arguments = signature(kind.to).parameters.values()
    return any(argument.name == "non_blocking" or argument.kind is argument.VAR_KEYWORD for argument in arguments)


def _copies_itself(mapping: Mapping[Any, Any]) -> bool:
    """A plain shallow copy of a user's mapping would share its storage, and filling it would change the original."""
    return isinstance(mapping, MutableMapping) and hasattr(mapping, "__copy__")


def _items(obj: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(obj, Mapping):
        return obj.items()
    if isinstance(obj, list | tuple):
        return enumerate(obj)
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        names = (field.name for field in dataclasses.fields(obj))
        return [(name, getattr(obj, name)) for name in names if hasattr(obj, name)]
    return ()
