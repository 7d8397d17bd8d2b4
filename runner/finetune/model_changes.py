"""Whether a source's best weights would give other outputs in the new run's model, and so lose their score."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runner.custom_schedules.attributes import ScheduledAttributes
from runner.errors import UsageError
from runner.rundir.identity import config_diff
from runner.schedule.options import targets_in
from runner.train.undo import restoring_state
from runner.train.validation import Validation

_ROUNDING = 1e-5
"""The share by which a score may move when only the order of its sums has changed."""
_ONLY_IN_TRAINING = re.compile(r"dropout|(^|_)p?drop(_path|_rate|_prob|$)|^initializer$")


def why_best_is_stale(
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    has_other_files_or_code: bool,
    validation: Validation,
    were_kept: bool | None,
) -> str | None:
    """Why the best weights of a run with the config `old` lose their score, if they do. Every rank calls this.

    A replay knows whether they `were_kept`, and validates nothing.
    """
    for target in sorted(_model_targets(old) ^ _model_targets(new)):
        with contextlib.suppress(UsageError):
            if ScheduledAttributes(validation.best.module, {target: target}).slots:
                return f"only one of the two runs has a schedule of {target}"
    scores = validation.best.metrics
    repeatable = {name: value for name, value in scores.items() if name.startswith("val/")}  # Callbacks gave the rest.
    if has_other_files_or_code or config_diff(_as_evaluated(old), _as_evaluated(new)):
        can_tell = bool(scores) and len(repeatable) == len(scores)
    elif repeatable and old.get("seed") != new.get("seed") and _has_unsaved_tensors(validation.best.module):
        can_tell = True  # Another seed is only a suspicion, so any scores that hold dispel it.
    else:
        return None
    holds = were_kept if were_kept is not None else can_tell and _scores_as_before(validation, repeatable)
    return None if holds else "the model or its code differs"


def _scores_as_before(validation: Validation, scores: Mapping[str, float]) -> bool:
    """Many of a model's arguments leave its outputs alone, and only a validation of the best weights can tell which."""
    best, evaluator = validation.best, validation.evaluator
    latest = best.copy_weights()
    with restoring_state([evaluator.task, *best.aux_modules.values()]):
        best.load_weights(best.best_snapshot, evaluator.device)
        now, _ = validation.score()
        best.load_weights(latest, evaluator.device)
    pairs = ((before, now.get(name, math.nan)) for name, before in scores.items())
    return all(math.isclose(*pair, rel_tol=_ROUNDING) or all(map(math.isnan, pair)) for pair in pairs)


def _as_evaluated(config: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's other keys act through its layers, or on the shapes of its weights."""
    model = config.get("model") or {}
    kept = model if model.get("_target_") else {"layers": model.get("layers"), "imports": model.get("imports") or []}
    return {"model": _without_training_keys(kept)}


def _has_unsaved_tensors(module: nn.Module) -> bool:
    """They are made anew with the model, and random features, say, then follow the seed."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    has_unsaved_buffer = not module.state_dict().keys() >= dict(module.named_buffers()).keys()
    return has_unsaved_buffer or any(isinstance(value, Tensor) for value in attributes)


def _without_training_keys(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _without_training_keys(node[key]) for key in node if not _ONLY_IN_TRAINING.search(str(key))}
    if isinstance(node, list):
        return [_without_training_keys(item) for item in node if not _is_plain_dropout(item)]
    return node


def _is_plain_dropout(item: Any) -> bool:
    """A user's layer may have Dropout in its name, and further arguments that act in evaluation too."""
    layer = item if isinstance(item, Mapping) else {"layer": item}
    return "Dropout" in str(layer.get("layer")) and layer.keys() <= {"layer", "p", "inplace"}


def _model_targets(config: Mapping[str, Any]) -> set[str]:
    return {target for target in map(str, targets_in(config)) if target.startswith("model.")}
