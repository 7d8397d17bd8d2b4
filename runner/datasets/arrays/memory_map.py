"""NumPy files, read through a memory map where they allow it, and lazy views of their rows."""

import contextlib
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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


class _Archive(Mapping[str, Any]):
    """The arrays of an .npz file. As in NumPy, one is opened and checked only when it is asked for."""

    def __init__(self, path: Path, where: str) -> None:
        self._path, self._where = path, where
        with zipfile.ZipFile(path) as archive:
            self._arrays: dict[str, Any] = {name[:-4]: None for name in archive.namelist() if name.endswith(".npy")}

    def __getitem__(self, name: str) -> Any:
        if self._arrays[name] is None:
            with _explain_errors(self._path, self._where, f"the array {name!r} of {self._path} cannot be used"):
                self._arrays[name] = _open_member(self._path, f"{name}.npy")
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def open_arrays(path: str | Path, where: str) -> Mapping[str, Any]:
    """The arrays of an .npz file by name, or the one array of an .npy file under the name ""."""
    path = Path(path).expanduser()
    with _explain_errors(path, where, f"{path} is not a usable .npy or .npz file"), path.open("rb") as file:
        if file.read(2) == b"PK":
            return _Archive(path, where)
        file.seek(0)
        return {"": _map(path, file, *_read_header(file))}


def read_columns(path: str | Path, where: str, keys: Sequence[str], warnings: list[str]) -> dict[str, np.ndarray]:
    """The arrays named in `keys`, and those others that have a value for each row, which a user's task may read."""
    arrays = open_arrays(path, where)
    needed = [name for name in arrays if not name or name in keys] or list(arrays)
    rows = [arrays[name].shape[:1] for name in needed]
    columns = {}
    for name in arrays:
        try:
            if arrays[name].shape[:1] in rows:
                columns[name or keys[0]] = arrays[name][:].copy()
        except UsageError:
            warnings.append(f"{path}: the array {name!r} is left out, as it is pickled or damaged.")
    return columns


@contextlib.contextmanager
def _explain_errors(path: Path, where: str, problem: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{where}: cannot read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError(f"{where}: {problem}: it is damaged ({error}). Copy or save the file again.") from error
    # zipfile raises RuntimeError for an encrypted member, and NumPy the last two for a header that is no dict.
    except (ValueError, RuntimeError, SyntaxError, tokenize.TokenError) as error:
        raise UsageError(f"{where}: {problem}: {error}.") from error


def _open_member(path: Path, name: str) -> Any:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive, archive.open(name) as stream:
        member = archive.getinfo(name)
        is_stored = member.compress_type == zipfile.ZIP_STORED
        shape, _, dtype = _read_header(stream)
        if (size := math.prod(shape) * dtype.itemsize) > member.file_size - stream.tell():
            raise EOFError("it is cut short")
        if not is_stored:  # A compressed array cannot be memory-mapped, so it is loaded whole.
            if size > MAX_DECOMPRESSED_BYTES:
                raise ValueError(
                    f"it unpacks to over {MAX_DECOMPRESSED_BYTES >> 30} GiB. "
                    "Save it with np.savez, whose arrays are mapped and have no limit"
                )
            stream.seek(0)
            array = npy_format.read_array(stream)
        while stream.read(1 << 20):  # zipfile compares the CRC when it reaches the member's end.
            pass
        if not is_stored:
            return array
        file.seek(member.header_offset + 26)  # the lengths of the name and the extra field, which precede the data
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return _map(path, file, *_read_header(file))


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_v1 = npy_format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy_format.read_array_header_1_0 if is_v1 else npy_format.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code. Save numbers, or strings by astype(str)")
    return shape, fortran, dtype


def _map(path: Path, file: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: np.dtype) -> Any:
    return MappedArray(path, file.tell(), shape, dtype, fortran) if shape and all(shape) else np.empty(shape, dtype)
