"""Fitting and encoding whatever is predicted: a class, numbers, a set of labels, or several of these."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.data.schema import TARGET, Schema, Target
from runner.datasets.arrays.memory_map import RowView
from runner.datasets.label_sets import LabelSets, encode_label_sets, fit_label_sets
from runner.datasets.labels import Labels, encode_labels, fit_labels
from runner.datasets.transforms import SMALL_BYTES
from runner.errors import UsageError

OneTarget = Labels | LabelSets | np.ndarray
"""A target's value for each row: its class, its set of labels, or its numbers."""


@dataclass(frozen=True)
class SeveralTargets:
    """The values of several targets, by name."""

    parts: Mapping[str, OneTarget]

    def __getitem__(self, rows: np.ndarray) -> "SeveralTargets":
        return SeveralTargets({name: values[rows] for name, values in self.parts.items()})


TargetValues = OneTarget | SeveralTargets


def one_or_several(parts: Mapping[str, OneTarget]) -> TargetValues:
    return SeveralTargets(parts) if len(parts) > 1 else next(iter(parts.values()))


def strata(targets: TargetValues) -> np.ndarray:
    """What a split keeps in proportion. Of several targets that is the first, unless all are labels."""
    if isinstance(targets, SeveralTargets):
        parts = list(targets.parts.values())
        flags = [part.flags for part in parts if isinstance(part, LabelSets)]
        return strata(LabelSets.of(np.hstack(flags)) if len(flags) == len(parts) else parts[0])
    if isinstance(targets, LabelSets):
        return targets.rarest()
    return targets.codes if isinstance(targets, Labels) else targets.reshape(len(targets), -1)[:, 0].astype(float)


def fit_target(name: str, targets: TargetValues, inherited: Schema | None, notes: list[str]) -> Target:
    """Fit to the training rows. Inherited labels or scaling are kept if they apply, so the pretrained head fits."""
    parent = inherited.target if inherited else None
    if isinstance(targets, SeveralTargets):
        parts = [fit_target(name, values, inherited, notes) for name, values in targets.parts.items()]
        return join_targets(parts, parent, notes)
    if parent and parent.parts:
        parent = next((part for part in parent.parts if part.name == name), None)
    if isinstance(targets, Labels):
        return fit_labels(name, targets, parent, notes)
    if isinstance(targets, LabelSets):
        return fit_label_sets(name, targets, parent, notes)
    numbers = targets.reshape(len(targets), -1).astype(np.float64)
    if parent and parent.kind == "number" and parent.name == name and len(parent.center) == numbers.shape[1]:
        if 100 * np.abs(numbers).max() < abs(center := max(parent.center, key=abs)):
            notes.append(
                f"The target {name!r} is far smaller than in the source, whose mean of {center:.4g} still "
                "scales it. Check that both runs read it in the same units."
            )
        return parent
    if not np.isfinite(numbers).all():
        notes.append(f"The target {name!r} is NaN or infinite in some examples, so no loss can use it. Leave them out.")
    if (largest := np.abs(numbers).max()) > 1e100:
        raise UsageError(f"data.target: {name!r} reaches {largest:.3g}, too much to scale. Predict its logarithm.")
    center, scale = numbers.mean(0).tolist(), numbers.std(0).tolist()
    return Target(TARGET, name, "number", center=tuple(center), scale=tuple(std or 1.0 for std in scale))


def join_targets(parts: Sequence[Target], parent: Target | None, notes: list[str]) -> Target:
    """Numbers alone, or labels alone, make one wider target of their kind, which torch's own losses take."""
    names = [part.name for part in parts]
    if parent and parent.parts and list(parent.sources) != names:
        notes.append(
            f"The parent predicts {parent.name}. A head's outputs go by position, so the parent's does not apply to "
            f"{', '.join(names)}."
        )
    outputs = [name for part in parts for name in part.output_names()]
    if repeated := [name for name, count in Counter(outputs).items() if count > 1]:
        raise UsageError(f"data.target: two targets would both give an output named {repeated[0]!r}. Rename one.")
    kinds, name = {part.kind for part in parts}, ", ".join(names)
    center = tuple(value for part in parts for value in part.center)
    if kinds == {"number"}:
        scale = tuple(value for part in parts for value in part.scale)
        return Target(TARGET, name, "number", center=center, scale=scale, parts=tuple(parts))
    if kinds == {"multilabel"}:
        return Target(TARGET, name, "multilabel", tuple(outputs), center=center, parts=tuple(parts))
    return Target(TARGET, name, "mixed", parts=tuple(parts))


def encode_target(
    target: Target, values: TargetValues, where: str, warnings: list[str], can_relabel: bool = False
) -> Any:
    """The target as batches hold it. `can_relabel` lets a warning suggest `data.relabel`."""
    if isinstance(values, SeveralTargets):
        encoded = (
            encode_target(part, part_values, f"{where}, {part.name!r}", warnings, can_relabel)
            for part, part_values in zip(target.parts, values.parts.values(), strict=True)
        )
        return np.column_stack([array[:].astype(np.float32, copy=False) for array in encoded])
    if isinstance(values, Labels):
        return encode_labels(target, values, where, warnings, can_relabel)
    if isinstance(values, LabelSets):
        flags = encode_label_sets(target, values, where, warnings)
        if target.is_raw:
            return flags
        view = RowView(flags, np.arange(len(flags)), functools.partial(np.asarray, dtype=np.float32))
        return view if 4 * flags.size > SMALL_BYTES else view[:]
    numbers = values.reshape(len(values), -1)
    if numbers.shape[1] != len(target.center):
        raise UsageError(f"{where}: the target has {numbers.shape[1]} numbers a row, not {len(target.center)}.")
    return ((numbers - np.array(target.center)) / np.array(target.scale)).astype(np.float32)
