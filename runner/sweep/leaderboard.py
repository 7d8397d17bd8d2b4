"""Runs ranked best first, as text, JSON or CSV."""

import json
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from runner.errors import UsageError, suggest
from runner.metric_mode import ends_in_score, metric_mode
from runner.overrides import format_value
from runner.rundir.identity import ABSENT
from runner.rundir.json_files import AnyPath, json_safe
from runner.sweep.best_commands import commands_for
from runner.sweep.comparability import (
    describe_doubts,
    describe_equal_scores,
    describe_inherited_scores,
    describe_unversioned_differences,
    why_not_comparable,
)
from runner.sweep.entries import Entry, read_runs
from runner.sweep.fitting import fitted_lines, terminal_width
from runner.sweep.hparam_columns import hparam_columns
from runner.sweep.seed_groups import SeedGroup, ranked_groups, without_seeds
from runner.sweep.selection import Selection
from runner.sweep.version_columns import version_columns
from runner.text_tables import aligned_lines, csv_cell

_MARKS = ("doubts", "has_sources_best")
"""The fields of an entry that JSON and CSV show only where a run has them."""


def list_runs(
    root: AnyPath, sort: str | None = None, output_format: str = "text", selection: Selection | None = None
) -> str:
    """The leaderboard of the runs under `root`, as `text`, `json` or `csv`, without a final newline."""
    entries, selection = read_runs(root), selection or Selection()
    board = Leaderboard(selection.matching(entries), sort, best=selection.best, unfiltered=entries)
    if output_format == "text" and not board.entries and not board.has_debug_runs:
        return f"No run under {root} passes the filters." if entries else f"There are no runs under {root}."
    return {"text": board.as_text, "json": board.as_json, "csv": board.as_csv}[output_format]()


class Leaderboard:
    def __init__(
        self,
        entries: Sequence[Entry],
        sort: str | None = None,
        *,
        with_debug_runs: bool = False,
        best: int | None = None,
        unfiltered: Sequence[Entry] = (),
    ) -> None:
        """Rank by `sort`, or else by the metric that most of the runs monitor, and keep the `best` of them.

        `unfiltered` has the runs that the entries were chosen from, which may include other versions of theirs.
        """
        shown = {entry.location for entry in entries}
        self._hidden = [entry for entry in unfiltered if entry.location not in shown]
        self.has_debug_runs = any(entry.is_debug for entry in entries)
        entries = [entry for entry in entries if with_debug_runs or not entry.is_debug]
        self.metrics = list({name: None for entry in entries for name in entry.metrics})
        if sort and self.metrics and sort not in self.metrics:
            raise UsageError(f"--sort: no run has a metric {sort!r}. {suggest(sort, self.metrics)}")
        self.metric = sort or _most_common([entry.result.get("monitor") for entry in entries]) or "val/loss"
        modes = [entry.result.get("monitor_mode") for entry in entries if entry.result.get("monitor") == self.metric]
        by_name = "max" if ends_in_score(self.metric) else metric_mode(self.metric)
        self.mode = _most_common([mode for mode in modes if mode in ("min", "max")]) or by_name
        self._all_entries = sorted(entries, key=self._sort_key)
        self.entries = self._all_entries[:best]
        self.versions = version_columns([entry.version for entry in self.entries])
        self.labels = [key for key in ("tags", "notes") if any(key in entry.labels for entry in self.entries)]

    def as_json(self) -> str:
        return json.dumps(self.as_dicts(), indent=2)

    def as_dicts(self) -> list[dict[str, Any]]:
        rows = []
        for entry, version in zip(self.entries, self.versions, strict=True):
            hashes = {key: value for key, value in version.items() if value and key != "changes"}
            row = {**entry.result, "dir": entry.location, "state": entry.state, **hashes, **entry.labels}
            rows.append(row | {key: getattr(entry, key) for key in _MARKS if getattr(entry, key)})
        return json_safe(rows)

    def as_csv(self) -> str:
        hparams = hparam_columns(self.entries)
        names = [*hparams[0], *self.metrics, *self.versions[0], *self.labels] if self.entries else []
        marks = [key for key in _MARKS if any(getattr(entry, key) for entry in self.entries)]
        rows: list[list[Any]] = [["dir", "state", "step", *names, *marks]]
        for entry, row, version in zip(self.entries, hparams, self.versions, strict=True):
            scores = [ABSENT if score is None else score for score in map(entry.score, self.metrics)]
            cells = [*row.values(), *scores, *version.values(), *self._label_cells(entry)]
            cells += [", ".join(entry.doubts) if key == "doubts" else getattr(entry, key) for key in marks]
            rows.append([entry.location, entry.state, entry.result.get("step", ABSENT), *cells])
        return "\n".join(",".join(csv_cell(_text(value)) for value in row) for row in rows)

    def as_text(self) -> str:
        """The tables fit the terminal, if stdout is one."""
        if not self.entries:
            return "There are only debug runs, which are not ranked." if self.has_debug_runs else "There are no runs."
        hparams, metrics = _columns(self.entries), self._shown_metrics()
        rows = [["#", *metrics, *hparams[0], *self.labels, "state", "step", "dir"]]
        for rank, (entry, row) in enumerate(zip(self.entries, hparams, strict=True), start=1):
            scores = [_format_score(entry.score(name)) for name in metrics]
            last_cells = [entry.state, _text(entry.result.get("step", ABSENT)), entry.location]
            labels = [" ".join(cell.split()) for cell in self._label_cells(entry)]  # Notes may have several lines.
            rows.append([str(rank), *scores, *map(short_text, [*row.values(), *labels]), *last_cells])
        parts = [_titled(f"By {self.metric}, {'lowest' if self.mode == 'min' else 'highest'} first:", rows, metrics)]
        notes = describe_doubts(self.entries) + describe_inherited_scores(self.entries)
        if cause := why_not_comparable(self.entries, self.metric):
            notes.insert(0, f"These scores may not compare, because {cause}.")
        # A mean over only the best runs would be too good.
        all_hparams = hparams if len(self.entries) == len(self._all_entries) else _columns(self._all_entries)
        parts += _wrapped(notes + describe_unversioned_differences(self._all_entries, all_hparams))
        groups = ranked_groups(self._all_entries, all_hparams, self.metric, self.mode)[: len(self.entries)]
        if any(len(group.runs) + len(group.diverged) > 1 for group in groups):
            parts.append(_table_of_means(groups, metrics))
        own_keys = [{key: value for key, value in row.items() if key not in self.versions[0]} for row in hparams]
        parts += _wrapped(describe_equal_scores(self.entries, own_keys))
        if groups:
            parts.append(self._commands(min(groups[0].runs, key=lambda run: run.has_sources_best), all_hparams))
        return "\n\n".join(parts)

    def _commands(self, best: Entry, rows: list[dict[str, Any]]) -> str:
        """`rows` has the columns of all entries. The versions of the best config that a filter hides count too."""
        entries = [*self._all_entries, *(entry for entry in self._hidden if entry.hparams == best.hparams)]
        rows = rows if len(entries) == len(rows) else _columns(entries)
        row = next(row for entry, row in zip(entries, rows, strict=True) if entry is best)
        return commands_for(best, without_seeds(row), entries, rows)

    def _label_cells(self, entry: Entry) -> list[str]:
        texts = {"tags": ",".join(entry.labels.get("tags", ())), "notes": entry.labels.get("notes", "")}
        return [texts[key] for key in self.labels]

    def _sort_key(self, entry: Entry) -> tuple[bool, bool, float, bool]:
        """A source ranks above the branches that only repeat its score."""
        score = entry.score(self.metric)
        cost = (score or 0) * (1 if self.mode == "min" else -1)
        return score is None, entry.state == "failed", cost, entry.has_sources_best

    def _shown_metrics(self) -> list[str]:
        """The ranking metric, and the headline score on each split. CSV and JSON have them all."""
        headline = [name for name in self.metrics if name.partition("/")[2] in ("accuracy", "r2")]
        same_on_test = [name for name in self.metrics if name == self.metric.replace("val/", "test/")]
        return list(dict.fromkeys([self.metric, *(headline or same_on_test)]))


def _wrapped(notes: list[str]) -> list[str]:
    return [textwrap.fill(note, width) for note in notes] if (width := terminal_width()) else notes


def _columns(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each run, its hyperparameters and versions."""
    versions = version_columns([entry.version for entry in entries])
    return [row | version for row, version in zip(hparam_columns(entries), versions, strict=True)]


def _table_of_means(groups: list[SeedGroup], metrics: list[str]) -> str:
    has_folds = any(group.folds[1] for group in groups)
    has_seeds = not has_folds or any(group.seeds[1] > 1 for group in groups)
    over = [name for name, shown in (("folds", has_folds), ("seeds", has_seeds)) if shown]
    rows = [["#", *metrics, *groups[0].columns, *over]]
    for rank, group in enumerate(groups, start=1):
        scores = [_mean_and_std([run.score(name) for run in group.runs]) for name in metrics]
        counts = {"folds": _count_of(*group.folds), "seeds": _count_of(*group.seeds)}
        rows.append([str(rank), *scores, *map(short_text, group.columns.values()), *(counts[name] for name in over)])
    return _titled(f"Mean ± standard deviation over {' and '.join(over)}, of finished runs:", rows, metrics)


def _count_of(found: int, whole: int) -> str:
    return f"{found} of {whole}" if found < whole else str(whole or "")


def _most_common(values: list[Any]) -> str | None:
    counts = Counter(value for value in values if isinstance(value, str))
    return counts.most_common(1)[0][0] if counts else None


def _text(value: Any) -> str:
    return "" if value is ABSENT else value if isinstance(value, str) else format_value(value)


def short_text(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else _text(value)
    # Cut out the middle, since paths tend to differ at their ends.
    return text if len(text) <= 48 else f"{text[:20]}...{text[-25:]}"


def _format_score(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if 0.01 <= abs(value) < 1e6 else f"{value:.3g}"


def _mean_and_std(scores: list[float | None]) -> str:
    known = [score for score in scores if score is not None]
    mean = _format_score(statistics.fmean(known) if known else None)
    return f"{mean} ± {statistics.stdev(known):.2g}" if len(known) > 1 else mean


def _titled(title: str, rows: list[list[str]], metrics: list[str]) -> str:
    rows = [[cell or "-" for cell in row] for row in rows]
    if (width := terminal_width()) is None:
        return "\n".join([title, *aligned_lines(rows)])
    return "\n".join([*textwrap.wrap(title, width), *fitted_lines(rows, width, metrics)])
