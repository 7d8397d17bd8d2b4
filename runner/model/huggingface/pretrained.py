"""Recognising the models of transformers and peft, in a module and in a config."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

_CLASSIFIER = re.compile(r"transformers\.[\w.]*Classification\.from_pretrained")
_HUB_KEYS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def is_transformers_model(module: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_peft_model(module: object) -> bool:
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def base_of(module: Any) -> Any:
    """The model that a peft model adapts. Any other model is its own base."""
    return module.get_base_model() if is_peft_model(module) else module


def find_pretrained(module: nn.Module) -> dict[str, nn.Module]:
    """The outermost pretrained models by path. A frozen one beside one that trains, such as a teacher, is left out."""
    found: dict[str, nn.Module] = {}
    for path, child in module.named_modules():
        is_inside = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if not is_inside and (is_peft_model(child) or is_transformers_model(child)):
            found[path] = child
    trained = {path: part for path, part in found.items() if any(param.requires_grad for param in part.parameters())}
    return trained or found


def with_num_labels(node: Mapping[str, Any], size: int | None) -> Mapping[str, Any]:
    """Size a classifier's new head from the target. `from_pretrained` takes `num_labels` without declaring it."""
    if node["_target_"] == "peft.get_peft_model" and "_target_" in (inner := node.get("model") or {}):
        return {**node, "model": with_num_labels(inner, size)}
    name = node.get("pretrained_model_name_or_path") or next(iter(node.get("_args_", [])), None)
    is_sized = node.keys() & {"num_labels", "id2label", "config"}
    if not size or not name or is_sized or not _CLASSIFIER.fullmatch(str(node["_target_"])):
        return node
    try:
        config_class = importlib.import_module("transformers").PretrainedConfig
        config, _ = config_class.get_config_dict(name, **{key: node[key] for key in _HUB_KEYS if key in node})
    except (ImportError, OSError, ValueError):  # Building the model meets the same fault, and reports it.
        return node
    has_head = any(architecture.endswith("Classification") for architecture in config.get("architectures") or ())
    return node if has_head and not node.get("ignore_mismatched_sizes") else {**node, "num_labels": size}


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the progress bars and the reports of loads that the user did not ask for."""
    logs = importlib.import_module("transformers.utils.logging")
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity(logs.CRITICAL)
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()
