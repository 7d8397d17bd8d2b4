"""Files that a stored model reads again when it is used, and that are no longer as its run has recorded them."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from runner.datasets.new_data import NewDataset, reused_options
from runner.datasets.options import CustomOptions, existing_paths, parse_data, path_arguments
from runner.errors import list_first_few
from runner.model.model_code import ModelCode
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import fingerprint_data
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.identity import flatten
from runner.rundir.other_inputs import OUTPUT_WORDS, differing_inputs, fingerprint_arguments, task_and_data_paths
from runner.rundir.version import differences

log = logging.getLogger(__name__)


def changed_inputs(groups: Mapping[str, Any], recorded: Fingerprints | None) -> list[str]:
    """The changes to the files that these config groups pass to the user's code, unless they are `rewritten`."""
    then = {key: item for key, item in recorded.inputs.items() if not item.get("rewritten")} if recorded else {}
    return [f"{name} has changed" for name in differing_inputs(then, fingerprint_arguments(groups, then))]


def warn_of_arguments(code: ModelCode, description: Mapping[str, Any], *groups: str) -> None:
    """Warn of changes to the files that the description's `groups` name, before those are built."""
    warn_of_files(code, changed_inputs({group: description[group] for group in groups}, code.recorded))
    inputs = code.recorded.inputs.items() if code.recorded else ()
    rewritten = [item["path"] for key, item in inputs if item.get("rewritten") and key.partition(".")[0] in groups]
    if rewritten:  # The hash that the run has of such a file says nothing about what it ended with.
        log.warning(
            "%s changed while %s was trained. If your task reads it, it may not be what the run's own test read.",
            *(list_first_few(rewritten), code.path),
        )


@contextlib.contextmanager
def warning_of_dataset_files(code: ModelCode, description: Mapping[str, Any], source: Any) -> Iterator[None]:
    """Warn of changes to the files that the user's dataset reads besides `source`, such as a vocabulary.

    The block builds the dataset, which may download or write a file that is gone. So they are compared after it.
    """
    if not code.recorded or not isinstance(options := parse_data(description["data"]), CustomOptions):
        yield
        return
    given = map(flatten(source.node).get, source.given) if isinstance(source, NewDataset) else [source]
    code.unversioned.exempt_new_data(path for path in given if isinstance(path, str | os.PathLike))
    reused = reused_options(options, source)
    try:
        yield
    finally:
        paths = [path for path in map(os.path.normpath, existing_paths(reused)) if path in code.recorded.data]
        changes = _changed_data(paths, Fingerprints.read(RunDirectory(code.path)) or code.recorded) if paths else []
        changes += changed_inputs({"data": reused}, code.recorded)
        warn_of_files(code, changes + [f"{path} is gone" for path in missing_paths(reused, code.recorded)])


def _changed_data(paths: list[str], recorded: Fingerprints) -> list[str]:
    """A folder may have got the new rows' own files, so it is compared only if each file in it has a hash."""
    then = {path: recorded.data[path] for path in paths if path in recorded.data}
    now = fingerprint_data([path for path in then if isinstance(then[path], dict) or not _is_folder(path)])
    comparable = {path: value for path, value in now.items() if type(value) is type(then[path])}
    return [str(change) for change in differences("data", then, comparable) if change.how == "has changed"]


def missing_paths(datasets: Mapping[str, Any], recorded: Fingerprints) -> list[str]:
    """The datasets' path arguments that were there in training and are not now, apart from a cache's or a log's."""
    arguments = path_arguments(datasets)
    paths = (os.path.normpath(path) for key, path in arguments if OUTPUT_WORDS.isdisjoint(key.split("_")))
    missing = [path for path in paths if recorded.data.get(path) and not _exists(path)]
    several = task_and_data_paths({"data": datasets}, then := recorded.task_and_data_files)
    missing += [then[key]["path"] for key, files in several.items() if not any(map(_exists, files))]
    return list(dict.fromkeys(missing))


def warn_of_files(code: ModelCode, changes: list[str]) -> None:
    if changes:
        code.note_change()
        log.warning(
            "The files are not what %s was trained with: %s. If your code reads them, restore them.",
            *(code.path, list_first_few(changes)),
        )


def _is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))
