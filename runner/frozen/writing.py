"""Writing a run's frozen/ folder, and the references to it. state/frozen_refs.py reads both."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner import atomic
from runner.errors import explain_write_errors
from runner.state.frozen_files import FrozenRef, file_of, is_intact
from runner.state.frozen_refs import TENSOR_KEY, describe_lost_tensors, marked, replace_frozen
from runner.state.tensor_file import DTYPES, serialize

log = logging.getLogger(__name__)


def sha256_of(tensor: Tensor) -> str:
    digest = hashlib.sha256()
    for chunk in serialize({TENSOR_KEY: tensor}):
        digest.update(chunk)
    return digest.hexdigest()


def frozen_copy(name: str, tensor: Tensor) -> Tensor:
    """A marked copy on the CPU. Any number of states may share it, so nothing may change it."""
    held = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return marked(held, FrozenRef(name, DTYPES[held.dtype], tuple(held.shape), sha256_of(held)))


def with_refs(state: Any) -> Any:
    """The state as it is stored, with a reference in place of each marked tensor."""
    return replace_frozen(state, lambda ref: ref)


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
                        log.warning("%s. It is written again from memory.", describe_lost_tensors(self.folder, [ref]))
                    self._write(file, tensor)
                self._intact[file] = _stamp(file)

    def _write(self, file: Path, tensor: Tensor) -> None:
        if not self.folder.is_dir():
            self.folder.mkdir()  # Making its parents would bring back a run that has been moved.
            atomic.sync(self.folder.parent)
        with atomic.replacing(file) as temp_path, open(temp_path, "wb") as stream:
            stream.writelines(serialize({TENSOR_KEY: tensor}))


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        info = file.stat()
    except FileNotFoundError:
        return None
    return info.st_size, info.st_mtime_ns
