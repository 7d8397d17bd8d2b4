"""Tensors that stay in their safetensors files until some of their rows are needed."""

import math
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from runner.errors import RunError

_CHUNK_BYTES = 2**24


class OpenFile:
    """A file that stays open while a tensor refers to it, so that it can be read after its checkpoint is pruned."""

    def __init__(self, path: Path) -> None:
        self.path, self.stream = path, open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self.stream.close)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """The file is not mapped, because mapped pages would count as this process's memory."""
        while len(buffer):
            try:
                count = os.preadv(self.stream.fileno(), [buffer[:_CHUNK_BYTES]], offset)
            except OSError as error:
                raise RunError(f"Cannot read {self.path}: {error.strerror}. Check that file and its disk.") from error
            if not count:
                raise RunError(f"{self.path} was cut short while it was being read. Run the command again.")
            buffer, offset = buffer[count:], offset + count


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor that is still on the disk. It has just enough of a tensor's interface to be written to another file."""

    dtype: torch.dtype
    shape: torch.Size
    pieces: tuple[tuple[OpenFile, int, int], ...]
    """The file, offset and size of its bytes, in order. A tensor that was sharded has a piece from each rank."""
    from_device: bool = False
    was_sharded: bool = False
    order: tuple[int, ...] = ()
    """If it was not contiguous, its axes from the largest stride to the smallest. The bytes are row-major anyway."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: slice | None = None) -> torch.Tensor:
        shape = self.shape if rows is None else (rows.stop - rows.start, *self.shape[1:])
        tensor = torch.empty(shape, dtype=self.dtype)
        start = rows.start * math.prod(shape[1:]) * self.dtype.itemsize if rows else 0
        if tensor.numel():
            self._read_into(tensor.view(-1).view(torch.uint8).numpy().data, start)
        return tensor

    def chunks(self) -> Iterator[bytearray]:
        for start in range(0, self.nbytes, _CHUNK_BYTES):
            chunk = bytearray(min(_CHUNK_BYTES, self.nbytes - start))
            self._read_into(memoryview(chunk), start)
            yield chunk

    def _read_into(self, buffer: memoryview, start: int) -> None:
        for file, offset, size in self.pieces:
            count = max(0, min(size - start, len(buffer)))
            file.read_into(buffer[:count], offset + start)
            buffer, start = buffer[count:], max(0, start - size)


def join_rows(parts: Iterable[StoredTensor]) -> StoredTensor:
    first, *others = parts
    if any((part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]) for part in others):
        raise ValueError("the shards of a tensor differ in their dtypes or shapes")
    if not others:
        return first
    shape = torch.Size([sum(part.shape[0] for part in (first, *others)), *first.shape[1:]])
    return StoredTensor(first.dtype, shape, tuple(piece for part in (first, *others) for piece in part.pieces))


def read_if_stored(value: Any) -> Any:
    """A stored tensor's values. Anything else stays as it is."""
    return value.read() if isinstance(value, StoredTensor) else value
