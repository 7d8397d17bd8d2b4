"""A model's weights as one file that other tools can read."""

import json
import logging
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from runner.atomic import replacing
from runner.errors import RunError, UsageError, explain_write_errors
from runner.state.codec import as_from_device, decode, encode, is_dense, is_from_device
from runner.state.frozen_files import folder_for
from runner.state.frozen_refs import Rebuild, with_frozen_tensors
from runner.state.raw_safetensors import CHECKSUM_KEY, EXTRA_KEY, MALFORMED, weights_checksum
from runner.state.stored_tensor import StoredTensor
from runner.state.tensor_file import DTYPES, has_only_plain_dtypes, open_tensors, read_tensors, serialize

log = logging.getLogger(__name__)

_TORCH_SUFFIXES = (".pt", ".pth", ".bin")
_FROM_DEVICE_KEY = "runner.from_device"
"""In the metadata, the keys of those extra states that are one tensor each and were on a device."""


def with_layer_versions(weights: Mapping[str, Any], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The weights with a `state_dict`'s `_metadata`. A layer that finds no version there may migrate, or refuse."""
    versioned: Any = OrderedDict(weights)
    if hasattr(state_dict, "_metadata"):
        # Loading with assign=True leaves a key there that would make the next load replace the parameters too.
        versioned._metadata = OrderedDict(
            (layer, {key: value for key, value in entry.items() if key != "assign_to_params_buffers"})
            for layer, entry in state_dict._metadata.items()
        )
    return versioned


def best_weights(state: Mapping[str, Any]) -> dict[str, Any]:
    """The best weights in a run's state, ready to load, or its last weights if nothing was validated."""
    return with_layer_versions(state["best"]["weights"] or state["model"], state["model"])


def save_weights(
    path: Path | str, state_dict: Mapping[str, Any], metadata: Mapping[str, str] | None = None, *, parents: bool = True
) -> None:
    """Write a safetensors file with a checksum, whole or not at all. `parents` is as for `mkdir` of its folder."""
    path, (tensors, header) = Path(path), encode_weights(state_dict, metadata)
    header[CHECKSUM_KEY] = _checksum(tensors, header)
    with explain_write_errors(path):
        path.parent.mkdir(parents=parents, exist_ok=True)
        with replacing(path) as temp_path, open(temp_path, "wb") as file:
            file.writelines(serialize(tensors, header))


def encode_weights(
    state_dict: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and metadata of a safetensors file. Tied tensors are stored under each of their keys."""
    header = {"format": "pt", **(metadata or {})}
    if not all(isinstance(text, str) for text in (*state_dict, *header, *header.values())):
        raise TypeError("The keys of a state_dict, and the keys and values of metadata, must be strings.")
    plain = {key: value for key, value in state_dict.items() if _is_plain(value)}
    if from_device := [key for key in plain if key.endswith("_extra_state") and is_from_device(plain[key])]:
        header[_FROM_DEVICE_KEY] = json.dumps(from_device)
    extra: Any = OrderedDict((key, value) for key, value in state_dict.items() if key not in plain)
    if hasattr(state_dict, "_metadata"):
        extra._metadata = state_dict._metadata
    tree, tensors = encode(extra, EXTRA_KEY)
    return plain | tensors, header | {EXTRA_KEY: json.dumps(tree)}


def _is_plain(value: Any) -> bool:
    return isinstance(value, StoredTensor) or (is_dense(value) and value.dtype in DTYPES)


def _checksum(tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> str:
    chunks = serialize(tensors, metadata)
    return weights_checksum(json.loads(next(chunks)[8:]), chunks)


def load_weights(path: Path | str, rebuild: Rebuild | None = None, *, lazy: bool = False) -> dict[str, Any]:
    """The state_dict in a safetensors file, or in a file of `torch.save`, on the CPU. No code in the file is run.

    With `lazy`, a safetensors file gives `StoredTensor`s.
    """
    path = Path(path)
    try:
        with open(path, "rb") as file:  # Opened here first, as safetensors reports any OS error as a missing file.
            is_safetensors = file.read(9)[8:] == b"{"  # A JSON header follows its 8-byte length.
        if path.suffix.lower() in _TORCH_SUFFIXES and not is_safetensors:
            return _load_torch(path)
        return with_frozen_tensors(_load_safetensors(path, lazy), folder_for(path), rebuild)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise UsageError(f"{path}: there is no such weights file. Check the path.") from error
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror or error}. Check the permissions and the disk.") from error


def _load_safetensors(path: Path, lazy: bool) -> dict[str, Any]:
    try:
        tensors, metadata = open_tensors([path]) if lazy and has_only_plain_dtypes(path) else read_tensors(path)
        if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _checksum(tensors, metadata):
            # This is no error, because a tool that edits tensors may keep the metadata.
            log.warning("%s does not match its checksum: it was damaged or edited after it was saved.", path)
        weights = decode(json.loads(metadata[EXTRA_KEY]), tensors) if EXTRA_KEY in metadata else OrderedDict()
        weights.update((key, value) for key, value in tensors.items() if not key.startswith(f"{EXTRA_KEY}["))
        from_device = weights.keys() & json.loads(metadata.get(_FROM_DEVICE_KEY, "[]"))
        weights.update({key: as_from_device(weights[key]) for key in from_device})
    except (SafetensorError, *MALFORMED) as error:
        raise UsageError(
            f"{path} is damaged, or is not a safetensors file ({error}). "
            f"Weights are read from .safetensors, {', '.join(_TORCH_SUFFIXES)} files."
        ) from error
    return weights


def _load_torch(path: Path) -> dict[str, Any]:
    advice = "Write it with torch.save(model.state_dict(), path)."
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is damaged, or holds Python objects whose loading could run code. {advice}"
        ) from error
    except Exception as error:  # What torch raises depends on where the file is broken.
        raise UsageError(f"{path} is damaged, or was not written by torch.save ({error!r}). {advice}") from error
    if not isinstance(weights, dict):
        raise UsageError(f"{path} holds a {type(weights).__name__}, not a state_dict. {advice}")
    nested_keys = [key for key in ("state_dict", "model_state_dict", "model") if isinstance(weights.get(key), dict)]
    if len(nested_keys) == 1:
        log.info("%s holds more than weights. Using its entry %r.", path, nested_keys[0])
        weights = weights[nested_keys[0]]
    if not all(isinstance(key, str) for key in weights) or not any(map(torch.is_tensor, weights.values())):
        raise UsageError(f"{path} holds no tensors by name: its first keys are {list(weights)[:8]}. {advice}")
    return weights
