"""Converts a job file of FATE, a federated learning framework, into an experiment config."""

import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from omegaconf import OmegaConf

from runner import imports
from runner.errors import UsageError
from runner.spec.base import parse_json, plain_copy
from runner.spec.losses import LossSpec
from runner.spec.network import LayerSpec, NetworkSpec
from runner.spec.optimizers import OptimizerSpec
from runner.typed import Count, Natural, Rule, check

log = logging.getLogger(__name__)

_HEADER = """\
# @package _global_
# Converted from a FATE job. Save it as conf/experiment/NAME.yaml, and run:
#   python -m runner experiment=NAME data.path=TABLE.csv data.target=y 'data.ignore=[id]'
"""
_CATEGORY_LOSSES = ("BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "NLLLoss", "MultiMarginLoss")
_BatchSize = Annotated[int, Rule("at least 1, or -1 for the whole set", lambda value: value >= 1 or value == -1)]


def convert_job(path: str | os.PathLike[str]) -> str:
    """The YAML of an experiment with the job's network, loss, optimizer, epochs, batch size and seed."""
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Give the path of a FATE job's JSON file.") from error
    job = plain_copy(parse_json(text, str(path)), str(path))
    try:
        config, notes = _convert(job)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    for note in notes:
        log.warning("%s: %s", path, note)
    return _HEADER + "".join(f"# {note}\n" for note in notes) + OmegaConf.to_yaml(config)


def _convert(job: Any) -> tuple[dict[str, Any], list[str]]:
    """The config, and notes on what it does not carry over."""
    _refuse_unsupported(job)
    name, component = _find_component(job)
    where = f"component_parameters.common.{name}"
    network = NetworkSpec.from_fate(component.pop("nn_define"), f"{where}.nn_define")
    loss = LossSpec.from_fate(component.pop("loss", None), f"{where}.loss")
    optimizer = OptimizerSpec.from_fate(component.pop("optimizer", None), f"{where}.optimizer")
    trainer = check(dict[str, Any], component.pop("trainer", {}), f"{where}.trainer")
    options = check(dict[str, Any], trainer.get("param", {}), f"{where}.trainer.param")
    notes = []

    def take(source: dict[str, Any], key: str, kind: Any, at: str, config_key: str) -> dict[str, Any]:
        value = check(kind | None, source.pop(key, None), f"{at}.{key}")
        if value is None:
            notes.append(f"The job sets no {key}, so runner's default applies.")
        return {} if value is None else {config_key: value}

    # Schedules refer to optimizer.lr, so it is always spelt out.
    default_lr = {"lr": (imports.parameters(optimizer.factory) or {})["lr"].default}
    config = {
        "defaults": [{"override /data": "table"}, {"override /model": "layers"}, {"override /optimizer": "custom"}],
        **take(component, "torch_seed", Natural, where, "seed"),
        "data": {"input_type": "number"},
        "model": {"layers": [_drop_unset(layer.to_dict()) for layer in network.layers]},
        "loss": loss.to_dict(),
        "optimizer": {"_target_": optimizer.target} | default_lr | optimizer.arguments,
        "train": take(options, "epochs", Count, f"{where}.trainer.param", "epochs")
        | take(options, "batch_size", _BatchSize, f"{where}.trainer.param", "batch_size"),
    }
    if loss.builtin:
        config["data"]["target_type"] = "category" if loss.name in _CATEGORY_LOSSES else "number"
    else:
        notes.append("The loss is custom, so the target's type is inferred. data.target_type sets it.")
    last = network.layers[-1] if network.layers else None
    if loss.name == "CrossEntropyLoss" and isinstance(last, LayerSpec) and last.layer == "Softmax":
        notes.append(
            "Softmax comes before CrossEntropyLoss, which applies it again. The network learns better without."
        )
    if code := network.named_code() + loss.named_code():
        notes.append(f"It names Python code, which must be importable from the working directory: {json.dumps(code)}.")
    unused = [key for key, value in (component | options).items() if value is not None]
    if any(name in role for role in _mappings(job["component_parameters"].get("role"))):
        unused.append("the settings of single parties")
    if unused:
        notes.append(f"Not carried over: {json.dumps(unused)}.")
    return _escape(config), notes


def _refuse_unsupported(job: Any) -> None:
    mappings = list(_mappings(job))
    kinds = []
    if any(key.startswith("hetero_") or key == "bottom_nn_define" for node in mappings for key in node):
        kinds.append("a federated hetero job, in which several parties each hold some of the columns")
    if any("keras_version" in node or node.get("config_type") in ("keras", "nn") for node in mappings):
        kinds.append("a Keras job")
    elif any(isinstance(node.get("nn_define"), list) for node in mappings):
        kinds.append("a job whose nn_define is a list, the form from before FATE 1.10")
    if kinds:
        raise UsageError(
            f"this is {', and '.join(kinds)}. That is not supported: convert reads the PyTorch homo NN jobs of "
            "FATE 1.10 and 1.11. The network can be written by hand under model.layers."
        )


def _find_component(job: Any) -> tuple[str, dict[str, Any]]:
    common = job
    for key in ("component_parameters", "common"):
        common = common.get(key) if isinstance(common, dict) else None
    components = common.items() if isinstance(common, dict) else ()
    found = {name: value for name, value in components if isinstance(value, dict) and value.get("nn_define")}
    if not found:
        raise UsageError("it has no component_parameters.common.nn_0.nn_define. Give a job's conf file, not its DSL.")
    if len(found) == 1:
        return found.popitem()
    if "nn_0" not in found:
        raise UsageError(f"it has several networks, {list(found)}. Name the one to convert nn_0.")
    log.warning("The job has the networks %s. Only nn_0 is converted.", list(found))
    return "nn_0", found["nn_0"]


def _mappings(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _mappings(item)


def _drop_unset(layer: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in layer.items() if value is not None or key not in ("device", "dtype")}


def _escape(node: Any) -> Any:
    """Keep OmegaConf from interpolating the job's strings. Backslashes before `${` have to be doubled."""
    if isinstance(node, dict):
        return {key: _escape(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_escape(item) for item in node]
    if node == "???":
        raise UsageError("it holds the text '???', which a config would take for a missing value. Change it.")
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node
