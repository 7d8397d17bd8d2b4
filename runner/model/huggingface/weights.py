"""Saving a pretrained model or its adapters, and checking that loading them gives every weight back."""

import copy
import importlib
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from runner.data.schema import abbreviate
from runner.errors import UsageError, first_line
from runner.model.huggingface.pretrained import base_of, is_peft_model, is_transformers_model, quiet_transformers

log = logging.getLogger(__name__)

BASE = "base"
"""An adapter's subfolder for its base model's config. transformers takes a folder with a config for a whole model."""


def save_pretrained(model: Any, tokenizers: list[Any], folder: Path, final_folder: Path) -> None:
    """`folder` is going to be renamed to `final_folder`."""
    base, weights = base_of(model), model.state_dict()
    with quiet_transformers():
        for item in model, *tokenizers:
            item.save_pretrained(folder)
        if not is_transformers_model(base):  # peft also adapts plain modules, which only the user's code can build.
            return
        if not getattr(model, "peft_config", None):
            problem = _difference(weights, lambda: type(model).from_pretrained(folder, dtype=model.dtype))
        else:
            base.config.save_pretrained(folder / BASE)
            problem = _difference(weights, _adapter_loader(model, folder, base.name_or_path))
            if problem and is_peft_model(model):
                log.warning("The adapter alone is not enough (%s), so %s/ has its base model too.", problem, BASE)
                problem = _add_base(model, weights, folder, final_folder)
                for tokenizer in tokenizers:  # A pipeline looks for it beside the base model.
                    tokenizer.save_pretrained(folder / BASE)
    if problem:
        cause = "added, replaced or removed a layer"
        if getattr(model, "peft_config", None) and not is_peft_model(model):
            cause = "left a new or a trained layer out of the adapter's modules_to_save"
        raise UsageError(
            f"--format huggingface: {type(base).__name__}.from_pretrained would not give this model back ({problem}). "
            f"Has your code {cause}? Leave --format out to write one safetensors file."
        )


def _add_base(model: Any, weights: dict[str, Any], folder: Path, final_folder: Path) -> str | None:
    """For a base model that has no source, or is no longer what its source holds."""
    for config in model.peft_config.values():
        config.base_model_name_or_path, config.revision = str(final_folder / BASE), None
    model.save_pretrained(folder, save_embedding_layers=False)
    load = _adapter_loader(model, folder, str(folder / BASE))
    (base_of(model) if model.active_peft_config.is_prompt_learning else model.unload()).save_pretrained(folder / BASE)
    return _difference(weights, load)


def _adapter_loader(model: Any, folder: Path, source: str) -> Callable[[], Any]:
    base = base_of(model)
    revision = next(iter(model.peft_config.values())).revision
    # peft gives each adapter but the default one a subfolder.
    paths = {name: str(folder / name if (folder / name).is_dir() else folder) for name in model.peft_config}

    def load() -> Any:
        if not source:
            raise ValueError("its base model was not loaded by name")
        loaded = type(base).from_pretrained(
            source, config=copy.deepcopy(base.config), dtype=base.dtype, revision=revision
        )
        for name, path in paths.items():
            if is_peft_model(model) and not is_peft_model(loaded):
                loaded = importlib.import_module("peft").PeftModel.from_pretrained(loaded, path, name)
            else:
                loaded.load_adapter(path, name)
        return loaded

    return load


def _difference(weights: dict[str, Any], load: Callable[[], Any]) -> str | None:
    """A clause that says how the loaded model differs from `weights`, or None if it has them all."""
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = load().state_dict()
    except Exception as error:  # The libraries and the Hub have no common base for their errors.
        return first_line(error)
    lost = [
        key
        for key, value in weights.items()
        if isinstance(value, torch.Tensor)
        and ".original_module." not in key  # peft keeps the unused first version of a layer that it trains whole.
        and not (key in loaded and torch.equal(value, loaded[key].to(value)))
    ]
    if lost:
        return f"{abbreviate(lost, 3)} would be lost"
    # An encoder that was built without its pooler gets one back, which leaves its hidden states as they are.
    added = [key for key in loaded if key not in weights and "pooler." not in key]
    return f"{abbreviate(added, 3)} would be added" if added else None
