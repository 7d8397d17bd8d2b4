"""Whether a source's best weights would give other outputs in the new run's model, and so lose their score."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from runner.custom_schedules.attributes import ScheduledAttributes
from runner.errors import UsageError
from runner.rundir.identity import config_diff
from runner.schedule.options import targets_in

_ONLY_IN_TRAINING = re.compile(r"dropout|(^|_)p?drop(_path|_rate|_prob|$)|^initializer$")


def changed_model(old: Mapping[str, Any], new: Mapping[str, Any], module: nn.Module) -> str | None:
    """How the two configs' models differ in evaluation, if they do. `module` is the new one's."""
    if config_diff(_as_evaluated(old), _as_evaluated(new)):
        return "the model differs"
    for target in sorted(_model_targets(old) ^ _model_targets(new)):
        with contextlib.suppress(UsageError):
            if ScheduledAttributes(module, {target: target}).slots:
                return f"only one of the two runs has a schedule of {target}"
    return None


def _as_evaluated(config: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's other keys act through its layers, or on the shapes of its weights."""
    model = config.get("model") or {}
    return {"model": _without_training_keys(model if model.get("_target_") else model.get("layers"))}


def _without_training_keys(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _without_training_keys(node[key]) for key in node if not _ONLY_IN_TRAINING.search(str(key))}
    if isinstance(node, list):
        layers = ((item.get("layer") if isinstance(item, Mapping) else item, item) for item in node)
        return [_without_training_keys(item) for layer, item in layers if "Dropout" not in str(layer)]
    return node


def _model_targets(config: Mapping[str, Any]) -> set[str]:
    return {target for target in map(str, targets_in(config)) if target.startswith("model.")}
