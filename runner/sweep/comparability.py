"""Why the scores of a leaderboard's runs may be wrong, or may not measure the same thing."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from runner.errors import list_first_few
from runner.rundir.identity import canonical
from runner.sweep.entries import Entry
from runner.sweep.seed_groups import without_seeds
from runner.sweep.version_columns import HASH_COLUMNS

_DEFAULT_LOSSES = ("None", "CrossEntropyLoss", "MSELoss")
_DEFAULT_LOSS_ARGUMENTS = {"loss.label_smoothing": 0, "loss.reduction": "mean", "loss.ignore_index": -100}
_DATASET_KEYS = r"(_target_|(\w+_)?paths?|root|hash)"
"""The keys of a dataset's node that are likely to choose its rows. A passed object has a `hash`."""


def why_not_comparable(entries: Sequence[Entry], metric: str) -> str | None:
    scored = [entry for entry in entries if entry.hparams and entry.score(metric) is not None]
    if metric.endswith("/loss") and len({(_loss_options(entry), _is_regression(entry)) for entry in scored}) > 1:
        return "the runs have different losses. Rank them by another metric, with train.monitor or --sort"
    if metric.startswith(("val/", "test/")) and (keys := _differing_data_keys(scored, metric)):
        return f"the runs differ in {list_first_few(keys, 3)}, which may give them other rows or targets to score"
    if metric.startswith("val/") and len(set(map(_validation_limit, scored))) > 1:
        return "train.limit_val_batches gives the runs different validation rows"
    if names := sorted({name for entry in scored if entry.version.is_comparable for name in entry.version.rewritten}):
        return f"{list_first_few(names)} changed during a run. That does no harm if the task only writes there"
    return None


def describe_doubts(ranked: Sequence[Entry]) -> list[str]:
    """A line for each doubt, with the ranks of the runs that it concerns."""
    ranks: dict[str, list[str]] = {}
    for rank, entry in enumerate(ranked, start=1):
        for doubt in entry.doubts if entry.metrics else ():
            ranks.setdefault(doubt, []).append(f"#{rank}")
    return [f"The scores of {list_first_few(runs, 10)} are in doubt: {doubt}." for doubt, runs in ranks.items()]


def describe_unversioned_differences(entries: Sequence[Entry], rows: Sequence[dict[str, Any]]) -> list[str]:
    """A line on the files and the code in which runs differ, although `rows` shows them with one version and data."""
    hashes: dict[tuple[str, str], set[str]] = {}
    for entry, row in zip(entries, rows, strict=True):
        if entry.unversioned and entry.metrics:
            keys = [key for key in without_seeds(row) if key in HASH_COLUMNS or key.partition(".")[0] == "data"]
            listed_as = canonical([row[key] for key in keys])
            for name, value in entry.unversioned.items():
                hashes.setdefault((name, listed_as), set()).add(str(value))
    names = sorted({name for (name, _), found in hashes.items() if len(found) > 1})
    line = f"These runs did not all have the same {list_first_few(names)}, which is no part of their version."
    return [f"{line} The ranks and the means take no account of that."] if names else []


def describe_inherited_scores(ranked: Sequence[Entry]) -> list[str]:
    ranks = [f"#{rank}" for rank, entry in enumerate(ranked, start=1) if entry.has_sources_best]
    line = f"The scores of {list_first_few(ranks, 10)} are of weights from init.source. No later step did better."
    return [line] if ranks else []


def describe_equal_scores(ranked: Sequence[Entry], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line on the keys that have left even the losses as they were. `rows` has the runs' hyperparameters."""
    ranks: dict[str, list[int]] = {}
    for rank, entry in enumerate(ranked):
        has_loss = any(entry.score(name) for name in entry.metrics if name.endswith("/loss"))
        if has_loss and entry.state == "finished" and entry.hparams and not entry.has_sources_best:
            ranks.setdefault(canonical([entry.result.get("best_step"), entry.metrics]), []).append(rank)
    for first, *others in ranks.values():
        for other in others:
            if keys := [key for key, value in rows[first].items() if canonical(value) != canonical(rows[other][key])]:
                pair = f"#{first + 1} and #{other + 1} have exactly the same scores"
                return [f"{pair}, although they differ in {list_first_few(keys, 3)}. That may have no effect."]
    return []


def _loss_options(entry: Entry) -> str:
    """Another task counts as another loss. Naming a default loss, or a default of its arguments, does not."""
    return canonical(
        {
            key: value
            for key, value in entry.hparams.items()
            if (key.split(".")[0] == "loss" or key == "task._target_")
            and str(value).removeprefix("torch.nn.") not in _DEFAULT_LOSSES
            and value != _DEFAULT_LOSS_ARGUMENTS.get(key)
        }
    )


def _differing_data_keys(entries: Sequence[Entry], metric: str) -> list[str]:
    """A run that draws its split and one that has a file for it go by other keys, of which most may be equal."""
    configs = [_scored_data(entry, metric) for entry in entries]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if len({config.get(key) for config in configs}) > 1]
    return [key for key in differing if len({canonical(entry.hparams.get(key), key) for entry in entries}) > 1]


def _scored_data(entry: Entry, metric: str) -> dict[str, str]:
    """The values that choose this metric's rows and their target. The split's seed and fold are averaged over."""

    def values(pattern: str) -> dict[str, str]:
        return {
            key: os.path.abspath(value) if "path" in key and isinstance(value, str) else canonical(value)
            for key, value in entry.hparams.items()
            if value is not None and re.fullmatch(rf"data\.({pattern})", key)
        }

    def own_set(name: str) -> dict[str, str]:
        return values(rf"{split}(_target)?_path{name}(\..+)?|{split}{name}\.(.+\.)?{_DATASET_KEYS}")

    split, set_name = metric.split("/")[:2]
    folds = "|folds" if split == "val" else ""  # They leave the test rows as they are.
    drawn = rf"(target_)?path|train\.{_DATASET_KEYS}|split\.(val|test|time|group|stratify{folds})"
    return values("kind|target") | (own_set(re.escape(f".{set_name}")) or own_set("") or values(drawn))


def _is_regression(entry: Entry) -> bool:
    """The default loss follows from the target."""
    return "val/r2" in entry.metrics or "test/r2" in entry.metrics


def _validation_limit(entry: Entry) -> int | None:
    """The rows that `train.limit_val_batches` leaves, or None if it leaves all."""
    limit = (entry.hparams.get("train.limit_val_batches") or 0) * entry.hparams.get("train.batch_size", 1)
    rows = entry.result["rows"].get("val") if isinstance(entry.result.get("rows"), dict) else None
    return limit if 0 < limit < (rows or math.inf) else None
