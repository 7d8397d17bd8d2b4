"""Fingerprints of a run's inputs besides its code and data: where its first weights come from, and files it reads."""

import glob
import os
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.checkpoint_names import MANIFEST
from runner.config_nodes import walk_mappings
from runner.errors import UsageError
from runner.rundir.file_hashes import fingerprint_data, fingerprint_files, single_hash
from runner.rundir.fingerprints import digest
from runner.rundir.json_files import read_json

OUTPUT_WORDS = frozenset({"log", "logs", "out", "output", "save", "cache", "tmp"})
"""An argument such as `log_path` names a file that the run writes."""


def fingerprint_inputs(
    config: Mapping[str, Any], of_source: Callable[[Mapping[str, Any]], dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """By config key. What is missing or unreadable is left out: a run that has started does not need it."""
    init = config.get("init") or {}
    found = {key: (path, fingerprint_path(path)) for key, path in _model_files(config)}
    if source := init.get("source"):
        found["init.source"] = source, of_source(init)
    return {key: {"path": os.path.normpath(path), **entry} for key, (path, entry) in found.items() if entry}


def fingerprint_task_and_data_files(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By config key, the files that every attempt reads, apart from the data itself."""
    found = {key: (paths, _fingerprint_paths(paths)) for key, paths in _task_and_data_files(config)}
    return {
        key: {"path": paths[0] + ", ..." * (len(paths) > 1), **entry} for key, (paths, entry) in found.items() if entry
    }


def task_and_data_paths(config: Mapping[str, Any], keys: Container[str]) -> dict[str, list[str]]:
    """The files and folders that these of the task's and the datasets' arguments name, with their globs expanded."""
    return {key: _expand(paths) for key, paths in _task_and_data_files(config) if key in keys}


def input_paths(config: Mapping[str, Any]) -> Iterator[str]:
    """All that the `path` and `paths` arguments of the user's code name, with their globs expanded as of now."""
    for group in "model", "loss", "task", "data":
        for _, node in walk_mappings(config.get(group), group):
            for key, value in node.items():
                if _names_an_input(key, ("path", "paths")):
                    yield from filter(None, _expand(_as_paths(value)))


def fingerprint_arguments(config: Mapping[str, Any], keys: Container[str]) -> dict[str, dict[str, Any]]:
    """The `hash` of each of these inputs that is still there, and that is passed to the user's code."""
    wanted = ((key, path) for key, path in _model_files(config) if key in keys and not is_first_weights(key))
    found = {key: fingerprint_path(path) for key, path in wanted}
    found |= {key: _fingerprint_paths(paths) for key, paths in _task_and_data_files(config) if key in keys}
    return {key: entry for key, entry in found.items() if entry}


def differing_inputs(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The path and the key of each input that is on both sides, with another hash."""
    return [f"{item['path']} ({key})" for key, item in then.items() if now.get(key, item)["hash"] != item["hash"]]


def is_first_weights(key: str) -> bool:
    """Whether only a new run reads this input, so that a trained model has no use for it."""
    return key == "init.source" or ".initializer." in key


def fingerprint_checkpoint(path: Path, manifest_only: bool = False) -> dict[str, Any]:
    """Its `hash` and `step`, or nothing if a file is missing or cut short. Only the manifest is read."""
    manifest = read_json(path / MANIFEST) or {}
    try:
        files = manifest["files"]
        if not manifest_only and any((path / file["name"]).stat().st_size != file["size"] for file in files):
            return {}
        tensors = [file["crc32"] for file in files if file["role"] == "tensors"]
        return {"hash": digest([manifest["step"], tensors]), "step": manifest["step"]}
    except (OSError, LookupError, TypeError, ValueError):
        return {}


def _model_files(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Initializers' files, and the `path` and `*_path` arguments of the user's model and loss."""
    for group in ("model", "loss"):
        for where, node in walk_mappings(config.get(group), group):
            for key, value in node.items():
                is_path = _names_an_input(key, ("path",)) or (key == "file" and ".initializer." in where)
                if is_path and isinstance(value, str) and value:
                    yield f"{where}.{key}", value


def _task_and_data_files(config: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """The task's `path` and `paths` arguments; and a dataset's `paths`, and its `path` if that is a glob."""
    for group in "task", "data":
        for where, node in walk_mappings(config.get(group), group):
            for key, value in node.items():
                paths = _as_paths(value)
                is_own_glob = "_target_" in node and paths and all(map(_is_glob, paths))
                if _names_an_input(key, ("path", "paths") if group == "task" or is_own_glob else ("paths",)):
                    yield f"{where}.{key}", paths


def _as_paths(value: Any) -> list[str]:
    return [path for path in (value if isinstance(value, list) else [value]) if isinstance(path, str)]


def _is_glob(path: str) -> bool:
    return "*" in path and not os.path.exists(os.path.expanduser(path))


def _names_an_input(key: object, endings: tuple[str, ...]) -> bool:
    words = str(key).split("_")
    return words[-1] in endings and OUTPUT_WORDS.isdisjoint(words)


def _expand(paths: list[str]) -> list[str]:
    expanded = list(map(os.path.expanduser, paths))
    if not all(map(_is_glob, paths)):
        return expanded
    return [match for pattern in expanded for match in sorted(glob.glob(pattern, recursive=True))]


def _fingerprint_paths(paths: list[str]) -> dict[str, Any]:
    """Files are hashed together, so that many small ones are cached as a large one is."""
    expanded = _expand(paths)
    folders = [fingerprint_path(path) for path in expanded if os.path.isdir(path)]
    files = list(filter(os.path.isfile, expanded))
    try:
        return {"hash": digest([folders, fingerprint_files(files)])} if folders or files else {}
    except UsageError:
        return {}


def fingerprint_path(path: str | Path) -> dict[str, Any]:
    try:
        (fingerprint,) = fingerprint_data([path]).values()
    except UsageError:
        return {}
    return {} if fingerprint is None else {"hash": single_hash(fingerprint)}
