"""Which metrics a target has: those of its kind, and for several targets those of each, as `NAME/metric`."""

from collections.abc import Sequence

import numpy as np

from runner.data.schema import Target
from runner.model.metrics import classification, mean_of_defined, multilabel, regression
from runner.model.target_layout import output_width, single_outputs, spans

MAX_SCORED_TARGETS = 100
"""With more targets, numbers or labels than this, only the overall metrics are reported."""

_ONE_LABEL = ("accuracy", "f1", "auc", "average_precision", "baseline_accuracy", "baseline_f1")
_NAMES = {
    "category": ("accuracy", "f1", "auc", "baseline_accuracy", "baseline_f1"),
    "number": ("rmse", "mae", "r2", "baseline_rmse", "baseline_mae", "baseline_r2"),
    "multilabel": (*_ONE_LABEL, "subset_accuracy", "micro_f1", "baseline_subset_accuracy", "baseline_micro_f1"),
    "sequence": ("accuracy", "baseline_accuracy"),
    "tensor": (),
}
_WITHOUT_UNITS = ("accuracy", "f1", "auc", "r2", "baseline_accuracy", "baseline_f1", "baseline_r2")
"""The metrics whose mean over targets of several kinds has a meaning."""


def metric_names(target: Target) -> list[str]:
    parts = (f"{part.name}/{name}" for part in _scored_parts(target) for name in metric_names(part))
    return [*_overall_names(target), *parts]


def score_target(target: Target, predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """`predicted` has probabilities or numbers in the target's units, with a column for each output."""
    shown = _scored_parts(target)
    parts = target.parts if target.kind == "mixed" else shown
    by_part = {part.name: score_target(part, predicted[:, own], truth[:, given]) for part, own, given in spans(parts)}
    if target.kind == "category":
        scores = classification(predicted, truth.astype(np.int64, copy=False), target.majority_label)
    elif target.kind == "mixed":
        scores = {
            name: mean_of_defined([own[name] for own in by_part.values() if name in own]) for name in _WITHOUT_UNITS
        }
    elif target.kind == "number":
        scores = regression(predicted, truth, np.array(target.center))
    else:
        by_label = () if target.parts else by_part.values()  # One of several targets may have several labels.
        scores = multilabel(predicted, truth, np.array(target.center), by_label)
    overall = {name: value for name, value in scores.items() if name in _overall_names(target)}
    return overall | {f"{part.name}/{name}": value for part in shown for name, value in by_part[part.name].items()}


def _overall_names(target: Target) -> Sequence[str]:
    if target.kind == "mixed":
        return [name for name in _WITHOUT_UNITS if any(name in _NAMES[part.kind] for part in target.parts)]
    names = _ONE_LABEL if target.kind == "multilabel" and len(target.labels) == 1 else _NAMES[target.kind]
    return [name for name in names if not (target.raw_output and name.startswith("baseline_"))]


def _scored_parts(target: Target) -> Sequence[Target]:
    if target.parts:
        return target.parts if len(target.parts) <= MAX_SCORED_TARGETS else ()
    is_wide = target.kind in ("number", "multilabel") and 1 < output_width(target) <= MAX_SCORED_TARGETS
    return single_outputs(target) if is_wide else ()
