"""Which of a leaderboard's runs are averaged, and how their means rank."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.rundir.directory import owning_run
from runner.rundir.identity import canonical
from runner.sweep.entries import Entry

SEED_KEYS = ("seed", "data.split.seed")
FOLD_KEY = "data.split.fold"


@dataclass
class SeedGroup:
    """The runs of one version that differ only in seeds and folds."""

    columns: dict[str, Any]
    runs: list[Entry] = field(default_factory=list)
    """Those that have finished, and count in the mean."""
    diverged: list[Entry] = field(default_factory=list)
    has_pruned_run: bool = False

    @property
    def folds(self) -> tuple[int, int]:
        """How many different folds the runs have, and how many there are. The second is 0 without cross-validation."""
        found = {run.hparams.get(FOLD_KEY) for run in self.runs}
        return len(found), int(self.runs[0].hparams.get("data.split.folds", 0))

    @property
    def seeds(self) -> tuple[int, int]:
        """How many seeds have finished in the fold that has the fewest, and how many the fold with the most has."""
        return min(_seeds_per_fold(self.runs)), max(_seeds_per_fold(self.runs + self.diverged))

    @property
    def is_partial(self) -> bool:
        return self.has_pruned_run or any(found < whole for found, whole in (self.folds, self.seeds))


def ranked_groups(entries: Sequence[Entry], rows: Sequence[dict[str, Any]], metric: str, mode: str) -> list[SeedGroup]:
    """The best mean comes first. `rows` has the entries' columns, and each group keeps the entries' order.

    A partial mean may lack the hard fold or seed. So it ranks below all that are whole, as does a config whose runs
    only repeat the scores of a source that is listed too.
    """
    names = {entry.path.name for entry in entries}  # A source's path may be relative to another directory.
    own_bests = {_best_of(entry) for entry in entries if not entry.has_sources_best}  # It may have been renamed, too.

    def repeats_listed_source(run: Entry) -> bool:
        source = owning_run(Path(str(run.hparams.get("init.source"))))
        return run.has_sources_best and (source.name in names or _best_of(run) in own_bests)

    def rank(group: SeedGroup) -> tuple[bool, float]:
        mean = statistics.fmean(run.metrics[metric] for run in group.runs)
        return group.is_partial or all(map(repeats_listed_source, group.runs)), mean if mode == "min" else -mean

    return sorted((group for group in _groups(entries, rows, metric) if group.runs), key=rank)


def without_seeds(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in (*SEED_KEYS, FOLD_KEY)}


def _seeds_per_fold(runs: Sequence[Entry]) -> Iterable[int]:
    seeds = {(run.hparams.get(FOLD_KEY), canonical([run.hparams.get(key) for key in SEED_KEYS])) for run in runs}
    return Counter(fold for fold, _ in seeds).values()


def _best_of(run: Entry) -> str:
    return canonical([run.result.get("best_step"), run.score(str(run.result.get("monitor")))])


def _groups(entries: Sequence[Entry], rows: Sequence[dict[str, Any]], metric: str) -> list[SeedGroup]:
    # A run may have been copied, or trained twice. Which of the two counts must not depend on their scores.
    counted: dict[str, str] = {}
    for entry, row in sorted(zip(entries, rows, strict=True), key=lambda pair: pair[0].location):
        if entry.state == "finished" and entry.version.is_comparable:
            counted.setdefault(canonical(row), entry.location)
    groups: dict[str, SeedGroup] = {}
    for entry, row in zip(entries, rows, strict=True):
        shared = without_seeds(row)
        group = groups.setdefault(
            canonical(shared) if entry.version.is_comparable else entry.location, SeedGroup(shared)
        )
        if entry.state == "finished" and entry.hparams and entry.score(metric) is not None:
            if not entry.version.is_comparable or counted[canonical(row)] == entry.location:
                group.runs.append(entry)
        elif entry.result.get("reason") == "diverged" and entry.hparams:
            group.diverged.append(entry)
        elif entry.state == "pruned":
            group.has_pruned_run = True
    return list(groups.values())
