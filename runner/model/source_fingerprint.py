"""The fingerprint of an `init.source`, by which a run can tell that its first state would now be another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.mirror.reading import LAST_STATE
from runner.mirror.sources import source_records
from runner.model.step_code import code_at_step
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.identity import run_id
from runner.rundir.other_inputs import fingerprint_checkpoint, fingerprint_path
from runner.urls import is_url


def fingerprint_source(init: Mapping[str, Any]) -> dict[str, Any]:
    path = source_records(init["source"])
    if path and is_url(init["source"]) and not path.exists():  # It is a weights file in a run, which has no manifest.
        found = _fingerprint_local(path, init) if (path := source_records(init["source"], LAST_STATE)) else {}
        return found and found | {"in_mirror": True}
    return _fingerprint_local(path, init, manifest_only=is_url(init["source"])) if path else {}


def _fingerprint_local(path: Path, init: Mapping[str, Any], manifest_only: bool = False) -> dict[str, Any]:
    """With `manifest_only`, `path` is a copy that lacks its checkpoints' large files."""
    if not path.is_dir():
        return fingerprint_path(path)
    parent = RunDirectory(path)
    if (step := init.get("step")) is not None and (config := parent.read_config_fast()):
        return {"hash": digest([run_id(config), *_versions_until(parent, step)]), "step": step}
    for checkpoint in [path, *parent.checkpoints_newest_first()]:
        if found := fingerprint_checkpoint(checkpoint, manifest_only):
            return found
    return fingerprint_path(parent.weights / f"{init.get('weights', 'best')}.safetensors")


def _versions_until(run: RunDirectory, step: int) -> list[Any]:
    """With its config, these decide a run's state at this step, whichever checkpoints it has now.

    A run keeps only its latest hashes of the data, so those stand for all its steps.
    """
    latest = Fingerprints.read_or_empty(run)
    resumes = sorted({change["step"] for change in latest.changes if change["step"] < step})
    earlier = [[at, code_at_step(run, latest, at).fingerprints.code_version] for at in resumes]
    return [code_at_step(run, latest, step).fingerprints.code_version, latest.data_version, *earlier]
