"""A multi-label target: each row has any number of labels, given as flags of 0 and 1 or as a list of names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from runner.data.schema import TARGET, Target, abbreviate
from runner.errors import UsageError


@dataclass(frozen=True)
class LabelSets:
    """Whether each row has each of the labels in `names`."""

    flags: np.ndarray
    names: Sequence[str]
    by_position: bool = True
    """Whether the data gave flags, so that a label is known by its position and not by its name."""

    @classmethod
    def of(cls, flags: np.ndarray, names: Sequence[str] = ()) -> "LabelSets":
        flags = flags.reshape(len(flags), -1) != 0
        return cls(flags, names or [str(position) for position in range(flags.shape[1])])

    def __getitem__(self, rows: np.ndarray) -> "LabelSets":
        return replace(self, flags=self.flags[rows])

    def rarest(self) -> np.ndarray:
        """Each row's rarest label, as its rank from 1, or 0 for a row without labels."""
        by_count = self.flags.take(np.argsort(self.flags.sum(0), kind="stable"), 1)
        return np.where(by_count.any(1), by_count.argmax(1) + 1, 0)


def are_flags(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1)).all())


def multilabel_note(name: str, read_as: str) -> str:
    """Release 1 read such a target in another way, and a config must go on giving the same run."""
    return (
        f"The target {name!r} is read as {read_as}. To predict each of its labels as present or absent, "
        "set data.target_type=multilabel."
    )


def raw_flags_target(name: str, labels: Sequence[str], notes: list[str]) -> Target:
    """The target for flags that stay raw, as model/raw_flags.py explains. Nothing is fitted."""
    notes.append(multilabel_note(name, "multi-label, with the model's raw output as the prediction"))
    return Target(TARGET, name, "multilabel", tuple(labels), center=(0.0,) * len(labels), raw_output=True)


def fit_label_sets(name: str, sets: LabelSets, parent: Target | None, notes: list[str]) -> Target:
    counts = dict(zip(sets.names, sets.flags.sum(0).tolist(), strict=True))
    if not any(counts.values()) and tuple(counts) != (name,):
        raise UsageError(f"data.target: no training row has any label of {name!r}. Check the target and the split.")
    labels = tuple(label for label, count in counts.items() if count or sets.by_position)
    if parent and parent.kind == "multilabel" and not sets.by_position and set(labels) <= set(parent.labels):
        labels = parent.labels
    elif parent and parent.kind != "tensor" and parent.labels != labels:
        notes.append(f"The parent's target does not cover the labels of {name!r}, so its head does not apply to them.")
    shares = tuple(counts.get(label, 0) / len(sets.flags) for label in labels)
    return Target(TARGET, name, "multilabel", labels, center=shares)


def encode_label_sets(target: Target, sets: LabelSets, where: str, warnings: list[str]) -> np.ndarray:
    if sets.by_position:
        if len(sets.names) != len(target.labels):
            raise UsageError(f"{where}: {target.name!r} has {len(sets.names)} flags a row, not {len(target.labels)}.")
        return sets.flags
    if tuple(sets.names) == target.labels:
        return sets.flags
    known = {label: index for index, label in enumerate(target.labels)}
    positions = np.array([known.get(name, -1) for name in sets.names], np.int64)
    flags = np.zeros((len(sets.flags), len(known)), bool)
    rows, columns = np.nonzero(sets.flags & (positions >= 0))
    flags[rows, positions[columns]] = True
    if unseen := [sets.names[index] for index in np.flatnonzero(sets.flags.any(0) & (positions < 0)).tolist()]:
        warnings.append(
            f"{where}: {int(sets.flags[:, positions < 0].any(1).sum()):,} of {len(flags):,} rows have a label of "
            f"{target.name!r} that no training row has ({abbreviate(unseen)}). The scores leave those labels out."
        )
    return flags
