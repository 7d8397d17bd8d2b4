"""Runs and trials as plain dicts, for Python."""

import os
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

from runner.rundir.json_files import AnyPath
from runner.sweep.entries import read_run, read_runs
from runner.sweep.leaderboard import Leaderboard
from runner.sweep.selection import Selection

if TYPE_CHECKING:
    from runner.sweep.trials import Outcome


def list_runs(
    root: AnyPath = "outputs",
    *,
    sort: str | None = None,
    tags: Sequence[str] = (),
    where: Mapping[str, Any] | None = None,
    sweep: str | None = None,
    best: int | None = None,
) -> list[dict[str, Any]]:
    """What `python -m runner list --json` prints: the runs under `root`, best first by `sort` or by their monitor.

    A run must have all the `tags`, and each key's value in `where`, or one of them if that is a set. `sweep` is a
    sweep's id, or "last". Of the runs that pass, the `best` are kept.
    """
    values = {key: list(value) if isinstance(value, Set) else [value] for key, value in (where or {}).items()}
    selection = Selection([tags] if isinstance(tags, str) else list(map(str, tags)), values, sweep, best)
    return Leaderboard(selection.matching(read_runs(os.path.expanduser(root))), sort, best=best).as_dicts()


def outcome_rows(outcomes: Sequence["Outcome"]) -> list[dict[str, Any]]:
    """A trial that failed may have no directory, or one whose result is from an earlier attempt."""
    rows = []
    for outcome in outcomes:
        row: dict[str, Any] = {"dir": None, "metrics": {}}
        if outcome.directory and os.path.isdir(outcome.directory):
            (row,) = Leaderboard([read_run(outcome.directory)], with_debug_runs=True).as_dicts()
        if outcome.error is not None:
            metrics = row.get("metrics", {}) if row.get("status") == "failed" else {}
            row |= {"status": "failed", "state": "failed", "error": outcome.error, "metrics": metrics}
        rows.append(row)
    return rows
