"""Fingerprints of the files and runs that a run's first weights come from."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.errors import UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import fingerprint_data, single_hash
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.identity import run_id, walk_mappings
from runner.rundir.json_files import read_json


def fingerprint_inputs(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By config key. What is missing or unreadable is left out: a run that has started does not need it."""
    init = config.get("init") or {}
    found = {key: (path, _fingerprint_path(path)) for key, path in _named_files(config)}
    if source := init.get("source"):
        found["init.source"] = source, _fingerprint_source(Path(os.path.expanduser(source)), init)
    return {key: {"path": os.path.normpath(path), **entry} for key, (path, entry) in found.items() if entry}


def _named_files(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Initializers' files, and the `path` and `*_path` arguments of the user's model and loss."""
    for group in ("model", "loss"):
        for where, node in walk_mappings(config.get(group), group):
            for key, value in node.items():
                is_path = str(key).rpartition("_")[2] == "path" or (key == "file" and ".initializer." in where)
                if is_path and isinstance(value, str) and value:
                    yield f"{where}.{key}", value


def _fingerprint_path(path: str | Path) -> dict[str, Any]:
    try:
        (fingerprint,) = fingerprint_data([path]).values()
    except UsageError:
        return {}
    return {} if fingerprint is None else {"hash": single_hash(fingerprint)}


def _fingerprint_source(path: Path, init: Mapping[str, Any]) -> dict[str, Any]:
    if not path.is_dir():
        return _fingerprint_path(path)
    parent = RunDirectory(path)
    if init.get("step") is not None and (config := parent.read_config_fast()):
        # A run's state at a step follows from these, whichever checkpoints it has now and however far it goes on.
        trained = Fingerprints.read(parent) or Fingerprints({}, {})
        return {"hash": digest([run_id(config), trained.code_version, trained.data_version]), "step": init["step"]}
    for checkpoint in [path, *sorted(parent.checkpoints.glob("step-*"), reverse=True)]:
        manifest = read_json(checkpoint / "manifest.json") or {}
        if isinstance(files := manifest.get("files"), list):
            tensors = [file.get("crc32") for file in files if isinstance(file, dict) and file.get("role") == "tensors"]
            return {"hash": digest([manifest.get("step"), tensors]), "step": manifest.get("step")}
    return _fingerprint_path(parent.weights / f"{init.get('weights', 'best')}.safetensors")
