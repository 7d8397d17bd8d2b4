"""Tells a user who may have meant to resume a run that their config starts a new one, and which keys differ."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from runner.errors import list_first_few
from runner.objects.nodes import rerun_command, seeding_advice
from runner.overrides import as_override, format_value, override_key, persistent_overrides
from runner.rundir.directory import RUN_NAME, RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.identity import ABSENT, canonical, config_diff, hashed_values, run_id
from runner.rundir.json_files import AnyPath
from runner.rundir.version import Version, changed_in_both, code_edited_since

MAX_KEYS = 5
"""Runs that differ in more keys than this are not nearly identical."""
_BUDGET_KEYS = ("train.epochs", "train.max_steps")


def describe_similar_run(
    root: AnyPath, version: Version, overrides: list[str], flags: Sequence[str] = (), is_fork: bool = False
) -> str | None:
    """A note on how a new run differs from the one most like it under `root`, if any is nearly identical.

    A fork is most like the first run of its config, so it is told only of a shorter run.
    """
    new = hashed_values(version.config)
    similar = _nearly_identical(root, version.config)
    source = new.get("init.source")
    shorter = [(run, old) for run, old in similar if _only_budget_grew(run, old, new)]
    # A user who names one of these runs as init.source already knows that this run is a new one.
    deliberate = source and any(os.path.realpath(source) == os.path.realpath(run) for run, _ in similar)
    if not similar or ((deliberate or is_fork) and not shorter):
        return None
    if shorter:
        run, old = min(shorter, key=lambda pair: (bool(_changes(pair[0], version)), -_last_step(pair[0])))
    else:
        run, old = similar[0]
    lines = [f"This is a new run. It differs from {run} in:"]
    for key, (before, now) in config_diff(old, new).items():
        lines.append(f"  {key}: {_abbreviate(before)} -> {_abbreviate(now)}")
    if changes := _changes(run, version) if shorter else _edited(run, version):
        lines.append(f"That run has other code or data, too: {list_first_few(changes)}.")
    if shorter and not changes:
        replaced = ("init.source", "init.step", "init.parts")
        kept = [override for override in persistent_overrides(overrides) if override_key(override) not in replaced]
        kept += ["++init.step=null"] * ("init.step" in new)  # A config file may have set it.
        lines.append("To continue that run instead of starting from the beginning:")
        lines.append("  " + rerun_command([*flags, *kept, as_override("init.source", str(run)), "init.parts=all"], new))
        if (run.read_result() or {}).get("reason") == "early_stop":
            lines.append("It stopped early, so raise train.patience too.")
    if not shorter and (advice := seeding_advice(config_diff(old, new), new)):
        lines.append(advice)
    return "\n".join(lines)


def _changes(run: RunDirectory, version: Version) -> list[str]:
    """All that would keep a run of the same config from being continued."""
    stored = Fingerprints.read(run)
    changes = version.changes_since(run, stored) if stored else []
    return [str(change) for change in changes if change.kind != "input"]  # Continuing reads no first weights.


def _edited(run: RunDirectory, version: Version) -> list[str]:
    """The code and data that both configs name. What only one of them names is plain from the keys that differ."""
    stored = Fingerprints.read_or_empty(run)
    data = {path: value for path, value in version.data.items() if value is not None and stored.data.get(path)}
    changed = code_edited_since(stored, version.code) | changed_in_both(stored.data, data)
    return [f"{name} has changed" for name in sorted(changed)]


def _last_step(run: RunDirectory) -> int:
    return (run.read_result() or {}).get("step") or 0


def _nearly_identical(root: AnyPath, config: Mapping[str, Any]) -> list[tuple[RunDirectory, dict[str, Any]]]:
    """Runs with their hashed values, the nearest first. It compares with ==, which is far quicker than `canonical`."""
    try:
        names = sorted(os.listdir(root))
    except OSError:
        return []
    new, own_suffix, found = hashed_values(config), f"-{run_id(config)}", []
    for name in names:
        if RUN_NAME.fullmatch(name) and not name.endswith(own_suffix):
            run = RunDirectory(os.path.join(root, name))
            old = hashed_values(run.read_config_fast() or {})
            if old and 0 < (count := len(_unequal_keys(old, new))) <= MAX_KEYS:
                found.append((count, run, old))
    return [(run, old) for _, run, old in sorted(found, key=lambda match: match[0])]


def _unequal_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key, value in new.items() if old.get(key, ABSENT) != value] + list(old.keys() - new.keys())


def _only_budget_grew(run: RunDirectory, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether `run` has a checkpoint, and the new config differs from its config only by training for longer."""
    budgets = [(old.get(key), new.get(key)) for key in _BUDGET_KEYS]
    (old_epochs, epochs), (old_steps, steps) = budgets
    for key in _unequal_keys(old, new):
        before, now = old.get(key, ABSENT), new.get(key, ABSENT)
        # A schedule's length may follow the budget by interpolation.
        is_budget = key in _BUDGET_KEYS or (key.startswith("scheduler.") and (before, now) in budgets)
        if not is_budget and canonical(before, key) != canonical(now, key):
            return False
    if (old_epochs, old_steps) == (epochs, steps) or not run.has_checkpoint():
        return False
    result = run.read_result() or {}
    if result.get("reason") == "diverged":  # It would only diverge again.
        return False
    if steps is not None:
        old_length, new_length = result.get("steps") if old_steps is None else old_steps, steps
    else:
        old_length, new_length = old_epochs if old_steps is None else result.get("epoch"), epochs
    return isinstance(old_length, int | float) and isinstance(new_length, int | float) and new_length > old_length


def _abbreviate(value: Any) -> str:
    text = ABSENT.value if value is ABSENT else format_value(value)
    return text if len(text) <= 60 else text[:57] + "..."
