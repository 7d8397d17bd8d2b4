"""Reads run directories, including unfinished and damaged ones, as entries of the leaderboard."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.errors import UsageError
from runner.hazards.history import recorded_doubts, unversioned_inputs
from runner.hazards.inherited_best import has_sources_best
from runner.mirror.listing import copy_files, copy_runs
from runner.mirror.reading import RECORDS, Need
from runner.rundir.directory import OLD_RUN_SUFFIX, RUN_NAME, RunDirectory
from runner.rundir.identity import hashed_values
from runner.rundir.json_files import AnyPath
from runner.rundir.lock import LOCK_FILE, is_locked
from runner.rundir.provenance import read_attempts
from runner.rundir.tags import tags_and_notes
from runner.sweep import membership
from runner.sweep.version_columns import RunVersion, read_version
from runner.urls import is_url


@dataclass
class Entry:
    path: Path
    state: str
    """finished, paused, pruned, failed, running, crashed or damaged."""
    result: dict[str, Any]
    hparams: dict[str, Any]
    """By dotted key, the values that decide the run's id; empty if its config cannot be read."""
    overrides: list[str] | None
    """The overrides of the run's latest start, or None if they were not recorded."""
    choices: dict[str, Any]
    """The option chosen in each config group."""
    version: RunVersion
    labels: dict[str, Any]
    """Its `tags` and `notes`, if it has any."""
    doubts: Sequence[str] = ()
    """Why its scores may be wrong, as a rerun of it would warn."""
    has_sources_best: bool = False
    """Whether its best weights, and so its scores, are still those of its `init.source`."""
    config_flags: Sequence[str] = ()
    """The arguments that chose the config files of its latest start, if they were not the usual ones."""
    unversioned: dict[str, str] = field(default_factory=dict)
    """The hashes of the files and the code that it trained with, but that are no part of its version."""
    url: str | None = None
    """Where the run is, if `path` is only a copy of some of its files."""

    @property
    def location(self) -> str:
        return self.url or str(self.path)

    def score(self, metric: str) -> float | None:
        value = self.metrics.get(metric)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    @property
    def is_debug(self) -> bool:
        return any(key.split(".")[:2] == ["train", "debug"] for key in self.hparams)

    @property
    def metrics(self) -> dict[str, Any]:
        return _mapping(self.result.get("metrics"))


def read_run(path: AnyPath) -> Entry:
    run = RunDirectory(path)
    result = run.read_result()
    if result is None or result["status"] == "running":
        if is_locked(run):
            state = "running"
        else:
            result = run.read_result()  # It may have ended between the first read and the lock check.
            state = _state(result) if result else "damaged" if run.result.exists() else "crashed"
    else:
        state = _state(result)
    attempts = read_attempts(run)
    attempt = attempts[-1] if attempts else {}
    overrides, flags = _arguments(attempt.get("overrides")), _arguments(attempt.get("config_flags")) or ()
    choices = {group: name for group, name in _mapping(attempt.get("choices")).items() if not group.startswith("hydra")}
    config, result = run.read_config_fast() or {}, result or {}
    return Entry(
        path=run.path,
        state=state,
        result=result,
        hparams=hashed_values(config),
        overrides=overrides,
        choices=choices,
        version=read_version(run, config, result),
        labels=tags_and_notes(config),
        doubts=recorded_doubts(attempts),
        has_sources_best=has_sources_best(attempts, result),
        config_flags=flags,
        unversioned=unversioned_inputs(attempts),
    )


def read_runs(root: AnyPath, need: Need = RECORDS) -> list[Entry]:
    """Every run at or below `root`, in order of path. Under a URL, the files that `need` names are fetched."""
    if is_url(root):
        return _read_mirrored(root, need)
    if not os.path.isdir(root):
        raise UsageError(f"{os.fspath(root)} is not a directory. Give the folder that holds the runs, as in run.root.")
    entries, seen = [], set()
    for folder, folders, files in os.walk(root, followlinks=True):
        stat = os.stat(folder)
        visited = (stat.st_dev, stat.st_ino) in seen
        seen.add((stat.st_dev, stat.st_ino))
        if visited or _is_run(folder, files):
            entries += [] if visited else [read_run(folder)]
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith(".") and not OLD_RUN_SUFFIX.search(name))
    return entries


def _read_mirrored(root: AnyPath, need: Need) -> list[Entry]:
    entries = []
    for path, url, is_leased in copy_runs(root, need):
        entry = read_run(path)
        entries.append(
            replace(entry, url=url, state="running" if is_leased and entry.state == "crashed" else entry.state)
        )
    for folder in {entry.location.rpartition("/")[0] for entry in entries}:
        copy_files(folder, membership.FOLDER, membership.SUFFIX, need)
    return entries


def _is_run(folder: str, files: list[str]) -> bool:
    """A folder with a run's name needs only one of a run's files, as it may be damaged. A renamed one needs two."""
    count = len({"config.yaml", "result.json", "provenance.json", "metrics.jsonl", LOCK_FILE}.intersection(files))
    return count >= (1 if RUN_NAME.fullmatch(os.path.basename(folder)) else 2)


def _state(result: dict[str, Any]) -> str:
    """The state of a run that no process has locked."""
    if result["status"] == "running":
        return "crashed"
    return "pruned" if result.get("reason") == "pruned" else result["status"]


def _arguments(recorded: Any) -> list[str] | None:
    return list(map(str, recorded)) if isinstance(recorded, list) else None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
