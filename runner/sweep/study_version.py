"""The code and data that a study's trial was scored with. The study keeps this, as the run may be deleted."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.rundir.file_hashes import single_hash
from runner.rundir.fingerprints import digest
from runner.rundir.version import Version, changed_in_both


def summarize(versions: Sequence[Version]) -> dict[str, str]:
    """One hash for the code of all these versions, and one for each of their files and folders that is there."""
    code = sorted({digest([version.code.hashes, version.code.extra_hashes]) for version in versions})
    found = {"Your code": digest(code)} if any(version.code.hashes for version in versions) else {}
    for version in versions:
        found |= {path: digest(single_hash(value)) for path, value in version.data.items() if value is not None}
        found |= {entry["path"]: digest(entry["hash"]) for entry in version.inputs.values()}
    return found


def has_scores(trial: Mapping[str, Any]) -> bool:
    endings = [trial, *filter(None, trial.get("repeats", ()))]
    return bool(trial["rungs"]) or any(ending["cost"] is not None for ending in endings)


def changed_since_scored(trials: Sequence[Mapping[str, Any]], now: Mapping[str, str]) -> list[str]:
    """What is no longer as one of these trials had it. A trial of an older study has no record."""
    records = [trial["version"] for trial in trials if has_scores(trial) and isinstance(trial.get("version"), dict)]
    return sorted({name for record in records for name in changed_in_both(record, now)})
