"""Setting a layer's parameters: from an array, or with one of `torch.nn.init`'s functions."""

import fnmatch
import logging
import math
import os
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from runner.errors import UsageError, first_line, suggest
from runner.imports import check_arguments
from runner.spec.arguments import convert_arguments
from runner.spec.parameter_store import IN_LAYERS, ParameterStore
from runner.typed import check
from runner.urls import DOWNLOAD_IT, refuse_url

log = logging.getLogger(__name__)

MAX_INLINE = 2**30

Initialize: TypeAlias = bool | Literal["draws"]
"""Whether to apply initializers. A resume passes "draws" to bring the generators to where the first attempt had them.

That leaves `assign` out, since it draws nothing, and its file may be gone.
"""

_NAMES = "uniform normal trunc_normal constant ones zeros eye dirac orthogonal sparse"
_SCALED = "xavier_uniform xavier_normal kaiming_uniform kaiming_normal"
FUNCTIONS = {name: getattr(nn.init, f"{name}_") for name in f"{_NAMES} {_SCALED}".split()}


class Assign:
    """Sets a parameter to a copy of an array: `Assign([2, 2])(layer.weight)`.

    `file` is a .npy, .npz or .safetensors file, and `key` picks one of several arrays in it.
    """

    def __init__(
        self, value: Any = None, *, file: str | os.PathLike[str] | None = None, key: str | None = None
    ) -> None:
        if file is not None:
            if value is not None:
                raise UsageError("Assign takes a value or a file, not both.")
            value = _read_array(Path(file).expanduser(), key)
        elif not isinstance(value, np.ndarray | Tensor | list | tuple):
            raise TypeError(f"Assign takes an array, a list, a tuple or a tensor, but got {type(value).__name__}.")
        elif _numel(value) > MAX_INLINE:
            raise UsageError(f"An inline value may hold at most {MAX_INLINE:,} elements. Put this one in a file.")
        self.value = _to_array(value)

    def __call__(self, parameter: Tensor) -> Tensor:
        actual, expected = self.value.shape, tuple(parameter.shape)
        if [size for size in actual if size != 1] != [size for size in expected if size != 1]:
            raise UsageError(f"The value has shape {list(actual)}, but the parameter has shape {list(expected)}.")
        with torch.no_grad():
            return parameter.copy_(_cast(self.value.reshape(expected), parameter.dtype))


def _numel(value: Any) -> int:
    """The number of elements, without making the array: a list may repeat one row a million times."""
    count = 1
    for _ in range(64):  # This is NumPy's limit on axes. It also stops at a list that contains itself.
        if not isinstance(value, list | tuple) or not value:
            break
        count, value = count * len(value), value[0]
    return count * math.prod(getattr(value, "shape", ()))


def _to_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        # NumPy lacks bfloat16 and the 8-bit floats.
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy(force=True)
    try:
        array = np.array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The value is not a regular array of numbers: {first_line(error)}.") from error
    if array.dtype.kind not in "biufc":
        raise UsageError(f"The value must hold numbers, but holds strings or objects (dtype {array.dtype}).")
    if array.dtype.kind == "f" and isinstance(value, list | tuple) and array.size and np.abs(array).max() >= 2**53:
        # NumPy rounds a list to floats when it mixes integers beyond int64 with smaller ones.
        exact = np.array(value, dtype=object)
        if all(isinstance(number, int) and 0 <= number < 2**64 for number in exact.flat):
            return exact.astype(np.uint64)
    return array


def _cast(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    name = str(dtype).removeprefix("torch.")
    if dtype.is_complex:
        return torch.from_numpy(array.astype(np.complex128)).to(dtype)
    if array.dtype.kind == "c":
        raise UsageError(f"The value is complex, but the parameter is {name}.")
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            tensor = torch.from_numpy(array.astype(np.float64 if dtype is torch.float64 else np.float32)).to(dtype)
        if int(tensor.isfinite().sum()) != np.isfinite(array).sum():
            raise UsageError(f"The value holds numbers beyond ±{torch.finfo(dtype).max:g}, which do not fit {name}.")
        return tensor
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    whole = array.dtype.kind != "f" or (np.isfinite(array) & (array == np.trunc(array))).all()
    if array.size and not (whole and low <= int(array.min()) and int(array.max()) <= high):
        raise UsageError(f"The value does not fit {name}, which holds whole numbers from {low} to {high}.")
    return torch.from_numpy(array.astype(name))


def _read_array(path: Path, key: str | None) -> Any:
    def choose(names: list[str]) -> str:
        if key is None and len(names) == 1:
            return names[0]
        if key is None:
            raise UsageError(f"{path} holds {len(names)} arrays, so a key is needed. {suggest('', names)}")
        if key not in names:
            raise UsageError(f"{path} has no array {key!r}. {suggest(key, names)}")
        return key

    if path.suffix.lower() not in (".npy", ".npz", ".safetensors"):
        raise UsageError(f"{path} is not a .npy, .npz or .safetensors file.")
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as tensors:
                return tensors.get_tensor(choose(tensors.keys()))
        with path.open("rb") as stream:
            found = np.load(stream, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else found[choose(found.files)]
    except UsageError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, SafetensorError) as error:
        raise UsageError(f"{path} cannot be read: {first_line(error)}.") from error


def read_initializer(raw: Any, where: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """Check a layer's `initializer`. The result has a function's name and arguments for each parameter pattern."""
    found = {}
    for pattern, entry in check(dict[str, dict[str, Any] | str | None], raw, where).items():
        if not entry:
            continue
        at = f"{where}.{pattern}"
        entry = {"init_func": entry} if isinstance(entry, str) else entry
        if unknown := sorted(entry.keys() - {"init_func", "param", "init_type"}):
            raise UsageError(f"{at}.{unknown[0]}: there is no such key. The function's arguments go under param.")
        name = str(entry.get("init_func")).removesuffix("_")
        arguments = check(dict[str, Any], entry.get("param") or {}, f"{at}.param")
        if name == "assign":
            check_arguments(Assign, arguments, f"{at}.param")
            if (arguments.get("value") is None) == (arguments.get("file") is None):
                raise UsageError(f"{at}.param: assign needs either a value or a file.")
            for key, kind in (("value", list[Any]), ("file", str), ("key", str)):
                check(kind | None, arguments.get(key), f"{at}.param.{key}")
            refuse_url(arguments.get("file"), f"{at}.param.file", DOWNLOAD_IT)
        elif name in FUNCTIONS:
            check_arguments(FUNCTIONS[name], arguments, f"{at}.param", positional=1)
            arguments = convert_arguments(FUNCTIONS[name], arguments, f"{at}.param")
        else:
            raise UsageError(f"{at}.init_func: there is no function {name!r}. {suggest(name, [*FUNCTIONS, 'assign'])}")
        found[pattern] = name, arguments
    return found


def initialize(
    module: nn.Module,
    initializer: Mapping[str, Any],
    where: str,
    store: ParameterStore = IN_LAYERS,
    *,
    only_draws: bool = False,
) -> None:
    """Apply a layer's or a block's `initializer`."""
    for pattern, (name, arguments) in read_initializer(initializer, where).items():
        tensors = _matching_tensors(module, pattern)
        _warn_of_unsaved_buffers(module, tensors, f"{where}.{pattern}")
        has_no_matrix = pattern == "weight" and name in _SCALED.split() and all(tensor.ndim < 2 for tensor in tensors)
        if only_draws and (name == "assign" or has_no_matrix or not tensors):
            continue
        if tensors and has_no_matrix:
            # These functions need a fan-in. FATE too passes over a layer without one, such as a BatchNorm.
            log.warning(
                "%s.weight has no effect: %s needs a matrix, and %s has none.", where, name, type(module).__name__
            )
            continue
        if not tensors and name != "assign" and pattern in ("weight", "bias"):
            # FATE copies a network's initializer to each of its layers, activations included.
            log.warning("%s.%s has no effect: %s has no %s.", where, pattern, type(module).__name__, pattern)
        elif not tensors:
            known = dict(module.named_parameters())
            raise UsageError(f"{where}.{pattern}: {type(module).__name__} has no {pattern}. {suggest(pattern, known)}")
        try:
            fill = Assign(**arguments) if name == "assign" else partial(FUNCTIONS[name], **arguments)
            for tensor in tensors:
                with store.overwriting(tensor):
                    fill(tensor)
        except (ValueError, TypeError, RuntimeError, AssertionError) as error:
            raise UsageError(f"{where}.{pattern} ({name}): {first_line(error)}.") from error


def _warn_of_unsaved_buffers(module: nn.Module, tensors: list[Tensor], where: str) -> None:
    matched = {id(tensor) for tensor in tensors}
    buffers = [name for name, buffer in module.named_buffers() if id(buffer) in matched]
    if buffers and (unsaved := sorted(set(buffers) - module.state_dict().keys())):
        log.warning(
            "%s sets the buffer %s, which has persistent=False and so is not saved. A model that is loaded or resumed "
            "may lack these values. Make the buffer persistent.",
            *(where, unsaved[0]),
        )


def _matching_tensors(module: nn.Module, pattern: str) -> list[Tensor]:
    """The tensors that a pattern names. In an LSTM or a block, `weight` is every matrix and `bias` every bias."""
    named = [*module.named_parameters(), *module.named_buffers()]
    tensors = [tensor for name, tensor in named if fnmatch.fnmatchcase(name, pattern)]
    if tensors or pattern not in ("weight", "bias"):
        return tensors
    return [
        tensor
        for name, tensor in module.named_parameters()
        if pattern in name.rpartition(".")[2].split("_") and (pattern == "bias" or tensor.ndim > 1)
    ]
