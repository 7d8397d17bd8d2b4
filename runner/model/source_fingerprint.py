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
from runner.rundir.key_order import all_orders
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
        found = {"hash": digest([run_id(config), *_versions_until(parent, step)]), "step": step}
        return found | ({"key_order": digest(orders)} if (orders := all_orders(config)) else {})
    for checkpoint in [path, *parent.checkpoints_newest_first()]:
        if found := fingerprint_checkpoint(checkpoint, manifest_only):
            return found
    return fingerprint_path(parent.weights / f"{init.get('weights', 'best')}.safetensors")


def _versions_until(run: RunDirectory, step: int) -> list[Any]:
    """The code and data that trained a run up to this step, whichever checkpoints it has now.

    A run keeps only its latest hashes of the data, so any change that may bear on the step is listed too. Stored
    branches have hashed this list, so its form must stay.
    """
    latest = Fingerprints.read_or_empty(run)
    then = code_at_step(run, latest, step).fingerprints
    resumes = sorted({change["step"] for change in then.changes})
    before_each = [[at, code_at_step(run, latest, at).fingerprints.code_version] for at in resumes]
    return [then.code_version, then.data_version, *before_each]
