"""Predictions that the user's task makes itself, with `predict_step(model, batch)`."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor

from runner import imports
from runner.data.loader import Loader
from runner.errors import UsageError
from runner.model.model import Model
from runner.model.preparation import build_task, find_aux_modules


def has_predict_step(node: dict[str, Any] | None) -> bool:
    """The task is not built for this, since a model that predicts by its `forward` needs none."""
    if not node or "_target_" not in node:
        return False
    try:
        target = imports.locate(node["_target_"], "task._target_")
    except UsageError:
        return False
    method = getattr(target, "predict_step", None) if inspect.isclass(target) else None
    # Lightning's method of this name takes the batch first, and no model.
    return callable(method) and list(imports.parameters(method) or ())[1:2] != ["batch"]


def predict_by_task(node: dict[str, Any], model: Model, loader: Loader) -> list[dict[str, Any]]:
    """A dict of plain values for each row."""
    task, predictions = build_task(node, model), []
    find_aux_modules(model, task).to(model.device).eval()
    for _, batch, rows in loader.one_pass():
        found = _plain(task.predict_step(model.module, batch))
        if not isinstance(found, list) or len(found) != rows:
            got = f"{len(found)} entries" if isinstance(found, list) else f"a {type(found).__name__}"
            raise UsageError(
                f"task: predict_step must give an entry for each of a batch's {rows} rows, but gave {got}."
            )
        predictions += found
    return [value if isinstance(value, dict) else {"prediction": value} for value in predictions]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
