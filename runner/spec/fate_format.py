"""Converts layers and networks between our format and that of FATE, a federated learning framework."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from runner.errors import UsageError
from runner.imports import check_dotted_name
from runner.spec import operations
from runner.spec.registry import BUILTIN, REGISTERED, layer_defaults
from runner.typed import check

OPERATIONS = ("Astype", "Flatten", "Reshape", "Index", "Select", "SelectRange", "Sum", "Squeeze", "Unsqueeze")
_FATE_DEFAULTS = {"start_dim": 0, "batch_first": False}


def _fate_defaults(layer: str) -> dict[str, Any]:
    """FATE's values for the arguments that `layer_defaults` names."""
    return {key: _FATE_DEFAULTS[key] for key in layer_defaults(layer)}


def is_layer_name(name: str) -> bool:
    """Numbers are reserved for unnamed layers, and a dot separates the levels of a parameter path."""
    return bool(name) and not name.isdigit() and "." not in name


def read_custom(raw: dict[str, Any], where: str) -> tuple[str, dict[str, Any]]:
    """The dotted name and the arguments of a CustModel or a CustLoss, whose keys are popped from `raw`."""
    key = "loss_module_name" if "loss_module_name" in raw else "module_name"
    module = check(str, raw.pop(key, None), f"{where}.{key}").removesuffix(".py")
    name = check(str, raw.pop("class_name", None), f"{where}.class_name")
    return check_dotted_name(f"{module}.{name}", where), check(
        dict[str, Any], raw.pop("param", None) or {}, f"{where}.param"
    )


def read_layer(raw: Any, where: str) -> dict[str, Any]:
    layer = check(dict[str, Any], raw, where)
    if "layer" not in layer and "op" not in layer:
        raise UsageError(f"{where}: needs layer or op, with a name such as Linear.")
    if layer.get("layer") == "Flatten":  # In FATE, only `op: Flatten` starts at axis 0.
        return layer
    given = _fate_defaults(str(layer.get("layer", layer.get("op"))))
    return layer | {key: value for key, value in given.items() if key not in layer}


def write_layer(layer: str, arguments: dict[str, Any], initializer: dict[str, Any]) -> dict[str, Any]:
    if layer in OPERATIONS:
        return {**arguments, "op": layer}
    if hasattr(operations, layer):
        raise UsageError(f"FATE has no operation {layer}.")
    if layer in BUILTIN:
        return {**arguments, "layer": layer, "initializer": initializer}
    if layer in REGISTERED:
        layer = f"{REGISTERED[layer].__module__}.{REGISTERED[layer].__name__}"
    module, _, name = layer.rpartition(".")
    custom = {"module_name": module, "class_name": name, "param": arguments}
    return {**custom, "layer": "CustModel", "initializer": initializer}


def read_keys(keys: Sequence[str]) -> list[tuple[str, str | None]]:
    """The keys of an `nn_define` ("0-name") in layer order, each with its name, or None if invalid or repeated."""
    matches = [match for key in keys if (match := re.fullmatch(r"(\d{1,9})(?:-(.*))?", key))]
    if len(matches) == len(keys):
        names = {match[0]: match[2] or "" for match in sorted(matches, key=lambda match: int(match[1]))}
    else:
        names = {key: key for key in keys}
    uses = collections.Counter(names.values())
    return [(key, name if is_layer_name(name) and uses[name] == 1 else None) for key, name in names.items()]
