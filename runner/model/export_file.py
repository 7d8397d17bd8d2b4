"""An export: one safetensors file with a model's weights, its description, its origin and a checksum."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from runner.atomic import replacing
from runner.errors import UsageError
from runner.model.description import parse_description, with_exact_values
from runner.model.export_metadata import DESCRIPTION_KEY, EXACT_GROUPS_KEY, ORIGIN_KEY, SCHEDULED_KEY
from runner.model.origin import Origin
from runner.model.scheduled_values import ScheduledValues
from runner.model.views import GROUPS
from runner.rundir.json_files import json_safe
from runner.state import codec
from runner.state.raw_safetensors import MALFORMED
from runner.state.tensor_file import read_tensors, serialize
from runner.state.weights import encode_weights, load_weights

_CHECKSUM_KEY = "runner.sha256"


def write_export(
    out: Path,
    description: Mapping[str, Any],
    weights: Mapping[str, Any],
    origin: Origin | None,
    scheduled: ScheduledValues | None = None,
) -> None:
    tensors, metadata = encode_weights(weights, {DESCRIPTION_KEY: json.dumps(as_json := json_safe(description))})
    if groups := {group: description[group] for group in GROUPS if description[group] != as_json[group]}:
        metadata[EXACT_GROUPS_KEY] = json.dumps(codec.encode(groups)[0])
    if origin:
        metadata[ORIGIN_KEY] = origin.to_json()
    if scheduled:
        metadata[SCHEDULED_KEY] = scheduled.to_json()
    metadata[_CHECKSUM_KEY] = _checksum(tensors, metadata)
    with replacing(out) as temporary, temporary.open("wb") as file:
        file.writelines(serialize(tensors, dict(sorted(metadata.items()))))


def is_export(path: str | Path) -> bool:
    """Whether a file is an export rather than plain weights. `read_export` checks that it is intact."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length < 2**27 else b""
        return any(f'"{key}":'.encode() in header for key in (DESCRIPTION_KEY, _CHECKSUM_KEY))
    return False


def read_export(path: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """An export's description and state_dict, checked against its checksum. Nothing that it names is imported."""
    tensors, metadata = _read_file(Path(path))
    if not metadata.keys() & {DESCRIPTION_KEY, _CHECKSUM_KEY}:
        raise UsageError(f"{path} holds weights, but no description of a model. Give the run's directory or an export.")
    # The version comes first, since a later format may have another checksum.
    description = parse_description(metadata.get(DESCRIPTION_KEY, ""), path)
    if metadata.get(_CHECKSUM_KEY) != _checksum(tensors, metadata):
        raise UsageError(f"{path} is damaged: it does not match its checksum. Copy or export it again.")
    if EXACT_GROUPS_KEY in metadata:
        try:
            description = with_exact_values(description, codec.decode(json.loads(metadata[EXACT_GROUPS_KEY]), {}))
        except MALFORMED as error:
            raise UsageError(f"{path} is damaged: its {EXACT_GROUPS_KEY} cannot be read ({error!r}).") from error
    return description, load_weights(path)


def _read_file(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    try:
        path.open("rb").close()  # safetensors reports any failure to open as a missing file.
        return read_tensors(path)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}. Give a run's directory or an export.") from error
    except (SafetensorError, ValueError) as error:
        hint = "An ONNX file is for onnxruntime." if path.suffix.lower() == ".onnx" else "Copy or export it again."
        raise UsageError(f"{path} is damaged, or is not an export ({error}). {hint}") from error


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256()
    for chunk in serialize(tensors, {key: metadata[key] for key in sorted(metadata) if key != _CHECKSUM_KEY}):
        digest.update(chunk)
    return digest.hexdigest()
