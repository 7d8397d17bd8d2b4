"""The target of the user's own dataset: finding it in a batch, fitting it to the examples, and encoding it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.data.schema import TARGET, UNSEEN, Schema, Target, abbreviate
from runner.datasets.label_sets import LabelSets, are_flags, raw_flags_target
from runner.datasets.labels import MAX_LABELS, Labels
from runner.datasets.options import CustomOptions, target_keys
from runner.datasets.splits import sample
from runner.datasets.targets import fit_target, join_targets
from runner.errors import UsageError, suggest
from runner.task import Batch

SCAN_ROWS = 2_000
"""How many examples are read to find a numeric target's mean, or an iterable dataset's labels."""


@dataclass(frozen=True)
class TargetFitter:
    """`batches` collates the examples of some of the training `rows`, a few at a time."""

    batches: Callable[[np.ndarray], Iterator[Batch]]
    rows: np.ndarray
    classes: Sequence[Any]
    options: CustomOptions
    inherited: Schema | None
    notes: list[str]

    def fit(self, first: Batch) -> Target | None:
        usual_key = next((key for key in (TARGET, "label", "labels") if key in first), None)
        given = target_keys(self.options.target)
        if len(given) > 1:
            is_nested = usual_key and isinstance(first[usual_key], Mapping) and not first.keys() >= set(given.values())
            joined_key = usual_key if usual_key and is_nested else _free_key(first)
            _require_keys(given, _targets_in(first, joined_key))
            return self._fit_several(joined_key, list(map(str, given.values())), first)
        _require_keys(given, first)
        if (key := next(iter(given.values())) or usual_key) is None:
            return None
        if isinstance(first[key], Mapping) and self.options.loss_kind != "other" and self.options.target_type != "raw":
            return self._fit_several(key, list(first[key]), first)
        return replace(self._fit_one(key, first[key]), key=key)

    def _fit_one(self, key: str, collated: Any) -> Target:
        options = self.options
        first = collated if options.loss_kind == "other" and not options.target_type else _as_matrix(collated)
        kind = options.target_type or _infer_kind(first, options.classes is not None)
        if not options.target_type and options.loss_kind in ("default", "binary") and _is_wide_matrix(first):
            if kind == "raw" and are_flags(_to_numpy(first)):
                if options.keeps_flags_raw and isinstance(collated, Tensor):
                    # No further example is read, since reading one may advance the dataset's own generator.
                    return raw_flags_target(key, self._flag_names(key, first.shape[1]), self.notes)
                return self._fit_likely_flags(key, first)
            if options.loss_kind == "binary" and ((first >= 0) & (first <= 1)).all():
                kind = "multilabel"
        if kind == "category":
            return self._fit_category(key, self._scan(key, sample(self.rows, SCAN_ROWS) if self.classes else self.rows))
        if kind == "number":
            return fit_target(key, self._scan(key, sample(self.rows, SCAN_ROWS)), self.inherited, self.notes)
        if kind == "multilabel":
            return self._fit_flags(key, self._scan(key, sample(self.rows, SCAN_ROWS)))
        if options.loss_kind == "default" and not options.target_type and isinstance(first, list | tuple):
            raise UsageError(
                f"data.train: an example's {key!r} is a list or a tuple that has no default loss. Name its parts in a "
                "dict, as in (input, {'area': 1.5, 'shape': 'wide'}), or give a loss of your own."
            )
        return Target(key, key, "tensor")

    def _fit_likely_flags(self, key: str, first: Tensor) -> Target:
        """The first rows hold only 0 and 1, but so may those of numbers or of padded tokens."""
        chunks = [_to_numpy(batch[key]) for batch in self.batches(sample(self.rows, SCAN_ROWS))]
        if {chunk.shape[1:] for chunk in chunks} == {first.shape[1:]}:
            if are_flags(values := np.concatenate(chunks)) or self.options.loss_kind == "binary":
                return self._fit_flags(key, values)
            if first.is_floating_point():
                return fit_target(key, values, self.inherited, self.notes)
        return Target(key, key, "tensor")

    def _fit_several(self, key: str, names: list[str], first: Batch) -> Target:
        if self.options.classes:
            raise UsageError("data.classes: is for a single target. Leave it out; a target's labels may be strings.")
        firsts = {name: _as_matrix(_targets_in(first, key)[name]) for name in names}
        kinds = {name: self.options.target_type or _infer_kind(values, False) for name, values in firsts.items()}
        rows = self.rows if "category" in kinds.values() else sample(self.rows, SCAN_ROWS)
        chunks = [{name: _to_numpy(_targets_in(batch, key)[name]) for name in names} for batch in self.batches(rows)]
        parts = []
        for name, kind in kinds.items():
            values = _joined(name, [chunk[name] for chunk in chunks])
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise UsageError(
                    f"data.target: {name!r} is NaN or infinite in some examples, and each needs all its targets. "
                    "Leave those examples out."
                )
            if not self.options.target_type and values.dtype.kind in "biuf":
                is_number = self.options.loss_kind == "number"
                kind = "multilabel" if are_flags(values) and not is_number else kind
                kind = "number" if is_number or kind == "raw" else kind
            if kind == "category":
                part = replace(self, classes=())._fit_category(name, values, is_alone=False)
            elif kind == "multilabel":
                part = replace(self, classes=())._fit_flags(name, values)
            elif values.dtype.kind in "biuf":
                part = fit_target(name, values, self.inherited, self.notes)
            else:
                raise UsageError(f"data.target: {name!r} holds no numbers, so it must be one label for each example.")
            parts.append(replace(part, key=key if key in first else name))
        return replace(join_targets(parts, self.inherited.target if self.inherited else None, self.notes), key=key)

    def _fit_category(self, key: str, values: np.ndarray, is_alone: bool = True) -> Target:
        classes, values = self.classes, values.reshape(-1)
        if values.dtype.kind == "U" and not classes:
            return fit_target(key, Labels.of(values), self.inherited, self.notes)
        if not classes and not 0 <= values.min() <= values.max() < MAX_LABELS:
            raise UsageError(
                f"data.target_type: {key!r} runs from {values.min()} to {values.max()}, but classes are numbered from "
                f"0. Renumber them, or set this to number{' or raw' * is_alone}."
            )
        target = Target(key, key, "category", tuple(map(str, classes or range(max(int(values.max()) + 1, 2)))))
        codes = _encode(target, values.tolist()).numpy()
        if len(invalid := np.unique(values[codes == UNSEEN])):
            raise UsageError(
                f"data.classes: there are {len(classes)} classes, numbered from 0, but training examples have the "
                f"label {abbreviate([str(label) for label in invalid])}. Correct the classes, or the labels."
            )
        return replace(target, counts=tuple(np.bincount(codes, minlength=len(target.labels)).tolist()))

    def _fit_flags(self, key: str, values: np.ndarray) -> Target:
        if values.dtype.kind not in "biuf" or not ((values >= 0) & (values <= 1)).all():
            raise _not_flags(key)
        width, classes = values[0].size, len(self.classes)
        if self.options.classes and classes != width:
            raise UsageError(f"data.classes: there are {classes} classes, but {key!r} has {width} flags an example.")
        return fit_target(key, LabelSets.of(values >= 0.5, self._flag_names(key, width)), self.inherited, self.notes)

    def _flag_names(self, key: str, width: int) -> list[str]:
        """The classes if there is one for each flag, and otherwise a lone flag's key or the flags' positions."""
        names = list(map(str, self.classes))
        return names if len(set(names)) == width else [key] if width == 1 else list(map(str, range(width)))

    def _scan(self, key: str, rows: np.ndarray) -> np.ndarray:
        return _joined(key, [_to_numpy(batch[key]) for batch in self.batches(rows)])


def example_keys(target: Target) -> list[str]:
    """The keys that hold the target in an example: one for each part, or that of a dict of them all."""
    return list(dict.fromkeys(part.key for part in target.each()))


def encode_in_batch(target: Target, batch: Batch, classes: Sequence[str]) -> None:
    """Put the target in the form that `Target` describes, if the batch has it. `classes` names its label numbers."""
    if target.parts:
        # The parts leave the batch, so that a model cannot read them.
        targets = dict(batch.pop(target.key)) if isinstance(batch.get(target.key), Mapping) else batch
        found = [(part, targets.pop(part.name)) for part in target.parts if part.name in targets]
        if len(found) == len(target.parts):
            batch[target.key] = torch.column_stack([_encode(part, values).float() for part, values in found])
    elif target.key in batch:
        values = batch[target.key]
        if classes and not isinstance(values[0], str):
            names = dict(enumerate(classes))
            values = [names.get(code, "") for code in torch.as_tensor(values).reshape(-1).tolist()]
        batch[target.key] = _encode(target, values)


def _encode(target: Target, values: Any) -> Any:
    if target.kind == "number":
        numbers = _as_rows(target, values, len(target.center)).double()
        return ((numbers - numbers.new_tensor(target.center)) / numbers.new_tensor(target.scale)).float()
    if target.kind == "multilabel" and not target.is_raw:
        flags = _as_rows(target, values, len(target.labels)).float()
        if not ((flags >= 0) & (flags <= 1)).all():
            raise _not_flags(target.name)
        return flags
    if target.kind != "category":
        return values
    if isinstance(values[0], str):
        known = {label: code for code, label in enumerate(target.labels)}
        return torch.tensor([known.get(value, UNSEEN) for value in values])
    codes = torch.as_tensor(values).long().reshape(-1)
    return codes.masked_fill((codes < 0) | (codes >= len(target.labels)), UNSEEN)


def _is_wide_matrix(values: Any) -> bool:
    return isinstance(values, Tensor) and values.ndim == 2 and values.shape[1] > 1


def _as_rows(target: Target, values: Any, width: int) -> Tensor:
    rows = torch.as_tensor(_as_matrix(values))
    if (rows := rows.reshape(len(rows), -1)).shape[1] != width:
        raise UsageError(f"data: an example has {rows.shape[1]} values of {target.name!r}, but training had {width}.")
    return rows


def _as_matrix(values: Any) -> Any:
    """torch collates each example's list into a list of columns, which this turns back into rows."""
    are_columns = isinstance(values, list) and all(isinstance(item, Tensor) and item.ndim == 1 for item in values)
    is_regular = are_columns and len({(item.dtype, item.shape) for item in values}) == 1
    return torch.stack(values, 1) if is_regular else values


def _to_numpy(values: Any) -> np.ndarray:
    values = _as_matrix(values)
    return np.asarray(values.float() if getattr(values, "dtype", None) is torch.bfloat16 else values)


def _joined(key: str, chunks: list[np.ndarray]) -> np.ndarray:
    if len({chunk.shape[1:] for chunk in chunks}) > 1:
        raise UsageError(f"data.target_type: {key!r} differs in length between batches, so it can only be raw.")
    return np.concatenate(chunks)


def _infer_kind(values: Any, has_classes: bool) -> str:
    if isinstance(values, list | tuple) and isinstance(values[0], str):
        return "category"
    if not isinstance(values, Tensor) or values.ndim > 2:
        return "raw"
    if values[0].numel() == 1:
        return "number" if values.is_floating_point() and not has_classes else "category"
    # Token ids are passed on unchanged, for a loss of the user's choice. Rows of 0 and 1 get a closer look.
    return "number" if values.is_floating_point() and not ((values == 0) | (values == 1)).all() else "raw"


def _targets_in(batch: Batch, key: str) -> Any:
    """Several targets are keys of the batch, or of a dict that stands in the target's place."""
    return batch[key] if isinstance(batch.get(key), Mapping) else batch


def _free_key(batch: Batch) -> str:
    key = TARGET
    while key in batch:
        key += "_"
    return key


def _require_keys(given: Mapping[str, str | None], batch: Mapping[str, Any]) -> None:
    for where, key in given.items():
        if key is not None and key not in batch:
            raise UsageError(f"{where}: the examples have no key {key!r}. {suggest(key, batch)}")


def _not_flags(name: str) -> UsageError:
    return UsageError(
        f"data.target_type: a multi-label target has a value from 0 to 1 for each label, but {name!r} has others. "
        "Return such flags, or set this to raw and give a loss."
    )
