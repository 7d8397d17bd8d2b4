"""The code and data that a study's trial was scored with. The study keeps this, as the run may be deleted."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.rundir.file_hashes import single_hash
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.version import Version, changed_in_both, late_files_now
from runner.user_code.snapshot import CodeSnapshot


def summarize(versions: Sequence[Version]) -> dict[str, str]:
    """One hash for the code of all these versions, and one for each of their files and folders that is there."""
    code = sorted({digest([version.code.hashes, version.code.extra_hashes]) for version in versions})
    found = {"Your code": digest(code)} if any(version.code.hashes for version in versions) else {}
    for version in versions:
        found |= {path: digest(single_hash(value)) for path, value in version.data.items() if value is not None}
        found |= {entry["path"]: digest(entry["hash"]) for entry in version.inputs.values()}
        if order := (source := version.inputs.get("init.source", {})).get("key_order"):
            found[f"The order of keys in {source['path']}"] = order
    return found


def has_scores(trial: Mapping[str, Any]) -> bool:
    endings = [trial, *filter(None, trial.get("repeats", ()))]
    return bool(trial["rungs"]) or any(ending["cost"] is not None for ending in endings)


def changed_since_scored(trials: Sequence[Mapping[str, Any]], now: Mapping[str, str], code: CodeSnapshot) -> list[str]:
    """What is no longer as one of these trials had it. A trial of an older study has no record."""
    records = [trial["version"] for trial in trials if has_scores(trial) and isinstance(trial.get("version"), dict)]
    changed = {name for record in records for name in changed_in_both(record, now)}
    return sorted(changed | changed_late_files(trials, code))


def changed_late_files(trials: Sequence[Mapping[str, Any]], code: CodeSnapshot) -> set[str]:
    recorded = _late_files(trials)
    now = late_files_now(Fingerprints({}, {}, late_files={file["name"]: file["path"] for file in recorded}), code)
    return {file["name"] for file in recorded if file["name"] in now and now[file["name"]].syntax_hash != file["hash"]}


def new_late_files(trials: Sequence[Mapping[str, Any]], run: Fingerprints) -> list[dict[str, str]]:
    """Those late files of a run that no trial has recorded with that hash. A study lists each version only once."""
    known = {(file["name"], file["hash"]) for file in _late_files(trials)}
    used = {name: value for name, value in (run.syntax or {}).items() if name in run.late_files}
    new = (name for name in used if (name, used[name]) not in known)
    return [{"name": name, "path": run.late_files[name], "hash": used[name]} for name in new]


def recorded_before(trials: Sequence[Mapping[str, Any]], new: Sequence[Mapping[str, str]]) -> list[str]:
    """The names of those `new` late files of which these trials have another version."""
    return sorted({file["name"] for file in _late_files(trials)} & {file["name"] for file in new})


def _late_files(trials: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    return [file for trial in trials for file in trial.get("late_files", ())]
