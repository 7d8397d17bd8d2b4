"""Reading and writing safetensors files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from runner.state.raw_safetensors import RawSafetensors, crc32_of
from runner.state.stored_tensor import OpenFile, StoredTensor, join_rows

# What every supported release of safetensors can read. The codec stores any other dtype as bytes.
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in row-major order as flat uint8, without a copy if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # An axis of size one may have any stride and still count as contiguous, but a change of dtype needs stride one.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def serialize(
    tensors: Mapping[str, torch.Tensor | StoredTensor], metadata: Mapping[str, str] | None = None
) -> Iterator[Any]:
    """The bytes of a safetensors file, chunk by chunk, as views of the tensors' own memory.

    The library's writer refuses tied and strided tensors, and hides the errno of a full disk. Chunks can also be
    checksummed as they are written, and neither step holds the GIL.
    """
    # With the widest dtypes first, every tensor starts at a multiple of its element size.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        tensor = tensors[name]
        yield from tensor.chunks() if isinstance(tensor, StoredTensor) else [as_bytes(tensor).cpu().numpy().data]


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A file's tensors and metadata. The tensors are copies, so the file may then be replaced or deleted."""
    with safe_open(path, framework="pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}


def has_only_plain_dtypes(path: Path) -> bool:
    """Whether `open_tensors` knows them all. Another program's file may have others."""
    with safe_open(path, framework="pt") as file:
        names = file.keys()
        return all(file.get_slice(name).get_dtype() in DTYPES_BY_NAME for name in names)


def open_tensors(paths: Iterable[Path]) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """As `read_tensors`, but it reads only the headers. A name in several files is one tensor, cut by rows."""
    parts: dict[str, list[StoredTensor]] = {}
    metadata: dict[str, str] = {}
    for file in map(OpenFile, paths):
        content = RawSafetensors(file.stream)
        metadata |= content.metadata
        end = 0
        for name in sorted(content.names, key=lambda name: content.header[name]["data_offsets"]):
            entry = content.header[name]
            if not all(type(number) is int and number >= 0 for number in (*entry["shape"], *entry["data_offsets"])):
                raise ValueError(f"the shape and the offsets of {name} are not all counts")
            if entry["data_offsets"][0] != end:
                raise ValueError(f"{name} does not begin where the tensor before it ends")
            start, end = entry["data_offsets"]
            piece = file, content.start + start, end - start
            tensor = StoredTensor(DTYPES_BY_NAME[entry["dtype"]], torch.Size(entry["shape"]), (piece,))
            if tensor.nbytes != end - start:
                raise ValueError(f"the size of {name} is not that of its shape")
            parts.setdefault(name, []).append(tensor)
    return {name: join_rows(rows) for name, rows in parts.items()}, metadata


def checksum(tensor: torch.Tensor) -> str:
    """A quick way to tell two tensors apart. It is no protection for a file."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return crc32_of([as_bytes(dense).cpu().numpy().data])
