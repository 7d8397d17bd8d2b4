"""Files that a stored model reads again when it is used, and that are no longer as its run has recorded them."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from runner.datasets.new_data import reused_options
from runner.datasets.options import CustomOptions, parse_data, path_arguments
from runner.errors import list_first_few
from runner.model.model_code import ModelCode
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import fingerprint_data
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.other_inputs import differing_inputs, fingerprint_arguments
from runner.rundir.version import differences

log = logging.getLogger(__name__)


def changed_inputs(groups: Mapping[str, Any], recorded: Fingerprints | None) -> list[str]:
    """The changes to the files that these config groups pass to the user's code, unless they are `rewritten`."""
    then = {key: item for key, item in recorded.inputs.items() if not item.get("rewritten")} if recorded else {}
    return [f"{name} has changed" for name in differing_inputs(then, fingerprint_arguments(groups, then))]


def warn_of_arguments(code: ModelCode, description: Mapping[str, Any], *groups: str) -> None:
    """Warn of changes to the files that the description's `groups` name, before those are built."""
    warn_of_files(code, changed_inputs({group: description[group] for group in groups}, code.recorded))


def warn_of_dataset_files(code: ModelCode, description: Mapping[str, Any], source: Any) -> None:
    """Warn of changes to the files that the user's dataset reads besides `source`, such as a vocabulary."""
    if not code.recorded or not isinstance(options := parse_data(description["data"]), CustomOptions):
        return
    reused = reused_options(options, source)
    paths = [path for path in map(os.path.normpath, path_arguments(reused)) if path in code.recorded.data]
    changes = _changed_data(paths, Fingerprints.read(RunDirectory(code.path)) or code.recorded) if paths else []
    warn_of_files(code, changes + changed_inputs({"data": reused}, code.recorded))


def _changed_data(paths: list[str], recorded: Fingerprints) -> list[str]:
    """A folder may have got the new rows' own files, so it is compared only if each file in it has a hash."""
    then = {path: recorded.data[path] for path in paths if path in recorded.data}
    now = fingerprint_data([path for path in then if isinstance(then[path], dict) or not _is_folder(path)])
    comparable = {path: value for path, value in now.items() if type(value) is type(then[path])}
    changed = [str(change) for change in differences("data", then, comparable) if change.how == "has changed"]
    return changed + [f"{path} is gone" for path in missing_paths(then)]


def missing_paths(recorded: Mapping[str, Any]) -> list[str]:
    """Those of a dataset's recorded paths that were there in training, and are not now."""
    return [path for path, value in recorded.items() if value and not os.path.exists(os.path.expanduser(path))]


def warn_of_files(code: ModelCode, changes: list[str]) -> None:
    if changes:
        code.has_changes = True
        log.warning(
            "The files are not what %s was trained with: %s. If your code reads them, restore them.",
            *(code.path, list_first_few(changes)),
        )


def _is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))
