"""How compare_release.py reads what two versions of runner wrote, and what it counts as a difference.

The files are read without runner, so that a mistake in its own readers cannot hide a change in what it writes.
"""

import contextlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import yaml
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


class RawTensor(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Whatever `old` has that `new` lacks or has with other bits. A mapping may gain keys, but a list may not grow."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            where = f"{path}[{key!r}]" if path else str(key)
            yield from differences(value, new[key], where) if key in new else [f"{where} is missing"]
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"{path} had {len(old)} items, and now has {len(new)}"
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=False)):
            yield from differences(old_item, new_item, f"{path}[{index}]")
    elif isinstance(old, RawTensor) and isinstance(new, RawTensor):
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            yield f"{path} was {old.dtype} {old.shape}, and is now {new.dtype} {new.shape}"
        elif old.data != new.data:
            changed = sum(old_byte != new_byte for old_byte, new_byte in zip(old.data, new.data, strict=True))
            yield f"{path} ({old.dtype} {old.shape}) differs in {changed} of {len(old.data)} bytes"
    # A float's repr gives all of its bits. Unlike ==, it tells 0.0 from -0.0 and 1 from 1.0, and NaN equals NaN.
    elif repr(old) != repr(new):
        yield f"{path} was {old!r:.100}, and is now {new!r:.100}"


def signature_differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Why a call that the old API accepted may now fail or do something else. Both come from `describe_api`."""
    yield from differences(old, new)
    for name, entry in old.items():
        for param_name, param in new.get(name, {}).get("parameters", {}).items():
            if param_name not in entry.get("parameters", {}) and "default" not in param and param_name[0] != "*":
                yield f"{name} has a new required parameter {param_name!r}"


def decode_state(node: Any, tensors: dict[str, RawTensor]) -> Any:
    """A tree of state.json with its mappings as dicts, and with each tensor in place of the name it is stored under."""
    if isinstance(node, list):
        return [decode_state(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    decoded = {key: decode_state(value, tensors) for key, value in node.items()}
    if node["type"] in ("tensor", "array"):
        decoded["data"] = tensors[decoded.pop("name")]
    if node["type"] in ("dict", "OrderedDict", "Counter"):
        items = {key if isinstance(key, str | int) else repr(key): value for key, value in decoded.pop("items")}
        return items | {f"<{key}>": value for key, value in decoded.items()}
    return decoded


def read_tensors(file: Path) -> dict[str, RawTensor]:
    tensors = sorted(safetensors.deserialize(file.read_bytes()))
    return {name: RawTensor(tensor["dtype"], tensor["shape"], bytes(tensor["data"])) for name, tensor in tensors}


def read_weights(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        [header_size] = struct.unpack("<Q", stream.read(8))
        metadata = json.loads(stream.read(header_size)).get("__metadata__", {})
    # An export's checksum changes when metadata is added. The new code checks the release's when it predicts with it.
    metadata.pop("runner.sha256", None)
    for key, text in metadata.items():
        with contextlib.suppress(ValueError):
            metadata[key] = json.loads(text)
    return read_tensors(file) | {"<metadata>": metadata}


def read_checkpoint(folder: Path) -> Any:
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in read_tensors(file).items()}
    state = decode_state(json.loads((folder / "state.json").read_text()), tensors)
    # These tell where the history files ended, and so depend on the timings in them and on the event files' names.
    for key in state.get("history", {}).keys() & {"metrics_size", "last_line", "event_sizes"}:
        state["history"][key] = None
    return state


def read_history(file: Path) -> list[dict[str, Any]]:
    lines = map(json.loads, file.read_text().splitlines())
    return [{key: None if key.startswith("time/") else value for key, value in line.items()} for line in lines]


def read_scalars(folder: Path) -> dict[str, list[Any]]:
    """Every TensorBoard point by tag, so that a doubled one shows even where a server would hide it."""
    points: dict[str, list[Any]] = {}
    for file in sorted(folder.iterdir()):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    number = None if value.tag.startswith("time/") else value.simple_value
                    points.setdefault(value.tag, []).append({"step": event.step, "value": number})
    return points


def read_outputs(root: Path) -> dict[str, Any]:
    """All that must not change in the files under `root`, by relative path."""
    readers = {
        "*/metrics.jsonl": read_history,
        "*/result.json": lambda file: json.loads(file.read_text()),
        "*/weights/*.safetensors": read_weights,
        "*/tensorboard": read_scalars,
        "*/model.json": lambda file: json.loads(file.read_text()),
        "*/fingerprints.json": lambda file: json.loads(file.read_text()),
        "*/config.yaml": lambda file: yaml.safe_load(file.read_text()) | {"run": None},  # `run` has the variant's root.
        ".sweeps/*/study.json": lambda file: json.loads(file.read_text()),
        "evaluate.json": lambda file: json.loads(file.read_text()),
        "*.csv": lambda file: file.read_bytes().splitlines(keepends=True),
        "*.txt": lambda file: file.read_text(),
        "*.yaml": lambda file: yaml.safe_load(file.read_text()),
        "export.safetensors": read_weights,
    }
    outputs: dict[str, Any] = {"run directories": sorted(file.parent.name for file in root.glob("*/result.json"))}
    for pattern, read in readers.items():
        outputs |= {str(path.relative_to(root)): read(path) for path in sorted(root.glob(pattern))}
    for folder in [*sorted(root.glob("*/checkpoints")), *root.glob("outputs/own_loop")]:
        if last := max(folder.glob("step-*[0-9]"), default=None):
            outputs[str(last.relative_to(root))] = read_checkpoint(last)
    return outputs
