"""A Hydra-configured PyTorch experiment runner. The names here are its public API; each is imported on first use."""

import importlib
from typing import Any

_HOMES = {
    "cli.training": ["run"],
    "cli.multirun": ["multirun"],
    "sweep.listing": ["list_runs"],
    "model.stored": ["load"],
    "errors": ["UsageError", "RunError"],
    "task": ["Loss", "Phase", "Image", "Histogram", "Audio"],
    "loggers.logger": ["Logger"],
    "state.manager": ["StateManager", "StateDictSource", "AttributeWrapper", "WriteOnlyWrapper"],
    "state.checkpoints": ["Checkpoints"],
    "state.rng": ["RandomState"],
    "schedule.scheduler": ["ParamScheduler"],
    "data.loader": ["Loader"],
    "data.batches": ["BatchBuilder", "RawField", "LabelField", "TokenField"],
    "data.devices": ["has_tensor", "move_to_device"],
    "spec.network": ["LayerSpec", "NetworkSpec"],
    "spec.losses": ["LossSpec"],
    "spec.optimizers": ["OptimizerSpec"],
    "spec.initializers": ["Assign"],
    "spec.registry": ["register_layer"],
}
_MODULES = {name: f"runner.{module}" for module, names in _HOMES.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
