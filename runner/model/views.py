"""Checking a run's views: the files weights/* and model.json, which only repeat what its checkpoint and config hold.

This imports no torch, so it reads a checkpoint's tree as plain JSON, and compares tensors by their bytes.
"""

import contextlib
import enum
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.checkpoint_names import MANIFEST
from runner.errors import UsageError
from runner.rundir.directory import NEWEST_RUN_FORMAT, RunDirectory
from runner.rundir.identity import canonical
from runner.rundir.json_files import json_safe, read_json
from runner.state.raw_safetensors import CHECKSUM_KEY, EXTRA_KEY, MALFORMED, RawSafetensors
from runner.user_code.cache import cache_path

GROUPS = ("model", "loss", "task", "data")
"""The config groups that a model's description has."""
DESCRIPTION, BEST, LAST = "model.json", "weights/best.safetensors", "weights/last.safetensors"


class Condition(enum.Enum):
    INTACT = "is intact"
    MISSING = "is missing"
    DAMAGED = "is damaged"
    UNCONFIRMED = "does not match the checkpoint"
    """It has no checksum, and no checkpoint agrees with it. They may be the ones that are damaged, or be gone."""


def check_view(run: RunDirectory, view: str) -> Condition:
    try:
        return _check_description(run) if view == DESCRIPTION else _check_weights(run, view)
    except (FileNotFoundError, NotADirectoryError):
        return Condition.MISSING
    except MALFORMED:
        return Condition.DAMAGED
    except OSError as error:
        raise UsageError(f"Cannot read {run.path / view}: {error.strerror}. Check that file and its disk.") from error


def intact_stamps_file(run: RunDirectory) -> Path:
    """Where the user's cache notes that a run's large views were found intact."""
    return cache_path("views-", str(run))


def has_trained_to_the_end(run: RunDirectory) -> bool:
    """Whether the newest checkpoint is that of the run's last step. It does not rely on result.json."""
    with contextlib.suppress(OSError, *MALFORMED):
        return bool(_entry(_entry(_tree(run.checkpoints_newest_first()[0]), "progress"), "ended"))
    return False


def saved_logger_state(run: RunDirectory) -> dict[str, Any]:
    """How much the loggers had written at the newest checkpoint. It is empty if that cannot be read."""
    with contextlib.suppress(OSError, *MALFORMED):
        return dict(_plain(_entry(_tree(run.checkpoints_newest_first()[0]), "history"), []))
    return {}


def _check_description(run: RunDirectory) -> Condition:
    description = run.read_description() or json.loads(run.model.read_bytes())  # If it cannot be read, this says why.
    if description["format"] > NEWEST_RUN_FORMAT:
        return Condition.INTACT  # Only a later release can judge it, and opening it says so.

    def groups(config: Mapping[str, Any]) -> str:
        return canonical(json_safe({group: config.get(group) for group in GROUPS}))

    described, schema = groups({group: description[group] for group in GROUPS}), description["schema"]
    if run.read_config_fast() and all(groups(config) != described for config in run.config_copies()):
        return Condition.DAMAGED
    for checkpoint in run.checkpoints_newest_first():
        with contextlib.suppress(OSError, *MALFORMED):
            if json_safe(_plain(_entry(_tree(checkpoint), "schema"), [])) == schema:
                return Condition.INTACT
    return Condition.UNCONFIRMED


def _check_weights(run: RunDirectory, view: str) -> Condition:
    with open(run.path / view, "rb") as stream:
        file = RawSafetensors(stream)
        if CHECKSUM_KEY in file.metadata:
            return Condition.INTACT if file.matches_checksum() else Condition.DAMAGED
        # Release 1 wrote no checksum. Any checkpoint may vouch for the file, since a live run's views lag the newest.
        weights = _plain(json.loads(file.metadata[EXTRA_KEY]), [file]) if EXTRA_KEY in file.metadata else {}
        weights |= {name: file.summary(name) for name in file.names if not name.startswith(f"{EXTRA_KEY}[")}
    for checkpoint in run.checkpoints_newest_first():
        with contextlib.suppress(OSError, *MALFORMED), contextlib.ExitStack() as files:
            tree = _tree(checkpoint)
            best = _entry(_entry(tree, "best"), "weights") if view == BEST else None
            shards = [RawSafetensors(files.enter_context(open(path, "rb"))) for path in _files(checkpoint, "tensors")]
            if _plain(best or _entry(tree, "model"), shards) == weights:
                return Condition.INTACT
    return Condition.UNCONFIRMED


def _files(checkpoint: Path, role: str) -> list[Path]:
    listed = (read_json(checkpoint / MANIFEST) or {})["files"]
    return [checkpoint / Path(file["name"]).name for file in listed if file["role"] == role]


def _tree(checkpoint: Path) -> Any:
    return json.loads(_files(checkpoint, "state")[0].read_bytes())


def _entry(mapping: Any, key: str) -> Any:
    return dict(mapping["items"])[key]


def _plain(node: Any, files: Sequence[RawSafetensors]) -> Any:
    """A tree of state/codec.py as values that compare. A tensor becomes its summary, whatever name it is kept by."""
    if isinstance(node, list):
        return [_plain(item, files) for item in node]
    if not isinstance(node, dict):
        return node
    if node["type"] in ("tensor", "array"):
        (summary,) = (file.summary(node["name"]) for file in files if node["name"] in file.header)
        return (summary, node["dtype"], node["shape"]) if "dtype" in node else summary
    if node["type"] in ("dict", "OrderedDict", "Counter"):
        entries = {str(key): _plain(value, files) for key, value in node["items"]}
        return entries | ({"._metadata": node["metadata"]} if "metadata" in node else {})
    if "items" in node:
        return _plain(node["items"], files)
    return float(node["text"]) if node["type"] == "float" else node
