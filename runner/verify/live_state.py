"""Everything that a run's live objects hold, whether or not a checkpoint saves it. This finds a difference's cause."""

import contextlib
import functools
import gc
import inspect
import itertools
import logging
import operator
import random
import sys
import time
import types
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Subset

from runner.custom_schedules.torch_scheduler import TorchSchedule
from runner.datasets.options import config_key
from runner.model.model import Model
from runner.model.supervised import Supervised
from runner.schedule.scheduler import ParamScheduler
from runner.state.tensor_file import checksum
from runner.train.runner import Runner
from runner.verify.trace import Kind, Leaf, Leaves

# A dataset may hold millions of rows, so large things are sampled.
_MAX_ELEMENTS, _MAX_ITEMS, _MAX_DEPTH, _MAX_OBJECTS = 2**16, 1000, 24, 50_000
_CLOCK_SECONDS = 600
_HOLDS_USER_OBJECTS = ("runner.spec", "runner.model", "runner.datasets", "runner.schedule.binding")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def snapshot(run: Runner, callbacks: Sequence[object], modules: Collection[str]) -> Leaves:
    """`callbacks` are the user's own, and `modules` names their modules, whose globals count too."""
    walk = _Walk({param: name for name, param in run.model.named_parameters()}, modules)
    task = run.validation.evaluator.task
    walk.add("model", "model", run.model)
    for phase, optimizer in run.optimizers.items():
        walk.add("optimizer", "optimizer" if len(run.optimizers) == 1 else f"optimizer.{phase}", optimizer)
    if isinstance(task, Supervised):
        walk.add("loss", "loss", task.model.loss)
    walk.add("task", "task", task)
    for index, callback in enumerate(callbacks):
        walk.add("callback", f"callbacks[{index}]", callback)
    for name, schedule in run.scheduler:
        if isinstance(schedule, ParamScheduler):
            walk.add("schedule", f"scheduler.{name}", schedule.curve)
            walk.add("schedule", f"scheduler.{name}.target", schedule.setter)
        elif isinstance(schedule, TorchSchedule):
            walk.add("schedule", f"scheduler.{name}", schedule.schedulers)
    for split, loader in {"train": run.loader, **run.validation.val_loaders}.items():
        rows: Any = loader.split.rows
        rows = rows.dataset if type(rows) is Subset else rows
        if loader.placement != "stream":
            walk.add("dataset", config_key(split), rows)
        elif split == "train":  # A validation stream is rewound before each use.
            walk.add("stream", "data.train", rows)
    walk.add("collate", "data.collate", run.loader.split.collate)
    for name in modules:
        for key, value in _public(getattr(sys.modules.get(name), "__dict__", {})):
            walk.add("global", f"{name}.{key}", value)
    return walk.leaves


class _Walk:
    def __init__(self, param_names: dict[Any, str], modules: Collection[str]) -> None:
        self.param_names, self.modules = param_names, modules
        self.leaves: Leaves = {}
        self._seen: dict[int, object] = {}  # Each entry keeps its object alive, so that no id is reused.

    def add(self, part: str, root: str, value: object) -> None:
        """Breadth first, so that an object has its shortest path, and a large dataset's counter is reached."""
        pending = deque([(root, value, "", 0)])
        visits = 0
        while pending:
            visits += 1
            path, value, owner, depth = pending.popleft()
            # Any library's object may turn up here. One that cannot be read is left out, which costs only a hint.
            with contextlib.suppress(Exception):
                if described := _describe(value):
                    self.leaves[path] = Leaf(*described, part, owner)
                    if isinstance(value, nn.Parameter):
                        self.leaves[f"{path}.requires_grad"] = Leaf(repr(value.requires_grad), "flag", part, owner)
                elif id(value) not in self._seen and depth < _MAX_DEPTH and visits + len(pending) < _MAX_OBJECTS:
                    self._seen[id(value)] = value
                    if _package(value) not in ("builtins", "collections", "functools", "torch", "runner"):
                        owner = type(value).__name__
                    pending.extend((path + suffix, child, owner, depth + 1) for suffix, child in self._children(value))

    def _children(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            yield " (its length)", len(value)
            for index, (key, item) in enumerate(itertools.islice(value.items(), _MAX_ITEMS)):
                name = self.param_names.get(key, index) if isinstance(key, Tensor) else key
                yield f"[{name if isinstance(name, str | int | tuple) else index!r}]", item
        elif isinstance(value, list | tuple | deque):
            yield " (its length)", len(value)
            yield from ((f"[{index}]", item) for index, item in enumerate(itertools.islice(value, _MAX_ITEMS)))
        elif isinstance(value, functools.partial):
            yield "", value.func
            yield from ((f".{key}", item) for key, item in value.keywords.items())
        elif isinstance(value, types.MethodType):
            yield "", value.__self__
        elif isinstance(value, types.GeneratorType):
            yield from ((f".{key}", item) for key, item in inspect.getgeneratorlocals(value).items())
        elif isinstance(value, type | types.FunctionType):
            if value.__module__ in self.modules:
                yield from ((f".{key}", item) for key, item in _definition_state(value))
        elif not isinstance(value, types.ModuleType | logging.Logger):
            # torch's schedulers set `_opt_called` on an optimizer, and use it only for a warning.
            yield from ((f".{key}", item) for key, item in _attributes(value) if key != "_opt_called")


def _package(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _public(names: Any) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in list(names.items()) if not key.startswith("__"))


def _definition_state(definition: Any) -> Iterator[tuple[str, Any]]:
    """A class's attributes, or a function's attributes, default arguments and closure."""
    yield from _public(vars(definition))
    if isinstance(definition, types.FunctionType):
        yield "__defaults__", definition.__defaults__
        cells = (cell.cell_contents for cell in definition.__closure__ or ())
        yield from zip(definition.__code__.co_freevars, cells, strict=True)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    package = _package(value)
    if package == "runner" and not type(value).__module__.startswith(_HOLDS_USER_OBJECTS):
        return
    slots = (name for name, slot in vars(type(value)).items() if isinstance(slot, types.MemberDescriptorType))
    attributes = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        attributes = {key: item for key, item in attributes.items() if key not in _MODULE_INTERNALS}
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        yield from (value._parameters | value._modules | ({"hooks": hooks} if hooks else {})).items()
        for name, buffer in value._buffers.items():
            unsaved = name in value._non_persistent_buffers_set and buffer is not None
            yield name, _UnsavedBuffer(buffer) if unsaved else buffer
    if isinstance(value, Model):  # Each attempt makes this example batch anew, and the user has no way to save it.
        attributes.pop("_example", None)
    if isinstance(value, Optimizer):  # Loading adds defaults, and the parameters are the model's.
        attributes.pop("defaults", None)
        attributes["param_groups"] = [group | {"params": None} for group in value.param_groups]
        for key, inner in list(attributes.items()):
            if isinstance(inner, Optimizer) and any(a is b for a in value.param_groups for b in inner.param_groups):
                attributes[f"{key}.param_groups (shared with the wrapper)"] = _SharedGroups()
    yield from ((key, item) for key, item in _public(attributes) if package != "torch" or not key.startswith("_"))


class _UnsavedBuffer:
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _SharedGroups:
    """A schedule sets a wrapper's groups, so it reaches the inner optimizer only while they are the same objects."""


def _describe(value: Any) -> tuple[str, Kind] | None:
    """The text that stands for a value without parts, and its kind."""
    if isinstance(value, _UnsavedBuffer):
        return _sampled_checksum(value.tensor), "buffer"
    if isinstance(value, _SharedGroups):
        return "shared", "link"
    if isinstance(value, Tensor | np.ndarray):
        return _sampled_checksum(value), "tensor"
    if isinstance(value, float) and _is_clock(value):
        return repr(value), "clock"
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
        return repr(value[:200] if isinstance(value, str | bytes) else value), "value"
    if isinstance(value, set | frozenset):
        return f"a set of {len(value)}", "value"
    if (state := _generator_state(value)) is not None:
        return f"{zlib.crc32(repr(state).encode()):08x}", "generator"
    if isinstance(value, itertools.count):
        return repr(value), "value"
    if isinstance(value, Iterator) and isinstance(taken := getattr(value, "_num_yielded", None), int):  # A DataLoader's
        return f"at batch {taken}", "iterator"
    if isinstance(value, itertools.cycle):  # It hides its position, but keeps a list of the items that it has given.
        given = max(len(held) for held in gc.get_referents(value) if isinstance(held, list))
        return "under way" if given else "at its start", "iterator"
    if isinstance(value, Iterator) and (left := operator.length_hint(value, -1)) >= 0:
        return f"{left} items left", "iterator"
    return None


def _generator_state(value: Any) -> object:
    if isinstance(value, torch.Generator):
        return checksum(value.get_state())
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None


def _sampled_checksum(array: Any) -> str:
    if isinstance(array, np.ndarray):
        return "objects" if array.dtype.hasobject else f"{zlib.crc32(array.flat[:_MAX_ELEMENTS].tobytes()):08x}"
    rows = torch.atleast_1d(array.detach())
    return checksum(rows[: 1 + _MAX_ELEMENTS // max(1, rows.shape[1:].numel())])


def _is_clock(value: float) -> bool:
    """Whether this looks like a recent reading of a clock. A round number is more likely a setting."""
    return value != round(value, 3) and any(
        0 <= now - value < min(_CLOCK_SECONDS, now / 10) for now in (time.time(), time.monotonic())
    )
