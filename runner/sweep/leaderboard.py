"""Runs ranked best first, as text, JSON or CSV."""

import json
import math
import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from runner.errors import UsageError, suggest
from runner.metric_mode import metric_mode
from runner.objects.nodes import passed_keys, rerun_command
from runner.overrides import format_value, persistent_overrides, shell_command
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import ABSENT, canonical
from runner.rundir.json_files import AnyPath, json_safe
from runner.rundir.version import list_first_few
from runner.sweep.entries import Entry, read_runs
from runner.sweep.fitting import fitted_lines, terminal_width
from runner.sweep.hparam_columns import hparam_columns
from runner.sweep.selection import Selection
from runner.sweep.version_columns import HASH_COLUMNS, UNKNOWN, version_columns
from runner.text_tables import aligned_lines, csv_cell

SEED_KEYS = ("seed", "data.split.seed")
FOLD_KEY = "data.split.fold"
_DEFAULT_LOSSES = ("None", "CrossEntropyLoss", "MSELoss")
_DEFAULT_LOSS_ARGUMENTS = {"loss.label_smoothing": 0, "loss.reduction": "mean", "loss.ignore_index": -100}

Group: TypeAlias = tuple[dict[str, Any], list[Entry]]
"""The columns that some runs have in common, and those runs."""


def list_runs(
    root: AnyPath, sort: str | None = None, output_format: str = "text", selection: Selection | None = None
) -> str:
    """The leaderboard of the runs under `root`, as `text`, `json` or `csv`, without a final newline."""
    entries, selection = read_runs(root), selection or Selection()
    board = Leaderboard(selection.matching(entries), sort, best=selection.best)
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
    ) -> None:
        """Rank by `sort`, or else by the metric that most of the runs monitor, and keep the `best` of them."""
        self.has_debug_runs = any(entry.is_debug for entry in entries)
        entries = [entry for entry in entries if with_debug_runs or not entry.is_debug]
        self.metrics = list({name: None for entry in entries for name in entry.metrics})
        if sort and self.metrics and sort not in self.metrics:
            raise UsageError(f"--sort: no run has a metric {sort!r}. {suggest(sort, self.metrics)}")
        self.metric = sort or _most_common([entry.result.get("monitor") for entry in entries]) or "val/loss"
        modes = [entry.result.get("monitor_mode") for entry in entries if entry.result.get("monitor") == self.metric]
        self.mode = _most_common([mode for mode in modes if mode in ("min", "max")]) or metric_mode(self.metric)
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
            rows.append({**entry.result, "dir": entry.location, "state": entry.state, **hashes, **entry.labels})
        return json_safe(rows)

    def as_csv(self) -> str:
        hparams = hparam_columns(self.entries)
        names = [*hparams[0], *self.metrics, *self.versions[0], *self.labels] if self.entries else []
        rows: list[list[Any]] = [["dir", "state", "step", *names]]
        for entry, row, version in zip(self.entries, hparams, self.versions, strict=True):
            scores = [ABSENT if score is None else score for score in map(entry.score, self.metrics)]
            cells = [*row.values(), *scores, *version.values(), *self._label_cells(entry)]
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
        if cause := self._why_not_comparable():
            parts.append(f"These scores may not compare, because {cause}.")
        # A mean over only the best runs would be too good.
        all_hparams = hparams if len(self.entries) == len(self._all_entries) else _columns(self._all_entries)
        groups = self._group_by_config(all_hparams)[: len(self.entries)]
        if any(len(runs) > 1 for _, runs in groups):
            parts.append(_table_of_means(groups, metrics))
        if groups:
            parts.append(self._commands(groups[0][1][0], groups[0][0], all_hparams))
        return "\n\n".join(parts)

    def _why_not_comparable(self) -> str | None:
        scored = [entry for entry in self.entries if entry.hparams and entry.score(self.metric) is not None]
        if self.metric.endswith("/loss") and len(set(map(_loss_options, scored))) > 1:
            return "the runs have different losses. Rank them by another metric, with train.monitor or --sort"
        if self.metric.startswith("val/") and len(set(map(_validation_limit, scored))) > 1:
            return "train.limit_val_batches gives the runs different validation rows"
        if names := sorted(
            {name for entry in scored if entry.version.is_comparable for name in entry.version.rewritten}
        ):
            return f"{list_first_few(names)} changed during a run. That does no harm if the task only writes there"
        return None

    def _label_cells(self, entry: Entry) -> list[str]:
        texts = {"tags": ",".join(entry.labels.get("tags", ())), "notes": entry.labels.get("notes", "")}
        return [texts[key] for key in self.labels]

    def _sort_key(self, entry: Entry) -> tuple[bool, bool, float]:
        score = entry.score(self.metric)
        return score is None, entry.state == "failed", self._cost(score or 0)

    def _cost(self, score: float) -> float:
        return score if self.mode == "min" else -score

    def _shown_metrics(self) -> list[str]:
        """The ranking metric, and the headline score on each split. CSV and JSON have them all."""
        headline = [name for name in self.metrics if name.partition("/")[2] in ("accuracy", "r2")]
        same_on_test = [name for name in self.metrics if name == self.metric.replace("val/", "test/")]
        return list(dict.fromkeys([self.metric, *(headline or same_on_test)]))

    def _group_by_config(self, hparams: list[dict[str, Any]]) -> list[Group]:
        """Finished runs of one version that differ only in seeds and folds. The best mean, and its best run, lead.

        A mean that lacks a fold or a pruned run may lack the hard one, so it ranks below all that are whole.
        """
        groups: dict[str, Group] = {}
        pruned = set()
        # A run may have been copied, or trained twice. Which of the two counts must not depend on their scores.
        counted: dict[str, str] = {}
        for entry, row in sorted(zip(self._all_entries, hparams, strict=True), key=lambda pair: pair[0].location):
            if entry.state == "finished" and entry.version.is_comparable:
                counted.setdefault(canonical(row), entry.location)
        for entry, row in zip(self._all_entries, hparams, strict=True):
            shared = {key: value for key, value in row.items() if key not in (*SEED_KEYS, FOLD_KEY)}
            key = canonical(shared) if entry.version.is_comparable else entry.location
            if entry.state == "finished" and entry.hparams and entry.score(self.metric) is not None:
                if not entry.version.is_comparable or counted[canonical(row)] == entry.location:
                    groups.setdefault(key, (shared, []))[1].append(entry)
            elif entry.state == "pruned":
                pruned.add(key)

        def rank(key: str) -> tuple[bool, float]:
            runs = groups[key][1]
            found, folds = _count_folds(runs)
            mean = statistics.fmean(run.metrics[self.metric] for run in runs)
            return key in pruned or found < folds, self._cost(mean)

        return [groups[key] for key in sorted(groups, key=rank)]

    def _commands(self, best: Entry, row: dict[str, Any], all_rows: list[dict[str, Any]]) -> str:
        """A command names a config and no version, so with several versions it says which one the score is of."""
        rerun = persistent_overrides(best.overrides or [])
        is_edited = _has_newer_files(best) or any(_files_differ(best, other) for other in self._all_entries)
        if best.overrides is None or (is_edited and not passed_keys(best.hparams)):  # `runner.run` takes no flags.
            rerun = _stored_config_arguments(best)
        predict = ["predict", best.location, "FILE", "--out", "predictions.csv"]
        own = {key: row[key] for key in HASH_COLUMNS if row.get(key)}
        alike = [other for other in all_rows if all(other[key] == row[key] for key in row.keys() - {"key_order"})]
        rivals = dict.fromkeys(own, all_rows) | {"key_order": alike}  # Other configs may well have another order.
        differing = [key for key in own if any(other[key] not in ("", own[key]) for other in rivals[key])]
        note, copy = "", RunDirectory(best.path).code
        if differing or not best.version.is_comparable:
            # Under `auto`, it could be refused, or print another version's result.
            rerun = [*(argument for argument in rerun if argument != "run.resume=auto"), "run.resume=fork"]
            known = " and ".join(f"{key} {value}" for key, value in own.items() if value != UNKNOWN)
            whose = known if best.version.is_comparable else "no single known version of the code and data"
            note = f"\nThat uses the code and data as they are now. The best score belongs to {whose}."
            if "code_version" in own and copy.is_dir():
                predict.append("--stored-code")
        use = f"runner.load({best.location!r})" if "model" in passed_keys(best.hparams) else shell_command(predict)
        return f"Run the best config:\n  {rerun_command(rerun, best.hparams)}{note}\nPredict with it:\n  {use}"


def _columns(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each run, its hyperparameters and versions."""
    versions = version_columns([entry.version for entry in entries])
    return [row | version for row, version in zip(hparam_columns(entries), versions, strict=True)]


def _stored_config_arguments(entry: Entry) -> list[str]:
    """A run's config.yaml also has the options of its last attempt, which could restart or pause it again."""
    options = (RunDirectory(entry.path).read_config_fast() or {}).get("run") or {}
    resets = ["run.resume=auto"] if options.get("resume") in ("restart", "force") else []
    resets += [f"run.{key}=null" for key in ("pause_at", "max_time") if options.get(key) is not None]
    return ["--config-path", str(entry.path.resolve()), "--config-name", "config", *resets]


def _has_newer_files(entry: Entry) -> bool:
    """Whether a file in ./conf that the run may have been composed from has been saved since its latest start.

    Those are the files at the top, those of its options, and any that one of these names, as in a defaults list.
    """
    options = [Path("conf", group.partition("@")[0], f"{option}.yaml") for group, option in entry.choices.items()]
    used = [file for file in (*Path("conf").glob("*.yaml"), *options) if file.is_file()]
    words = {word for file in used for word in re.findall(r"[\w-]+", file.read_text("utf-8", "replace"))}
    used += [file for file in Path("conf").rglob("*.yaml") if file.stem in words and file.is_file()]
    started = RunDirectory(entry.path).provenance
    return started.exists() and any(file.stat().st_mtime > started.stat().st_mtime for file in used)


def _files_differ(one: Entry, other: Entry) -> bool:
    """Whether a config file was edited between two runs: the same overrides gave them different values."""
    if one.overrides is None or other.overrides is None or not other.hparams:
        return False
    is_same_command = sorted(persistent_overrides(one.overrides)) == sorted(persistent_overrides(other.overrides))
    return is_same_command and canonical(one.hparams) != canonical(other.hparams)


def _loss_options(entry: Entry) -> str:
    """Naming one of the default losses, or a default of their arguments, changes nothing."""
    return canonical(
        {
            key: value
            for key, value in entry.hparams.items()
            if key.split(".")[0] == "loss"
            and str(value).removeprefix("torch.nn.") not in _DEFAULT_LOSSES
            and value != _DEFAULT_LOSS_ARGUMENTS.get(key)
        }
    )


def _validation_limit(entry: Entry) -> int | None:
    """The rows that `train.limit_val_batches` leaves, or None if it leaves all."""
    limit = (entry.hparams.get("train.limit_val_batches") or 0) * entry.hparams.get("train.batch_size", 1)
    rows = entry.result["rows"].get("val") if isinstance(entry.result.get("rows"), dict) else None
    return limit if 0 < limit < (rows or math.inf) else None


def _table_of_means(groups: list[Group], metrics: list[str]) -> str:
    has_folds = any(_count_folds(runs)[1] for _, runs in groups)
    has_seeds = not has_folds or any(_count_seeds(runs) > 1 for _, runs in groups)
    over = [name for name, shown in (("folds", has_folds), ("seeds", has_seeds)) if shown]
    rows = [["#", *metrics, *groups[0][0], *over]]
    for rank, (row, runs) in enumerate(groups, start=1):
        scores = [_mean_and_std([run.score(name) for run in runs]) for name in metrics]
        found, folds = _count_folds(runs)
        counts = {
            "folds": f"{found} of {folds}" if found < folds else str(folds or ""),
            "seeds": str(_count_seeds(runs)),
        }
        rows.append([str(rank), *scores, *map(short_text, row.values()), *(counts[name] for name in over)])
    return _titled(f"Mean ± standard deviation over {' and '.join(over)}, of finished runs:", rows, metrics)


def _count_folds(runs: list[Entry]) -> tuple[int, int]:
    """How many different folds the runs have, and how many there are. The second is 0 without cross-validation."""
    return len({run.hparams.get(FOLD_KEY) for run in runs}), int(runs[0].hparams.get("data.split.folds", 0))


def _count_seeds(runs: list[Entry]) -> int:
    """The most runs that any one fold has."""
    return max(Counter(run.hparams.get(FOLD_KEY) for run in runs).values())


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
    same = [name for name, *cells in zip(*rows, strict=True) if len(set(cells)) == 1 and name not in (*metrics, "dir")]
    same = [name for name in same if name != "state" or rows[1][rows[0].index(name)] == "finished"]
    spare = [*same, "step", "notes", *metrics[1:], "tags"]
    return "\n".join([*textwrap.wrap(title, width), *fitted_lines(rows, width, metrics, spare)])
