"""Reading a state of format 2, in which a `FrozenRef` names a file in frozen/ in place of a tensor.

In memory a state has all its tensors, and an attribute marks the frozen ones. runner/frozen/ writes this format.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.errors import RunError
from runner.state.frozen_files import FrozenRef, file_of, is_intact
from runner.state.tensor_file import read_tensors

Rebuild = Callable[[Path, Collection[FrozenRef]], Mapping[str, Tensor]]
"""Given a folder and the tensors that are lost from it, this returns them by their hashes, or raises."""

TENSOR_KEY = "tensor"
_MARK = "_runner_frozen"
"""The attribute that holds a tensor's reference. It is a plain tuple, which `torch.load` and other ranks can read."""


def marked(tensor: Tensor, ref: FrozenRef) -> Tensor:
    setattr(tensor, _MARK, astuple(ref))
    return tensor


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


def replace_frozen(state: Any, replacement: Callable[[FrozenRef], Any]) -> Any:
    """The state with each reference and each marked tensor replaced."""
    if ref := ref_of(state):
        return replacement(ref)
    if not frozen_in(state):
        return state
    changed = copy.copy(state)  # Unlike a new dict, this keeps a state_dict's `_metadata`.
    changed.update({key: replace_frozen(value, replacement) for key, value in state.items()})
    return changed


def with_frozen_tensors(state: Any, folder: Path, rebuild: Rebuild | None = None) -> Any:
    """The whole state, from one that was stored. Every byte that is read from the folder is checked first."""
    refs = frozen_in(state)
    tensors = {sha256: read_frozen(folder, sha256) for sha256 in {ref.sha256 for ref in refs}}
    found = {sha256: tensor for sha256, tensor in tensors.items() if tensor is not None}
    if lost := [ref for ref in refs if ref.sha256 not in found]:
        if rebuild is None:
            raise RunError(
                f"{describe_lost_tensors(folder, lost)}. Run the training command of its run again, which "
                "rebuilds the folder from its source. A copy of a checkpoint or of a weights file needs a copy of "
                "that folder beside it."
            )
        found |= rebuild(folder, lost)
    unclaimed, by_ref = dict(found), {}
    for ref in refs:  # Tensors that are merely equal share a file, but must not come back tied.
        tensor = unclaimed.pop(ref.sha256) if ref.sha256 in unclaimed else found[ref.sha256].clone()
        by_ref[ref] = marked(tensor, ref)
    return replace_frozen(state, by_ref.__getitem__)


def read_frozen(folder: Path, sha256: str) -> Tensor | None:
    """None if its file is missing or damaged."""
    file = file_of(folder, sha256)
    try:
        return read_tensors(file)[0][TENSOR_KEY] if is_intact(file) else None
    except OSError as error:
        raise RunError(f"Cannot read {file}: {error.strerror or error}. Check the permissions and the disk.") from error


def describe_lost_tensors(folder: Path, lost: Collection[FrozenRef]) -> str:
    first = next(iter(lost))
    file = file_of(folder, first.sha256)
    how = "damaged: it does not match its checksum" if file.exists() else "missing"
    others = f", and {len(lost) - 1} more are lost" if len(lost) > 1 else ""
    return f"The frozen tensor {first.name} in {file} is {how}{others}"


def _leaves(state: Any) -> Iterator[Any]:
    if type(state) in (dict, OrderedDict):
        for value in state.values():
            yield from _leaves(value)
    else:
        yield state
