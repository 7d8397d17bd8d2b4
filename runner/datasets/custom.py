"""`data=custom`: the user's own torch datasets. Their schema is inferred from a few examples."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from runner.data.feeds import StreamFeed, is_stream
from runner.data.schema import TARGET, Column, FittedData, Input, Schema, Split, Target, held_out
from runner.datasets.arrays.memory_map import read_columns
from runner.datasets.custom_targets import SCAN_ROWS, TargetFitter, encode_in_batch, example_keys
from runner.datasets.labels import Labels
from runner.datasets.new_data import NewDataset, for_file
from runner.datasets.options import CustomOptions, config_key
from runner.datasets.seeding import seeded
from runner.datasets.splits import hint_at_large_sampler, split_permuted, split_rows
from runner.errors import UsageError, suggest
from runner.hazards.import_draws import warning_of_import_draws
from runner.imports import bind, instantiate
from runner.seeds import derive_seed
from runner.task import Batch

_PROBE_ROWS = 8
MAX_LISTED_ROWS = 1_000_000
"""Under `sampler=large`, a longer dataset is split without listing its rows. A shorter one has the usual split."""
_PERMUTED = "permuted_split"
"""The key in `Schema.reading` that marks such a split, so that whatever uses the run finds the same rows."""


@dataclass(frozen=True)
class Collate:
    """Collates examples into a dict of tensors, and encodes the target as `Target` describes."""

    function: Callable[[list[Any]], Any] | None
    target: Target | None = None
    classes: tuple[str, ...] = ()
    """The dataset's own names for its label numbers, if they are not the target's."""

    def __call__(self, examples: list[Any]) -> Batch:
        try:
            batch = as_dict((self.function or default_collate)(examples))
        except (RuntimeError, TypeError, KeyError) as error:
            if self.function:
                raise
            raise UsageError(f"data.collate: these examples need a function to batch them: {error}") from error
        if not self.function:  # Python's and NumPy's floats are doubles, which no layer takes.
            batch = {k: v.float() if getattr(v, "dtype", None) is torch.float64 else v for k, v in batch.items()}
        if self.target:
            encode_in_batch(self.target, batch, self.classes)
        return batch


def load(
    options: CustomOptions, schema: Schema | None, inherited: Schema | None, sampler: str | None = None
) -> FittedData:
    notes: list[str] = []
    warnings: list[str] = []
    datasets = {part: _construct(options, part) for part in options.datasets()}
    full = datasets["train"]
    large = sampler == "large"
    if options.split.folds and is_stream(full):
        raise UsageError(
            f"data.split.folds: the iterable {type(full).__name__} has no row numbers to divide. Give it __len__ and "
            "__getitem__, or pass the fold to data.train and data.val as an argument of your own."
        )
    if sampler == "shuffle" and not is_stream(full):
        hint_at_large_sampler(len(full))
    with seeded(options.split.seed):
        collate = Collate(_collate_fn(options))
        is_permuted = not is_stream(full) and _splits_by_permutation(len(full), schema, inherited, large)
        if is_stream(full):
            # A second instance is probed, so that the one used for training is not advanced.
            head = list(itertools.islice(_construct(options, "train"), _PROBE_ROWS if schema else SCAN_ROWS))
            examples, rows = head, np.arange(len(head))
        elif is_permuted:
            permuted = split_permuted(len(full), options.split, datasets)
            datasets |= {part: Subset(full, cast(Any, rows)) for part, rows in permuted.items() if len(permuted) > 1}
            examples, rows = full, permuted["train"].head(SCAN_ROWS)
            if inherited and not inherited.reading.get(_PERMUTED) and len(permuted) > 1:
                warnings.append(
                    "sampler=large splits this dataset in another way than init.source did. If that trained on it, "
                    "its training rows are now in the validation and test splits, and the scores are too good."
                )
        else:
            examples, labels = full, _listed_labels(full)
            parts = split_rows(len(full), options.split, notes, datasets, strata=labels.codes if labels else None)
            datasets |= {part: Subset(full, rows.tolist()) for part, rows in parts.items() if len(parts) > 1}
            rows = parts["train"]
        if not (probe := [examples[row] for row in rows[:_PROBE_ROWS].tolist()]):
            raise UsageError(f"data.train: {type(full).__name__} gives no examples.")
        if schema is None:
            batch = collate(probe)
            classes, batches = _given_classes(full, options), functools.partial(_batches, examples, collate)
            target = TargetFitter(batches, rows, classes, options, inherited, notes).fit(batch)
            schema = replace(_schema(batch, target), reading={_PERMUTED: True} if is_permuted else {})
            were_scanned = target and any(part.kind == "category" for part in target.each()) and not classes
            if were_scanned and is_stream(full):
                notes.append(
                    f"The classes are those of the stream's first {len(rows):,} examples. data.classes sets them."
                )
            if were_scanned and is_permuted:
                warnings.append(
                    f"The classes are those of {len(rows):,} random examples, and a rarer one is left out of the loss. "
                    "data.classes sets them."
                )
    splits = {
        part: _as_split(dataset, replace(collate, target=schema.target), options) for part, dataset in datasets.items()
    }
    return FittedData(schema, splits["train"], *held_out(splits), notes, warnings, probe)


def read(source: Any, schema: Schema, options: CustomOptions, labelled: bool, warnings: list[str]) -> tuple[Split, Any]:
    """Examples from Python, from the user's dataset on new data, or from a NumPy file with an array for each key."""
    collate = Collate(_collate_fn(options), schema.target)
    keys = [spec.key for spec in schema.inputs] + (example_keys(schema.target) if labelled and schema.target else [])
    if isinstance(source, str | os.PathLike):
        source = for_file(options, os.fspath(source), keys or ["input"]) or source
    if isinstance(source, NewDataset):
        return _as_split(_construct(replace(options, test=source.node), "test"), collate, options), None
    if isinstance(source, str | os.PathLike):
        source = read_columns(str(source), "FILE", keys, warnings)
        collate = Collate(None, schema.target)
    if isinstance(source, Mapping):
        source = [dict(zip(source, values, strict=True)) for values in zip(*source.values(), strict=True)]
    if not len(source):
        raise UsageError("There are no rows to read.")
    if not collate.function:
        source = [_select(source[row], keys, row) for row in range(len(source))]
    return Split(source, collate), None


def _as_split(dataset: Any, collate: Collate, options: CustomOptions) -> Split:
    """A folder that lacks a class numbers the others in another way than training did, so they are matched by name."""
    target, given = collate.target, getattr(dataset, "classes", None)
    own = tuple(map(str, given)) if isinstance(given, list | tuple | np.ndarray) and not options.classes else ()
    differ = target and target.kind == "category" and own != target.labels and set(own) & set(target.labels)
    return Split(dataset, replace(collate, classes=own) if differ else collate)


def _select(example: Any, keys: Sequence[str], row: int) -> Batch:
    """An example as a dict that has all `keys`. One that is neither a dict nor a tuple is the model's only input."""
    named = as_dict(example) if isinstance(example, Mapping | tuple) else {keys[0]: example}
    for key in keys:
        if key not in named:
            raise UsageError(f"Row {row} has no {key!r}. {suggest(key, named)}")
    return named | {key: torch.as_tensor(named[key]) for key in keys if isinstance(named[key], list)}


def _collate_fn(options: CustomOptions) -> Any:
    return bind(options.collate, "data.collate", 1) if options.collate else None


def _splits_by_permutation(count: int, schema: Schema | None, inherited: Schema | None, large: bool) -> bool:
    if schema:
        return _PERMUTED in schema.reading
    return count > MAX_LISTED_ROWS and (large or bool(inherited and _PERMUTED in inherited.reading))


def _construct(options: CustomOptions, part: str) -> Any:
    where = config_key(part)
    with seeded(derive_seed(part, options.split.seed)), warning_of_import_draws():
        dataset = instantiate(options.datasets()[part], where)
    name = type(dataset).__name__
    if not is_stream(dataset):
        if not len(dataset):
            raise UsageError(f"{where}: {name} has no examples.")
    elif not hasattr(dataset, "__iter__"):
        raise UsageError(f"{where}: {name} is no dataset. It needs __len__ and __getitem__, or __iter__.")
    elif part == "train" and not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        raise UsageError(
            f"data.train: the iterable {name} needs state_dict and load_state_dict, so that it can resume."
        )
    return dataset


def peek(dataset: Any) -> list[Any]:
    """The examples of a first batch of two. A stream is put back to its start."""
    with seeded(0):
        if not is_stream(dataset):
            count = len(dataset) if len(dataset) <= 3 else 2  # As in the loader, a lone last row joins the batch.
            return [dataset[row] for row in range(count)]
        stream = StreamFeed(dataset)
        if not (examples := stream.take(2, repeat=False)):
            raise UsageError("There are no rows to read.")
        stream.rewind()
    return examples


def as_dict(value: Any) -> Batch:
    """An example or a batch as a dict. A pair is read as (input, target)."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if not isinstance(value, tuple | list):
        return {"input": value}
    if len(value) not in (1, 2):
        raise UsageError(f"data.train: an example has {len(value)} parts. Return (input, target), or a dict of names.")
    inputs = dict(value[0]) if isinstance(value[0], Mapping) else {"input": value[0]}
    return inputs | dict(zip([TARGET], value[1:], strict=False))


def collate_column(examples: Any, collate: Callable[[list[Any]], Batch], key: str, rows: np.ndarray) -> np.ndarray:
    """One key of these rows, as batches have it. Only a few examples are in memory at once."""
    return np.concatenate([np.asarray(batch[key]) for batch in _batches(examples, collate, rows)])


def _batches(examples: Any, collate: Callable[[list[Any]], Batch], rows: np.ndarray) -> Iterator[Batch]:
    for start in range(0, len(rows), 64):
        yield collate([examples[row] for row in rows[start : start + 64].tolist()])


def _listed_labels(dataset: Any) -> Labels | None:
    """The labels in `dataset.targets` (torchvision's convention), which let the split be stratified."""
    listed = getattr(dataset, "targets", None)
    if not isinstance(listed, list | np.ndarray | Tensor) or len(listed) != len(dataset) or np.ndim(listed[0]):
        return None
    values = np.asarray(listed)
    return Labels.of(values) if values.dtype.kind in "iu" else None


def _given_classes(dataset: Any, options: CustomOptions) -> list[Any]:
    classes = options.classes or getattr(dataset, "classes", None)
    return list(range(classes) if isinstance(classes, int) else () if classes is None else classes)


def _schema(batch: Batch, target: Target | None) -> Schema:
    inputs, columns = [], []
    for key, value in batch.items():
        if target and key in example_keys(target):
            continue
        if isinstance(value, Tensor):
            inputs.append(Input(key, "tensor", tuple(value.shape[1:]), dtype=str(value.dtype).removeprefix("torch.")))
        detail = f"{value.dtype} {list(value.shape[1:])}" if isinstance(value, Tensor) else type(value).__name__
        columns.append(Column(key, "raw", detail.removeprefix("torch.")))
    return Schema(tuple(inputs), target, tuple(columns))
