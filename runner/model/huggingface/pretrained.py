"""Recognising the models of transformers and peft in a module."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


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
