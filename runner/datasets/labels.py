"""A target with one class for each row: fitting its labels, and encoding them."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.data.schema import TARGET, UNSEEN, Target, abbreviate
from runner.errors import UsageError

MAX_INFERRED_CLASSES = 20
"""A whole-number target with at most this many values is a category."""
MAX_LABELS = 100_000


@dataclass(frozen=True)
class Labels:
    """Each row's label, as a position in `names`."""

    codes: np.ndarray
    names: Sequence[str]

    @classmethod
    def of(cls, values: np.ndarray) -> "Labels":
        distinct, codes = np.unique(values, return_inverse=True)
        return cls(codes.reshape(-1), [to_label(value) for value in distinct.tolist()])

    def __getitem__(self, rows: np.ndarray) -> "Labels":
        return Labels(self.codes[rows], self.names)

    def counts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for name, count in zip(self.names, np.bincount(self.codes).tolist(), strict=False):
            if count:
                counts[name] = counts.get(name, 0) + count
        return counts


def to_label(value: Any) -> str:
    """A value as a label. It does not depend on the type that the file gave it: 1 and 1.0 both give "1"."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def look_like_classes(values: np.ndarray) -> bool:
    """Whether the values are a few distinct integers. The first 1,000 are tried first, to fail quickly."""
    return all(
        len(distinct := np.unique(subset)) <= MAX_INFERRED_CLASSES and bool((distinct % 1 == 0).all())
        for subset in (values[:1000], values)
    )


def sorted_labels(labels: Collection[str]) -> tuple[str, ...]:
    """By value if all are numbers, and otherwise as text."""
    numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in labels)
    return tuple(sorted(labels, key=lambda label: (float(label) if numeric else 0, label)))


def fit_labels(name: str, values: Labels, parent: Target | None, notes: list[str]) -> Target:
    counts = values.counts()
    labels = sorted_labels(counts)
    if parent and parent.kind == "category" and set(labels) <= set(parent.labels):
        labels = parent.labels
    elif parent:
        effect = "its head must learn them anew" if len(labels) == len(parent.labels) else "the model needs a new head"
        notes.append(f"The parent's target does not cover the labels of {name!r}, so {effect}.")
    if not 2 <= len(labels) <= MAX_LABELS:
        raise UsageError(
            f"data.target: the training rows have {len(labels):,} value{'s' * (len(labels) != 1)} of {name!r} "
            f"({abbreviate(labels)}), and a classifier takes from 2 to {MAX_LABELS:,}. Check the target and the split."
        )
    return Target(TARGET, name, "category", labels, tuple(counts.get(label, 0) for label in labels))


def encode_labels(target: Target, values: Labels, where: str, warnings: list[str], can_relabel: bool) -> np.ndarray:
    known = {label: code for code, label in enumerate(target.labels)}
    codes = np.array([known.get(name, UNSEEN) for name in values.names], np.int64)[values.codes]
    if unseen := values[codes == UNSEEN].counts():
        cause = _likely_cause(list(unseen), target.labels, can_relabel)
        warnings.append(
            f"{where}: {sum(unseen.values()):,} of {len(codes):,} rows have a label that no training row has "
            f"({abbreviate(list(unseen))}), and count as wrong. {cause}"
        )
    return codes


def find_label_typos(target: Target) -> list[str]:
    """A warning about labels that differ from a more frequent one only in case, spaces or punctuation."""
    by_count = [label for _, label in sorted(zip(target.counts, target.labels, strict=True))]
    commonest = {_simplify(label): label for label in by_count}
    typos = [label for label in by_count if _simplify(label) and commonest[_simplify(label)] != label]
    if not typos:
        return []
    cause = _likely_cause(typos, list(commonest.values()), can_relabel=True)
    return [
        f"Some labels of {target.name!r} may be misspelt ({abbreviate(typos)}), and are classes of their own. {cause}"
    ]


def _simplify(label: str) -> str:
    spaced = re.sub(r"_|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", label).casefold())
    return " ".join(spaced.split()).rstrip(" .,;:!").strip("'\"")


def _likely_cause(unseen: list[str], labels: Sequence[str], can_relabel: bool) -> str:
    known = {_simplify(label): label for label in labels}
    pairs = [(label, known[_simplify(label)]) for label in unseen if _simplify(label) in known]
    if not pairs:
        advice = " If they are other names for known labels, map them with data.relabel." * can_relabel
        return f"They may be rare or new classes.{advice}"
    cause = f"{pairs[0][0]!r} differs from {pairs[0][1]!r} only in case, spaces or punctuation."
    entries = ",".join(f"{{old:{old!r},new:{new!r}}}" for old, new in pairs[:10])
    return f'{cause} Map them with "data.relabel=[{entries}]"' if can_relabel else cause
