"""What a stored model was trained with and what it scored, as its run has recorded it. An export takes this along."""

import contextlib
import json
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from runner import typed
from runner.datasets.options import FOLD_KEYS
from runner.hazards.history import doubts_of_steps, hashes_at_step
from runner.mirror.sources import source_records
from runner.model.export_metadata import DESCRIPTION_KEY, ORIGIN_KEY, read_metadata
from runner.model.split_changes import draws_split, split_changes, with_named_target
from runner.model.step_code import code_at_step
from runner.rundir.directory import RunDirectory, owning_run
from runner.rundir.file_hashes import single_hashes
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.json_files import json_safe
from runner.rundir.other_inputs import is_first_weights
from runner.rundir.provenance import last_recorded, read_attempts
from runner.rundir.version import list_with_steps
from runner.state.raw_safetensors import MALFORMED

_EXPORTED = ("data", "images", "code", "syntax", "late_files", "changes")
_OPTIONAL = ("seed", "test_loss", "eval_batch_size")
_HAZARDS = ("doubts", "opened_files", "unnamed_code")
MAX_ANCESTORS = 20
INHERITED_KEY = "inherited_other_data"
"""In provenance.json, what `other_data_of_source` gave when the run began. Older runs lack it."""


@dataclass(frozen=True)
class Origin:
    fingerprints: Fingerprints
    """A folder of data has one hash here, so that an export does not list its files."""
    rows: dict[str, int | None] = field(default_factory=dict)
    """The size of each split."""
    other_data: list[str] = field(default_factory=list)
    """Each way in which the weights were also trained on another version or split of the same data, as a clause."""
    seed: int | None = None
    """The run's. A constructor may draw tensors that are not among the weights, and must draw the same again."""
    test_loss: float | None = None
    """What the run's own test gave for these weights, and `eval_batch_size` is how many rows it took at once."""
    eval_batch_size: int | None = None
    earlier_code: str | None = None
    """For weights from before the run was resumed across an edit, the folder with the code that trained them."""
    later_edits: str = ""
    """What has changed in the run's code since `earlier_code`, in words."""
    doubts: list[str] = field(default_factory=list)
    """Why the weights may belong to no single version, apart from the changes in `fingerprints`."""
    opened_files: dict[str, str] = field(default_factory=dict)
    """The hashes of the files that the user's code read by itself."""
    unnamed_code: dict[str, str] = field(default_factory=dict)
    """The hashes of the code that the config does not lead to."""

    @classmethod
    def read(cls, path: Path, ancestors: int = MAX_ANCESTORS) -> Self | None:
        """That of a run or an export. None if it is lost, or for an export of release 1."""
        if not path.is_dir():
            return cls._read_export(path)
        run = RunDirectory(path)
        if (found := Fingerprints.read(run)) is None:
            return None
        data = single_hashes(found.data)
        other_data = [
            f"the run was resumed at step {change['step']} although {change['what']}"
            for change in found.changes
            if change["kind"] in ("data", "images")
        ]
        # Release 1 kept no note of what run.resume=force had let through.
        attempts = read_attempts(run)
        resumes = attempts[1:] if found.syntax is None and data else []
        if any("run.resume=force" in str(attempt.get("overrides")) for attempt in resumes):
            other_data.append("the run was resumed with run.resume=force, perhaps on other data")
        config = run.read_config_fast() or {}
        inherited = last_recorded(attempts, INHERITED_KEY)  # The source may have been trained again since.
        other_data += map(str, inherited) if isinstance(inherited, list) else other_data_of_source(run, ancestors)
        result = run.read_result() or {}
        rows, metrics = (value if isinstance(value, dict) else {} for value in map(result.get, ("rows", "metrics")))
        is_whole_test = isinstance(metrics.get("test/loss"), float) and not (config.get("train") or {}).get("debug")
        return cls(
            replace(found, data=data),
            rows,
            other_data,
            seed=int(seed) if isinstance(seed := config.get("seed"), int | float) else None,  # It may be written 1e3.
            test_loss=metrics["test/loss"] if is_whole_test else None,
            eval_batch_size=[{}, *attempts][-1].get("eval_batch_size"),
            **_hazards(attempts, best if isinstance(best := result.get("best_step"), int) else math.inf),
        )

    @classmethod
    def _read_export(cls, path: Path) -> Self | None:
        with contextlib.suppress(OSError, *MALFORMED):
            stored = read_metadata(path, ORIGIN_KEY)
            known = {key: stored["fingerprints"][key] for key in _EXPORTED}  # A later release may have added others.
            known["extra_hashes"] = stored["fingerprints"].get("extra_hashes")
            known["inputs"] = stored["fingerprints"].get("inputs", {})
            fields = {"fingerprints": known, "rows": stored["rows"], "other_data": stored["other_data"]}
            fields |= {key: stored[key] for key in _HAZARDS if key in stored}
            return typed.parse(cls, fields | {key: stored.get(key) for key in _OPTIONAL}, "")
        return None

    def at_step(self, run: RunDirectory, step: int) -> Self:
        """The origin of the run's weights at this step, which may lie before an edit that it was resumed across."""
        then = code_at_step(run, self.fingerprints, step)
        # The run's test ran the latest code, so under other code its loss is not one to compare with.
        is_latest = then.fingerprints.code_version == self.fingerprints.code_version
        origin = replace(self, fingerprints=then.fingerprints, test_loss=self.test_loss if is_latest else None)
        origin = replace(origin, **_hazards(read_attempts(run), step))
        if then.folder is None:
            return origin
        return replace(origin, earlier_code=str(then.folder), later_edits=list_with_steps(then.later_edits))

    def to_json(self) -> str:
        """For an export, which has no use for paths outside the project, nor for that of the first weights."""
        known = {key: getattr(self.fingerprints, key) for key in (*_EXPORTED, "extra_hashes")}
        # A folder of the project that the code adds to `sys.path` can be found only by its path.
        late = known["late_files"].items()
        known["late_files"] = {label: label if path.startswith(os.pardir) else path for label, path in late}
        if inputs := {key: item for key, item in self.fingerprints.inputs.items() if not is_first_weights(key)}:
            known["inputs"] = inputs
        optional = {key: getattr(self, key) for key in (*_OPTIONAL, *_HAZARDS)}
        optional["opened_files"] = {path: value for path, value in self.opened_files.items() if not os.path.isabs(path)}
        return json.dumps({"fingerprints": known, "rows": self.rows, "other_data": self.other_data, **optional})


def _hazards(attempts: list[dict[str, Any]], step: float) -> dict[str, Any]:
    hashes = {key: hashes_at_step(attempts, key, step) for key in ("opened_files", "unnamed_code")}
    return {"doubts": doubts_of_steps(attempts, step), **hashes}


def other_data_of_source(run: RunDirectory, ancestors: int = MAX_ANCESTORS) -> list[str]:
    """What a run inherits of `Origin.other_data`, judged by what is now at the path of its `init.source`."""
    config = run.read_config_fast() or {}
    source, group = (config.get("init") or {}).get("source"), config.get("data") or {}
    records = source_records(source) if source and ancestors else None
    if not records or not (parent := Origin.read(owning_run(records), ancestors - 1)):
        return []
    data = single_hashes(Fingerprints.read_or_empty(run).data)
    shared = [name for name in data if name in parent.fingerprints.data]
    groups = _data_group(owning_run(records)), with_named_target(group, run.read_description())
    split_keys = split_changes(*map(json_safe, groups))  # An export's description has null for an infinity.
    found = [*parent.other_data] if shared or split_keys is not None else []
    differing = [name for name in shared if parent.fingerprints.data[name] != data[name]]
    found += [f"the run started from {source}, which trained on another {name}" for name in differing]
    moved = [key for key in split_keys or () if key not in FOLD_KEYS]  # All folds have the same test rows.
    if moved and draws_split(group, "test"):
        found.append(f"the run started from {source}, which had another {' and '.join(moved)}")
    return found


def _data_group(source: Path) -> Any:
    """That of a run's config, or of an export's description."""
    if source.is_dir():
        run = RunDirectory(source)
        return with_named_target((run.read_config_fast() or {}).get("data"), run.read_description())
    with contextlib.suppress(OSError, *MALFORMED):
        description = read_metadata(source, DESCRIPTION_KEY)
        return with_named_target(description["data"], description)
    return None
