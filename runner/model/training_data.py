"""Reading a stored model's data again, for its test split. That has the same rows only if the data is the same."""

import logging
import os
from typing import Any

from runner.data.schema import FittedData, Schema
from runner.datasets.options import CustomOptions, DataOptions, ImagesOptions, TableOptions, TextOptions
from runner.datasets.parts.files import fingerprint_paths, parts_finder
from runner.datasets.registry import load_data
from runner.errors import UsageError, list_first_few
from runner.model.input_changes import changed_inputs, missing_paths, warn_of_files
from runner.model.model_code import ModelCode
from runner.model.origin import Origin
from runner.model.split_changes import has_own_test_set
from runner.model.stored import StoredModel
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import fingerprint_data, fingerprint_files, single_hash
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.version import differences

log = logging.getLogger(__name__)

_MOVED = "training rows may have moved into the test split"
_DRAWN_SPLIT = f"the test split cannot be found again: {_MOVED}"
_OWN_TEST_SET = "the test rows, or how they are read, may not be the run's"


def data_as_trained(stored: StoredModel, code: ModelCode, options: DataOptions, schema: Schema) -> FittedData:
    origin = stored.origin or Origin(Fingerprints({}, {}))
    then, effect = origin.fingerprints, _OWN_TEST_SET if has_own_test_set(stored.description["data"]) else _DRAWN_SPLIT
    _check_unchanged(stored, options, then, effect)
    data = _load(code, options, schema, then)
    # A file may have changed, or a part been added, as it was read.
    paths = _check_unchanged(stored, options, then, effect)
    if then.images and then.images != fingerprint_files(data.files):
        raise _refusal("An image that the table names has changed since training", effect)
    doubts = [*origin.other_data, *changed_inputs({"data": stored.description["data"]}, then)]
    doubts += [f"{name} changed during training" for name in then.rewritten_data]
    # This shows what no fingerprint covers, such as a file that the user's dataset opens by itself.
    if (before := origin.rows.get("train")) and (rows := data.counts["train"]) and rows != before:
        doubts.append(f"the data now gives {rows:,} training rows, and gave {before:,}")
    if paths and stored.origin is None:
        doubts.append(
            f"{stored.path} has no fingerprint to show that {', '.join(paths)} is the data that it trained on"
        )
    if doubts and data.test:
        risk = effect if effect == _OWN_TEST_SET and not origin.other_data else _MOVED
        log.warning("%s, because %s. To be sure of a score, name a FILE.", risk.capitalize(), "; ".join(doubts))
    return data


def note_if_trained_on(stored: StoredModel, options: DataOptions, file: str) -> None:
    """Say if FILE is the training data, under any name. Arrays and a user's dataset may take only test rows from it."""
    if stored.origin is None or not isinstance(options, TableOptions | ImagesOptions | TextOptions):
        return
    then = stored.origin.fingerprints.data.get(os.path.normpath(options.path))
    (now,) = fingerprint_data([file], parts_finder(options)).values()
    if not now or single_hash(now) != then:
        return
    if forced := _forced_steps(stored.origin.fingerprints):
        log.info(
            "%s is the data that the run of %s trained on after step %d, so these scores may include training rows.",
            *(file, stored.path, forced[-1]),
        )
    else:
        log.info("%s is the data that %s trained on, so these scores include its training rows.", file, stored.path)


def _forced_steps(then: Fingerprints) -> list[int]:
    """The steps at which the run was resumed on other data. Its hashes are those of the last data."""
    return [change["step"] for change in then.changes if change["kind"] == "data"]


def _load(code: ModelCode, options: DataOptions, schema: Schema, then: Fingerprints) -> FittedData:
    """The user's dataset may download a path that is gone, or do without it. So that is not refused beforehand."""
    datasets = options.datasets() if isinstance(options, CustomOptions) else {}
    try:
        data = load_data(options, schema)
    except Exception as error:
        missing = missing_paths(datasets, then)
        if missing and isinstance(error, FileNotFoundError):
            raise _not_here(missing[0]) from error
        warn_of_files(code, [f"{path} is gone" for path in missing])  # That may explain the error.
        raise
    warn_of_files(code, [f"{path} is gone" for path in missing_paths(datasets, then)])
    return data


def _check_unchanged(stored: StoredModel, options: DataOptions, then: Fingerprints, effect: str) -> list[str]:
    """Refuse data that is missing, or is not what the model was trained on. Returns the data's paths."""
    now = fingerprint_paths(options)
    for path, fingerprint in now.items():
        if fingerprint is None:
            raise _not_here(path)
        if path in then.data and then.data[path] != single_hash(fingerprint):
            forced = _forced_steps(then)
            note = f" (the run keeps no hash of its data before step {forced[-1]})" if forced else ""
            raise _refusal(f"{path} has changed since training{note or _changed_files(stored, path, now)}", effect)
    return list(now)


def _changed_files(stored: StoredModel, folder: str, now: dict[str, Any]) -> str:
    """The folder's files that differ, in brackets. Only a run has their hashes, and only if they are few."""
    then = Fingerprints.read_or_empty(RunDirectory(stored.path)).data.get(folder) if stored.path.is_dir() else None
    if not isinstance(then, dict) or not isinstance(now[folder], dict):
        return ""
    return f" ({list_first_few(list(differences('data', then, now[folder])))})"


def _not_here(path: str) -> UsageError:
    return UsageError(
        f"{path} is not here, so the test split cannot be found again. Put it back, or start from the directory that "
        "the run was started from. Or name a FILE to score, with rows that it has not trained on."
    )


def _refusal(problem: str, effect: str) -> UsageError:
    return UsageError(f"{problem}, so {effect}. Restore the data, or name a FILE to score.")
