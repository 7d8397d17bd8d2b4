"""Telling someone who may have meant to resume a run that they are starting a new one."""

import os
from collections.abc import Mapping
from typing import Any

from runner.rundir.directory import RUN_NAME, RunDirectory
from runner.rundir.identity import (
    ABSENT,
    as_override,
    canonical,
    differences,
    format_value,
    hashed_values,
    override_key,
    persistent_overrides,
    run_id,
    shell_command,
)
from runner.rundir.json_files import AnyPath

MAX_KEYS = 5
"""Runs that differ in more keys than this are not nearly identical."""
_BUDGET = ("train.epochs", "train.max_steps")
_read: dict[str, dict[str, Any]] = {}


def describe_similar_run(root: AnyPath, config: Mapping[str, Any], overrides: list[str]) -> str | None:
    """A note on how a new run differs from the one most like it under `root`, if any is nearly identical."""
    new = hashed_values(config)
    near = _nearly_identical(root, config)
    source = new.get("init.source")
    shorter = [(run, old) for run, old in near if _only_budget_grew(run, old, new)]
    # Whoever names a run as the source knows that this is another.
    known = source and any(os.path.realpath(source) == os.path.realpath(run) for run, _ in near)
    if not near or (known and not shorter):
        return None
    if shorter:
        run, old = max(shorter, key=lambda pair: (pair[0].read_result() or {}).get("step") or 0)
    else:
        run, old = near[0]
    lines = [f"This is a new run. It differs from {run} in:"]
    lines += [f"  {key}: {_brief(before)} -> {_brief(now)}" for key, (before, now) in differences(old, new).items()]
    if shorter:
        kept = [
            each for each in persistent_overrides(overrides) if override_key(each) not in ("init.source", "init.parts")
        ]
        lines.append("To continue that run instead of starting from the beginning:")
        lines.append("  " + shell_command([*kept, as_override("init.source", str(run)), "init.parts=all"]))
    return "\n".join(lines)


def _nearly_identical(root: AnyPath, config: Mapping[str, Any]) -> list[tuple[RunDirectory, dict[str, Any]]]:
    """Runs with their settings, the nearest first. Plain equality is close enough for this, and far quicker."""
    try:
        names = sorted(os.listdir(root))
    except OSError:
        return []
    new, own, found = hashed_values(config), f"-{run_id(config)}", []
    for name in names:
        if RUN_NAME.fullmatch(name) and not name.endswith(own):
            path = os.path.join(root, name)
            old = _settings_of(path)
            if old and 0 < (count := len(_unequal(old, new))) <= MAX_KEYS:
                found.append((count, path, old))
    return [(RunDirectory(path), old) for _, path, old in sorted(found, key=lambda each: each[0])]


def _settings_of(path: str) -> dict[str, Any]:
    # A run's settings never change, so the trials of a sweep need read each neighbour only once.
    if not _read.get(path):
        _read[path] = hashed_values(RunDirectory(path).skim_config() or {})
    return _read[path]


def _unequal(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key, value in new.items() if old.get(key, ABSENT) != value] + list(old.keys() - new.keys())


def _only_budget_grew(run: RunDirectory, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    budgets = [(old.get(key), new.get(key)) for key in _BUDGET]
    (old_epochs, epochs), (old_steps, steps) = budgets
    for key in _unequal(old, new):
        before, now = old.get(key, ABSENT), new.get(key, ABSENT)
        # A schedule's length may follow the budget by interpolation.
        follows = key in _BUDGET or (key.startswith("scheduler.") and (before, now) in budgets)
        if not follows and canonical(before, key) != canonical(now, key):
            return False
    if (old_epochs, old_steps) == (epochs, steps) or not run.has_checkpoint():
        return False
    result = run.read_result() or {}
    if steps is not None:
        had, wanted = result.get("steps") if old_steps is None else old_steps, steps
    else:
        had, wanted = old_epochs if old_steps is None else result.get("epoch"), epochs
    return isinstance(had, int | float) and isinstance(wanted, int | float) and wanted > had


def _brief(value: Any) -> str:
    text = ABSENT.value if value is ABSENT else format_value(value)
    return text if len(text) <= 60 else text[:57] + "..."
