"""Hashing all that an object holds. Nothing is pickled, since a pickle differs between processes and versions."""

import copyreg
import enum
import hashlib
import itertools
import json
import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.errors import UsageError
from runner.objects.code import Code, public_name
from runner.user_code.live.value_parts import generator_state

log = logging.getLogger(__name__)

_NUMBERS = frozenset({type(None), bool, int, float, complex, range, slice, type(...)})
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_UNHASHED = frozenset(
    {
        "_flat_weight_refs",  # A recurrent layer's weak references to its own weights.
        "_original_object_hash",  # transformers keeps these two, which depend on the process.
        "deprecation_warnings",
        "_checks_since_training",  # What a model of `runner.load` has warned of so far.
    }
)
"""Attributes that say nothing about an object's content, and would give it another hash at the next start."""
_CHUNK_BYTES = 2**24


class Content:
    """One walk through an object. The values in its arrays and tensors are hashed apart from all the rest.

    `where` is the class and attribute that a value was found in, such as `Rows.paths`, for messages.
    """

    def __init__(self, code: Code, *, read_arrays: bool = True) -> None:
        self.code, self._read_arrays = code, read_arrays
        self.structure, self.values = hashlib.sha256(), hashlib.sha256()
        self.seen: dict[int, tuple[int, Any]] = {}
        """By id, each object's number and the object. Holding it keeps the id from being reused."""
        self.strings: dict[str, dict[str, None]] = defaultdict(dict)
        """The distinct strings and paths in each attribute."""
        self.handles: dict[str, str] = {}
        """The type of whatever has no content to read, such as an open file, by attribute."""
        self.uncopyable: list[Any] = []

    def add(self, value: Any, where: str) -> "Content":
        if type(value) in _NUMBERS:
            self._write(ascii(value))
        elif isinstance(value, enum.Enum):
            self._add_all([type(value), value.name, value.value], where)
        elif isinstance(value, str | os.PathLike) and not hasattr(value, "read") and not isinstance(value, type):
            text = str(os.fspath(value))
            self.strings[where][text] = None
            self._write(ascii(text))
        elif type(value) is bytes:
            self._write(f"bytes {hashlib.sha256(value).hexdigest()}")
        elif isinstance(value, np.generic | np.dtype | torch.dtype | torch.device):
            self._write(f"{value.dtype} {value.item()!a}" if isinstance(value, np.generic) else str(value))
        elif type(value) is tuple:  # Whether equal tuples are one object is up to the compiler.
            self._add_all(value, where)
        elif id(value) in self.seen:
            self._write(f"again {self.seen[id(value)][0]}")
        else:
            self.seen[id(value)] = len(self.seen), value
            self._add_object(value, where)
        return self

    def hexdigest(self) -> str:
        return hashlib.sha256(self.structure.digest() + self.values.digest()).hexdigest()

    def _write(self, token: str) -> None:
        self.structure.update(f"{token}\n".encode())

    def _add_all(self, items: Iterable[Any], where: str) -> None:
        self._write("(")
        for item in items:
            self.add(item, where)
        self._write(")")

    def _add_attributes(self, attributes: Mapping[str, Any], owner: str) -> None:
        names = sorted(attributes.keys() - _UNHASHED)
        self._write(f"{len(names)} attributes")
        for name in names:
            self._write(ascii(name))
            self.add(attributes[name], f"{owner}.{name}")

    def _add_object(self, value: Any, where: str) -> None:
        kind = type(value)
        if kind is list and _NUMBERS.issuperset(map(type, value)):
            self._write(ascii(value))
        elif isinstance(value, Tensor):
            self._add_tensor(value, where)
        elif isinstance(value, np.ndarray):
            self._add_array(value, where)
        elif isinstance(value, type | FunctionType):
            name, parts = self.code.describe(value)
            self._write(ascii(name))
            self._add_attributes(parts, value.__name__)
        elif isinstance(value, ModuleType | MappingProxyType | _LOCKS[0] | _LOCKS[1]):
            self.uncopyable.append(value)
            self._write(self.code.module_name(value) if isinstance(value, ModuleType) else "unchanging")
            self._add_all(value.items() if isinstance(value, MappingProxyType) else (), where)
        else:
            self.add(kind, where)
            if isinstance(value, nn.Module):
                self._add_attributes(_module_attributes(value), kind.__name__)
            elif isinstance(value, set | frozenset):
                self._add_all(sorted(value, key=lambda item: Content(self.code).add(item, where).hexdigest()), where)
            elif (known := _known_parts(value, where)) is not None:
                self._add_all(known, where)
            else:
                self._add_reduced(value, where)

    def _add_reduced(self, value: Any, where: str) -> None:
        """Any other object is what it would hand to `pickle` or `copy`, so its own `__getstate__` is heeded."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))  # type: ignore[attr-defined]
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            self.handles[where] = type(value).__name__
            self.uncopyable.append(value)
            return
        if isinstance(reduced, str):  # It is a global, such as a built-in function or a cached one.
            name = public_name(getattr(value, "__module__", None), reduced)
            return self._add_all([name, getattr(value, "__wrapped__", None)], where)
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        self._add_all([*(arguments or ()), make if isinstance(make, type) else None], where)
        for part in state if type(state) is tuple else [state]:  # With __slots__, the state is two mappings.
            if type(part) is dict and all(type(name) is str for name in part):
                self._add_attributes(part, type(value).__name__)
            else:
                self.add(part, where)
        self._add_all(itertools.chain(items or (), pairs or ()), where)

    def _add_tensor(self, tensor: Tensor, where: str) -> None:
        if nn.parameter.is_lazy(tensor):
            return self._write(f"lazy {tensor.requires_grad}")
        if tensor.is_meta:
            raise UsageError(f"{where} holds a tensor on the meta device, which has no values. Load or initialize it.")
        is_param = isinstance(tensor, nn.Parameter)
        self._write(f"{tensor.dtype} {list(tensor.shape)} {is_param} {tensor.requires_grad and tensor.is_leaf}")
        if is_param:
            self._add_attributes(vars(tensor), "Parameter")
            self._add_all((tensor._backward_hooks or {}).values(), where)
        if not self._read_arrays:
            return
        tensor = tensor.detach()
        if tensor.layout is not torch.strided:
            tensor = tensor.to_sparse_coo().coalesce()
            return self._add_all([tensor.indices(), tensor.values()], where)
        for chunk in _chunks(tensor.dequantize() if tensor.is_quantized else tensor):
            flat = chunk.cpu().resolve_conj().resolve_neg().reshape(-1)
            flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
            self.values.update(flat.view(torch.uint8).numpy())

    def _add_array(self, array: np.ndarray, where: str) -> None:
        if array.dtype.hasobject or array.dtype.kind in "UT" or array.dtype.names or np.ma.isMaskedArray(array):
            return self._add_all([array.shape, array.tolist()], where)
        self._write(f"{array.dtype.str} {array.shape}")
        if self._read_arrays and isinstance(array, np.memmap) and array.nbytes > 2**30:
            log.info("Reading %s (%.1f GB), because a passed object counts by its content.", where, array.nbytes / 1e9)
        for chunk in _chunks(array) if self._read_arrays else ():
            self.values.update(np.ascontiguousarray(chunk).ravel().view(np.uint8).data)


def _chunks(array: Any) -> Iterable[Any]:
    """Consecutive slices of an array or a tensor, so that one that is strided or on disk is never copied whole."""
    if array.nbytes <= _CHUNK_BYTES:
        return [array]
    rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _known_parts(value: Any, where: str) -> Iterable[Any] | None:
    """What the common containers and wrappers are made of. None for any other object."""
    if type(value) in (list, dict):
        return value.items() if type(value) is dict else value
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, np.random.Generator | np.random.RandomState | torch.Generator):
        return [generator_state(value)]
    if type(value).__module__ == "tokenizers" and where.endswith("._tokenizer"):
        # A tokenizer of transformers sets this one's padding and truncation anew in each call.
        return [json.dumps(json.loads(value.to_str()) | {"padding": None, "truncation": None}).encode()]
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        # Its blocks and caches change when it is only read.
        if hasattr(value, "columns"):
            return [value.index, *value.items()]
        return [value.to_numpy(), getattr(value, "index", None), getattr(value.dtype, "categories", None)]
    return None


def _module_attributes(module: nn.Module) -> dict[str, Any]:
    """Without torch's empty registries, which differ between its versions, and the serial numbers of hooks."""
    attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_BOOKKEEPING or value}
    for name in _MODULE_BOOKKEEPING.intersection(attributes):
        if "_hooks" in name:
            attributes[name] = list(attributes[name].values())
    # A run puts all other layers in training mode, so a call of `model.eval()` in between is no change.
    if {param.requires_grad for param in module.parameters()} != {False}:
        attributes.pop("training", None)
    return attributes
