"""Files that a stored model reads again when it is used, and that are no longer as its run has recorded them."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from runner.datasets.new_data import reused_options
from runner.datasets.options import CustomOptions, parse_data, paths_in
from runner.model.model_code import ModelCode
from runner.rundir.file_hashes import fingerprint_data, single_hash
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.other_inputs import fingerprint_arguments
from runner.rundir.version import list_first_few

log = logging.getLogger(__name__)


def changed_inputs(groups: Mapping[str, Any], recorded: Fingerprints | None) -> list[str]:
    """Of the files that these config groups pass to the user's code. One that the run may write does not count."""
    then = {key: item for key, item in recorded.inputs.items() if not item.get("rewritten")} if recorded else {}
    now = fingerprint_arguments(groups, then.keys())
    return [f"{then[key]['path']} ({key}) has changed" for key in now if now[key]["hash"] != then[key]["hash"]]


def warn_of_model_files(code: ModelCode, description: Mapping[str, Any]) -> None:
    groups = {group: description[group] for group in ("model", "loss", "task")}
    _warn(code, changed_inputs(groups, code.recorded))


def warn_of_dataset_files(code: ModelCode, description: Mapping[str, Any], source: Any) -> None:
    """Of those that the user's dataset and collate function read besides `source`, such as a vocabulary."""
    if code.recorded and isinstance(options := parse_data(description["data"]), CustomOptions):
        reused, then = reused_options(options, source), code.recorded.data
        now = fingerprint_data([path for path in paths_in(reused) if os.path.normpath(path) in then])
        changes = [f"{path} has changed" for path in now if single_hash(now[path]) != then[path]]
        _warn(code, changes + changed_inputs({"data": reused | {"collate": options.collate}}, code.recorded))


def _warn(code: ModelCode, changes: list[str]) -> None:
    if changes:
        log.warning("The files are not what %s was trained with: %s. Restore them.", code.path, list_first_few(changes))
