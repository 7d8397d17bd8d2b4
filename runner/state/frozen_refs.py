"""`run.checkpoint.frozen=once`: storing each tensor that does not train once, and not in every checkpoint.

In memory a state has all its tensors, and an attribute marks the frozen ones. On the disk, each of those is a
`FrozenRef` that names a file in frozen/. train/frozen.py decides which tensors are frozen.
"""

import copy
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner import atomic
from runner.errors import RunError, explain_write_errors
from runner.state.frozen_files import FrozenRef, file_of, is_intact
from runner.state.tensor_file import DTYPES, read_tensors, serialize

log = logging.getLogger(__name__)

Rebuild = Callable[[Path, Collection[FrozenRef]], Mapping[str, Tensor]]
"""Given a folder and the tensors that are lost from it, this returns them by their hashes, or raises."""

_KEY = "tensor"
_MARK = "_runner_frozen"
"""The attribute that holds a tensor's reference. It is a plain tuple, which `torch.load` and other ranks can read."""


def sha256_of(tensor: Tensor) -> str:
    digest = hashlib.sha256()
    for chunk in serialize({_KEY: tensor}):
        digest.update(chunk)
    return digest.hexdigest()


def frozen_copy(name: str, tensor: Tensor) -> Tensor:
    """A marked copy on the CPU. Any number of states may share it, so nothing may change it."""
    held = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return _marked(held, FrozenRef(name, DTYPES[held.dtype], tuple(held.shape), sha256_of(held)))


def ref_of(value: Any) -> FrozenRef | None:
    """The reference that this is, or that it is marked with."""
    if isinstance(value, Tensor):
        return FrozenRef(*mark) if (mark := getattr(value, _MARK, None)) else None
    return value if isinstance(value, FrozenRef) else None


def frozen_in(state: Any) -> dict[FrozenRef, Any]:
    """The references and the marked tensors in nested dicts."""
    return {ref: value for value in _leaves(state) if (ref := ref_of(value))}


def has_refs(state: Any) -> bool:
    return any(isinstance(value, FrozenRef) for value in _leaves(state))


def with_refs(state: Any) -> Any:
    """The state as it is stored, with a reference in place of each marked tensor."""
    return _replace(state, lambda ref: ref)


def with_tensors(state: Any, folder: Path, rebuild: Rebuild | None = None) -> Any:
    """The whole state, from one that was stored. Every byte that is read from the folder is checked first."""
    refs = frozen_in(state)
    tensors = {sha256: read_frozen(folder, sha256) for sha256 in {ref.sha256 for ref in refs}}
    found = {sha256: tensor for sha256, tensor in tensors.items() if tensor is not None}
    if lost := [ref for ref in refs if ref.sha256 not in found]:
        if rebuild is None:
            raise RunError(
                f"{describe_loss(folder, lost)}. Run the training command of its run again, which rebuilds the folder "
                "from its source. A copy of a checkpoint or of a weights file needs a copy of that folder beside it."
            )
        found |= rebuild(folder, lost)
    unclaimed, by_ref = dict(found), {}
    for ref in refs:  # Tensors that are merely equal share a file, but must not come back tied.
        tensor = unclaimed.pop(ref.sha256) if ref.sha256 in unclaimed else found[ref.sha256].clone()
        by_ref[ref] = _marked(tensor, ref)
    return _replace(state, by_ref.__getitem__)


def read_frozen(folder: Path, sha256: str) -> Tensor | None:
    """None if its file is missing or damaged."""
    file = file_of(folder, sha256)
    try:
        return read_tensors(file)[0][_KEY] if is_intact(file) else None
    except OSError as error:
        raise RunError(f"Cannot read {file}: {error.strerror or error}. Check the permissions and the disk.") from error


def describe_loss(folder: Path, lost: Collection[FrozenRef]) -> str:
    first = next(iter(lost))
    file = file_of(folder, first.sha256)
    how = "damaged: it does not match its checksum" if file.exists() else "missing"
    others = f", and {len(lost) - 1} more are lost" if len(lost) > 1 else ""
    return f"The frozen tensor {first.name} in {file} is {how}{others}"


class FrozenWriter:
    """The one writer of a frozen/ folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._intact: dict[Path, tuple[int, int] | None] = {}

    def store(self, tensors: Mapping[FrozenRef, Tensor]) -> None:
        """Make sure that these are on the disk. A file is read only the first time, and after it has been touched."""
        for ref, tensor in tensors.items():
            file = file_of(self.folder, ref.sha256)
            with explain_write_errors(file):
                if file in self._intact and self._intact[file] == _stamp(file):
                    continue
                if not is_intact(file):
                    if file in self._intact:
                        log.warning("%s. It is written again from memory.", describe_loss(self.folder, [ref]))
                    self._write(file, tensor)
                self._intact[file] = _stamp(file)

    def _write(self, file: Path, tensor: Tensor) -> None:
        if not self.folder.is_dir():
            self.folder.mkdir()  # Making its parents would bring back a run that has been moved.
            atomic.sync(self.folder.parent)
        with atomic.replacing(file) as temp_path, open(temp_path, "wb") as stream:
            stream.writelines(serialize({_KEY: tensor}))


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        info = file.stat()
    except FileNotFoundError:
        return None
    return info.st_size, info.st_mtime_ns


def _marked(tensor: Tensor, ref: FrozenRef) -> Tensor:
    setattr(tensor, _MARK, astuple(ref))
    return tensor


def _leaves(state: Any) -> Iterator[Any]:
    if type(state) in (dict, OrderedDict):
        for value in state.values():
            yield from _leaves(value)
    else:
        yield state


def _replace(state: Any, replacement: Callable[[FrozenRef], Any]) -> Any:
    if ref := ref_of(state):
        return replacement(ref)
    if not frozen_in(state):
        return state
    changed = copy.copy(state)  # Unlike a new dict, this keeps a state_dict's `_metadata`.
    changed.update({key: _replace(value, replacement) for key, value in state.items()})
    return changed
