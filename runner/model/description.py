"""A model's description: all that is needed, besides the weights, to build it again. A run has it in model.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner import imports
from runner.data.schema import Schema
from runner.datasets.options import parse_data
from runner.errors import UsageError
from runner.model.model import user_layers
from runner.model.options import parse_model
from runner.model.views import GROUPS
from runner.rundir.directory import NEWEST_RUN_FORMAT
from runner.rundir.json_files import json_safe
from runner.spec.losses import LossSpec
from runner.spec.network import NetworkSpec
from runner.spec.registry import BUILTIN
from runner.state.raw_safetensors import MALFORMED


def describe_model(config: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """`config` is resolved; the schema has the shapes."""
    return {"format": schema.format, **{group: config.get(group) for group in GROUPS}, "schema": schema.to_dict()}


def with_exact_values(description: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Take from `config` what JSON lost: keys that are no text, as in {0: cat}, and numbers that are not finite.

    A group that differs in any other way, as after an edit of config.yaml, stays as the description has it.
    """
    unequal = [group for group in GROUPS if config.get(group) != description[group]]
    exact = {group: config.get(group) for group in unequal if json_safe(config.get(group)) == description[group]}
    return {**description, **exact}


def parse_description(text: str | bytes, where: str | Path) -> dict[str, Any]:
    try:
        description: dict[str, Any] = json.loads(text)
        version = description["format"]
        if version <= NEWEST_RUN_FORMAT:
            Schema.from_dict(description["schema"])
            return {key: description[key] for key in ("format", *GROUPS, "schema")}
    except MALFORMED as error:
        raise UsageError(f"{where} is damaged: its description of the model cannot be read ({error!r}).") from error
    raise UsageError(
        f"{where} has format {version}, and this release of runner reads up to {NEWEST_RUN_FORMAT}. Upgrade runner."
    )


def named_code(description: Mapping[str, Any]) -> list[str]:
    """The Python code that a description names, apart from torch's layers and losses, and ours. None is imported."""
    options = parse_model(description["model"])
    found = [*options.imports, *imports.named_code([description[group] for group in GROUPS])]
    found += [*parse_data(description["data"]).named_code(), *Schema.from_dict(description["schema"]).named_code()]
    loss = description["loss"]
    if loss is not None and (not isinstance(loss, Mapping) or "loss_fn" in loss):  # A _target_ is found above.
        found += LossSpec.from_dict(loss).named_code()
    trusted = {f"torch.nn.{name}" for name, layer in BUILTIN.items() if layer.__module__.startswith("torch.nn.")}
    # Parse the layers only if no user code was found, since layers that it registers are unknown until it is imported.
    if options.target is None and trusted.issuperset(found):
        found += user_layers(NetworkSpec.from_dict(options.layers))
    return [name for name in dict.fromkeys(found) if name not in trusted]
