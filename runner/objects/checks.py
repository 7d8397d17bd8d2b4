"""Refusing the wrong things that are easily passed as a model or a dataset."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from runner.errors import UsageError

_WRAPPERS = {
    "OptimizedModule": "Pass the module from before torch.compile, and set run.compile=true.",
    "DistributedDataParallel": "Pass its `module`: under torchrun, runner wraps it.",
    "DataParallel": "Pass its `module`, and use torchrun for several devices.",
}
_PAIR_ADVICE = "Pass torch.utils.data.TensorDataset(inputs, targets), or a list of examples."


def check_module(model: Any) -> None:
    if isinstance(model, type):
        raise UsageError(f"model=: got the class {model.__name__}. Pass an instance, as in {model.__name__}().")
    if not isinstance(model, nn.Module):
        hint = f"To choose an option, put 'model={model}' among the overrides." if isinstance(model, str) else ""
        raise UsageError(f"model=: expected an nn.Module, but got a {type(model).__name__}. {hint}".rstrip())
    for module in model.modules():
        is_script = isinstance(module, torch.jit.ScriptModule)
        if advice := "Pass the module from before torch.jit." if is_script else _WRAPPERS.get(type(module).__name__):
            raise UsageError(f"model=: cannot take a {type(module).__name__}. {advice}")


def check_dataset(dataset: Any, where: str) -> None:
    if advice := _dataset_advice(dataset):
        what = f"the class {dataset.__name__}" if isinstance(dataset, type) else f"a {type(dataset).__name__}"
        raise UsageError(f"{where}: expected a dataset, but got {what}. {advice}")


def are_named_datasets(value: Any) -> bool:
    """Whether this maps names to datasets, as opposed to keys to columns."""
    is_named = isinstance(value, Mapping) and bool(value) and all(isinstance(name, str) for name in value)
    return is_named and not any(isinstance(item, Tensor | np.ndarray) for item in value.values())


def _dataset_advice(value: Any) -> str | None:
    if isinstance(value, DataLoader):
        return "Pass its `dataset`. runner makes the batches, by train.batch_size, sampler and data.collate."
    if isinstance(value, list | tuple) and value and isinstance(value[0], Dataset | DataLoader):
        return "For several validation sets, pass a mapping of names to datasets."
    if isinstance(value, type):
        return "Pass an instance of it."
    if isinstance(value, str | bytes | os.PathLike):
        return "For a file, put data=table (or images, arrays or text) and data.path=... among the overrides."
    if isinstance(value, Mapping) or _are_columns(value):
        return _PAIR_ADVICE
    if type(value).__module__.startswith("pandas"):
        return f"{_PAIR_ADVICE} Or save it as a file, for data=table."
    if isinstance(value, set | frozenset) or (isinstance(value, Iterator) and not hasattr(value, "state_dict")):
        return "It cannot be read again in the same order. Make a list of it."
    if not hasattr(value, "__iter__") and not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        return "It needs __len__ and __getitem__, or __iter__."
    return None


def _are_columns(value: Any) -> bool:
    """Whether this is `(inputs, targets)`, which would otherwise be read as two examples."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in value)
