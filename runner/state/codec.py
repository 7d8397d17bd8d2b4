"""Converts nested state to a JSON tree plus named tensors, and back. Unlike pickle, decoding never runs stored code."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from runner.config_nodes import AttributeDict
from runner.distributed.sparse import COMPRESSED_LAYOUTS
from runner.errors import UsageError
from runner.state.frozen_files import FrozenRef
from runner.state.shards import Shard, as_shard
from runner.state.stored_tensor import StoredTensor, read_if_stored
from runner.state.tensor_file import DTYPES, as_bytes

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_MAX_JSON_INT = 2**53
_FROM_DEVICE = "_runner_from_device"
"""An attribute of the CPU copy of a tensor that was on a device. It survives pickling, and so a trip between ranks."""


def encode(state: Any, root: str = "state", *, sharded: bool = False) -> tuple[Any, dict[str, torch.Tensor]]:
    """A tree that JSON can hold, and the tensors that it names. These share their memory with the state.

    With `sharded`, the state may hold sharded tensors, of which this rank's rows are given.
    """
    encoder = _Encoder(sharded)
    return encoder.encode_root(state, root), encoder.tensors


def map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor], state: Any, root: str = "state", *, skip_sharded: bool = False
) -> Any:
    """A copy of the state, with each tensor replaced by what the function gives for it."""
    encoder = _Encoder(skip_sharded)
    tree, skipped = encoder.encode_root(state, root), encoder.originals
    return decode(
        tree, {name: skipped[name] if name in skipped else function(t) for name, t in encoder.tensors.items()}
    )


def materialize(tensor: Any) -> torch.Tensor:
    """A `StoredTensor` as `decode` would have given it from memory. A tensor stays as it is."""
    if not isinstance(tensor, StoredTensor):
        return tensor
    return _alias(_with_axis_order(tensor.read(), tensor.order), tensor.from_device)


def _with_axis_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The same values, with the axes in this order in memory, from the largest stride to the smallest."""
    return tensor.permute(*order).contiguous().permute([*map(order.index, range(len(order)))]) if order else tensor


def is_from_device(tensor: torch.Tensor | StoredTensor) -> bool:
    """Whether the tensor is on a device, or was decoded from one that was."""
    if isinstance(tensor, StoredTensor):
        return tensor.from_device
    return not tensor.is_cpu or hasattr(tensor, _FROM_DEVICE)


def as_from_device(tensor: Any) -> Any:
    """An alias of a CPU tensor, marked as having been saved from a device."""
    return replace(tensor, from_device=True) if isinstance(tensor, StoredTensor) else _alias(tensor, True)


def _alias(tensor: torch.Tensor, from_device: bool) -> torch.Tensor:
    alias = tensor.detach()
    if from_device and alias.is_cpu:
        setattr(alias, _FROM_DEVICE, True)
    return alias


def is_dense(value: Any) -> bool:
    """Whether this is an ordinary tensor, with its elements in strided memory."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def refuse_compressed(value: Any, path: str) -> None:
    if isinstance(value, torch.Tensor) and value.layout in COMPRESSED_LAYOUTS:
        raise UsageError(
            f"{path} cannot be saved: it has the layout {value.layout}, and of the sparse layouts a checkpoint holds "
            "only COO. Convert it with to_sparse_coo(), or register a constant buffer with persistent=False."
        )


class _Encoder:
    def __init__(self, sharded: bool) -> None:
        self.sharded = sharded
        self.tensors: dict[str, torch.Tensor] = {}
        self.originals: dict[str, Any] = {}
        """The sharded tensors whose rows are among `tensors`."""
        # Tied tensors are found by address and stored once. Each entry keeps its tensor alive, so no address is reused.
        self._seen: dict[tuple[Any, ...], tuple[torch.Tensor, Any]] = {}

    def encode_root(self, state: Any, root: str) -> Any:
        try:
            return self.encode(state, root)
        except RecursionError:
            raise UsageError(f"{root} cannot be saved: it contains itself, or is nested too deeply.") from None

    def encode(self, value: Any, path: str) -> Any:
        # Types match exactly, because a subclass would come back as something else.
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return value if abs(value) <= _MAX_JSON_INT else {"type": "int", "hex": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"type": "float", "text": repr(value)}
        if kind is bytes:
            return {"type": "bytes", "hex": value.hex()}
        if kind is list:
            return self._items(value, path)
        if kind is deque:
            return {"type": "deque", "items": self._items(value, path), "maxlen": value.maxlen}
        if kind is _COLLECTIONS.get(kind.__name__):
            return {"type": kind.__name__, "items": self._items(value, path)}
        if kind is _MAPPINGS.get(kind.__name__):
            return self._mapping(value, path)
        if isinstance(value, AttributeDict):
            return self._mapping(dict(value), path) | {"attributes": True}
        if is_dense(value):
            return self._tensor(_alias(value, is_from_device(value)), path)
        if kind is StoredTensor:
            return self._tensor(materialize(value), path)
        if shard := as_shard(value):
            node = self._shard(shard, path)
            self.originals[node["name"]] = value
            return node
        if kind is FrozenRef:
            return {"type": "frozen", **vars(value), "shape": list(value.shape)}
        if kind is torch.Tensor and value.is_sparse:  # The momentum of a sparse embedding, say.
            tensors = [_alias(part, is_from_device(value)) for part in (value._indices(), value._values())]
            parts = [*tensors, value.shape, value.is_coalesced()]
            return {"type": "sparse", "items": self._items(parts, path)}
        if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return self._array(value, path)
        if kind.__module__.startswith("omegaconf.") and kind.__name__ in ("DictConfig", "ListConfig"):
            from omegaconf import OmegaConf

            return self.encode(OmegaConf.to_container(value, resolve=True), path)
        refuse_compressed(value, path)
        raise UsageError(
            f"{path} cannot be saved: a checkpoint cannot hold this {kind.__module__}.{kind.__qualname__}. "
            "Have state_dict() return numbers, text, bytes, dense tensors, NumPy arrays without objects, "
            "and plain lists, tuples, sets and dicts of these."
        )

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self.encode(item, f"{path}[{index}]") for index, item in enumerate(items)]

    def _mapping(self, value: Any, path: str) -> Any:
        items = [
            [self.encode(key, f"a key of {path}"), self.encode(item, f"{path}[{key!r}]")] for key, item in value.items()
        ]
        node = {"type": type(value).__name__, "items": items}
        if hasattr(value, "_metadata"):  # Where a module's state_dict keeps the versions of its layers.
            node["metadata"] = self.encode(value._metadata, f"{path}._metadata")
        return node

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        strides = tensor.stride()
        layout = tensor.dtype, tensor.shape, strides, tensor.is_conj(), tensor.is_neg()
        view_key = tensor.device, tensor.data_ptr(), *layout
        if tensor.numel() and view_key in self._seen:
            return self._seen[view_key][1]
        node: dict[str, Any] = {"type": "tensor"}
        if tensor.dtype in DTYPES:
            node["name"] = self._store(tensor, path)
        else:
            name = self._store(_alias(as_bytes(tensor), is_from_device(tensor)), path)
            node |= {"name": name, "dtype": str(tensor.dtype), "shape": [*tensor.shape]}
        if is_from_device(tensor):
            node["from_device"] = True
        if not tensor.is_contiguous():
            # A fused optimizer needs its state laid out like the parameter, which may be channels-last.
            node["order"] = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
        self._seen[view_key] = tensor, node
        return node

    def _shard(self, shard: Shard, path: str) -> Any:
        if not self.sharded or shard.rows.dtype not in DTYPES:
            raise UsageError(
                f"{path} cannot be saved: it is sharded, so this rank has only some of its rows. "
                "Call its full_tensor() on every rank, and save that."
            )
        node = self._tensor(_alias(shard.rows.contiguous(), is_from_device(shard.rows)), path)
        return node | {"type": "shard", "shape": list(shard.shape)}

    def _array(self, value: Any, path: str) -> Any:
        array = np.asarray(value)
        node = {"dtype": self.encode(dtype_to_descr(array.dtype), path)}
        if isinstance(value, np.generic):
            return {"type": "scalar", "hex": array.tobytes().hex(), **node}
        flat = np.require(array, requirements=["C", "W"]).reshape(-1)  # torch needs writable memory.
        name = self._store(torch.from_numpy(flat.view(np.uint8)), path)
        return {"type": "array", "name": name, "shape": list(array.shape), **node}

    def _store(self, tensor: torch.Tensor, name: str) -> str:
        while name in self.tensors:
            name += "+"
        self.tensors[name] = tensor
        return name


def decode(tree: Any, tensors: Mapping[str, Any], *, sharded: bool = False) -> Any:
    """The state that `encode` was given, built from these tensors. Tied tensors come back as one tensor.

    With `sharded`, they are one rank's, and a sharded one comes back as a `Shard`. Otherwise they are whole.
    A `StoredTensor` stays unread, unless it takes converting.
    """
    restored: dict[str, Any] = {}

    def build(node: Any) -> Any:
        if type(node) is list:
            return list(map(build, node))
        if type(node) is not dict:
            return node
        match node["type"]:
            case "tensor":
                if node["name"] not in restored:
                    restored[node["name"]] = _restore_tensor(node, tensors[node["name"]])
                return restored[node["name"]]
            case "shard":
                if node["name"] not in restored:
                    restored[node["name"]] = _restore_shard(node, tensors[node["name"]], sharded)
                return restored[node["name"]]
            case "frozen":
                return FrozenRef(node["name"], node["dtype"], tuple(node["shape"]), node["sha256"])
            case kind if kind in _MAPPINGS:
                mapping = (AttributeDict if node.get("attributes") else _MAPPINGS[kind])(dict(build(node["items"])))
                if "metadata" in node:
                    mapping._metadata = build(node["metadata"])
                return mapping
            case kind if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](build(node["items"]))
            case "deque":
                return deque(build(node["items"]), node["maxlen"])
            case "int":
                return int(node["hex"], 16)
            case "float":
                return float(node["text"])
            case "bytes":
                return bytes.fromhex(node["hex"])
            case "array":
                return _restore_array(
                    read_if_stored(tensors[node["name"]]).numpy(), build(node["dtype"]), node["shape"]
                )
            case "scalar":
                return _restore_array(bytearray.fromhex(node["hex"]), build(node["dtype"]), [])[()]
            case "sparse":
                indices, values, shape, coalesced = build(node["items"])
                indices, values = materialize(indices), materialize(values)
                sparse = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
                return _alias(sparse, is_from_device(values))
        raise ValueError(f"unknown type {node['type']!r}")

    try:
        return build(tree)
    finally:
        # `build` refers to itself, so it would keep the tensors and their open files until a garbage collection.
        restored, tensors = {}, {}


def _restore_shard(node: Mapping[str, Any], tensor: Any, sharded: bool) -> Any:
    if as_shard(tensor):
        return tensor
    tensor, shape = as_from_device(tensor) if node.get("from_device") else tensor, torch.Size(node["shape"])
    if sharded:
        return Shard(tensor, shape)
    if tensor.shape != shape:
        raise ValueError(f"the shards of {node['name']} add up to {list(tensor.shape)}, and not to {list(shape)}")
    return replace(tensor, was_sharded=True) if isinstance(tensor, StoredTensor) else tensor


def _restore_tensor(node: Mapping[str, Any], tensor: Any) -> Any:
    if "dtype" in node:
        tensor = as_bytes(read_if_stored(tensor)).view(_TORCH_DTYPES[node["dtype"]]).reshape(node["shape"])
    if order := node.get("order"):
        tensor = (
            replace(tensor, order=tuple(order)) if isinstance(tensor, StoredTensor) else _with_axis_order(tensor, order)
        )
    return as_from_device(tensor) if node.get("from_device") else tensor


def _restore_array(buffer: Any, description: Any, shape: list[int]) -> np.ndarray:
    dtype = descr_to_dtype(description)
    if dtype.hasobject:  # NumPy would treat the stored bytes as pointers.
        raise ValueError("an array of objects")
    return np.frombuffer(buffer, dtype).reshape(shape)
