"""NumPy files, read through a memory map where they allow it, and lazy views of their rows."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from runner.datasets.readers.text_file import MAX_DECOMPRESSED_BYTES
from runner.errors import UsageError


class MappedArray:
    """A memory-mapped array. Unlike `np.memmap`, it pickles as its path and offset, so workers get no copy."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, fortran: bool) -> None:
        self._location = (path.absolute(), offset, shape, dtype, fortran)
        self._array = np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")
        self.shape, self.dtype = shape, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, self._location

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.asarray(self._array[rows])


class RowView:
    """Some rows of an array, converted as they are read."""

    def __init__(self, array: Any, rows: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        self.array, self.rows, self.convert = array, rows, convert
        first = self[np.arange(1)]
        self.shape, self.dtype, self.nbytes = (len(rows), *first.shape[1:]), first.dtype, first.nbytes * len(rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.convert(self.array[self.rows[index if isinstance(index, slice) else np.asarray(index)]])


def open_arrays(path: str | Path, where: str) -> dict[str, Any]:
    """The arrays of an .npz file by name, or the one array of an .npy file under the name ""."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                file.seek(0)
                return {"": _map(path, file, *_read_header(file))}
            with zipfile.ZipFile(file) as archive:
                members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
                return {member.filename[:-4]: _open_member(path, file, archive, member) for member in members}
    except OSError as error:
        raise UsageError(f"{where}: cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{where}: {path} is not a usable .npy or .npz file: {error}.") from error


def _open_member(path: Path, file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.compress_type == zipfile.ZIP_STORED:
        file.seek(member.header_offset + 26)  # the lengths of the name and the extra field, which precede the data
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return _map(path, file, *_read_header(file))
    with archive.open(member) as stream:  # A compressed array cannot be memory-mapped, so it is loaded whole.
        shape, _, dtype = _read_header(stream)
        if math.prod(shape) * dtype.itemsize > min(MAX_DECOMPRESSED_BYTES, member.file_size):
            raise ValueError(
                f"{member.filename} is cut short, or unpacks to over {MAX_DECOMPRESSED_BYTES >> 30} GiB. "
                "Save it with np.savez, whose arrays are mapped and have no limit"
            )
        stream.seek(0)
        return npy_format.read_array(stream)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_v1 = npy_format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy_format.read_array_header_1_0 if is_v1 else npy_format.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code. Save numbers, or strings by astype(str)")
    return shape, fortran, dtype


def _map(path: Path, file: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: np.dtype) -> Any:
    return MappedArray(path, file.tell(), shape, dtype, fortran) if shape and all(shape) else np.empty(shape, dtype)
