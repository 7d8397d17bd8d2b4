"""What a stored model was trained with: the fingerprints that a run has recorded, and that an export takes along."""

import contextlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from runner import typed
from runner.mirror.sources import source_records
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import single_hash
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.provenance import read_attempts
from runner.state.raw_safetensors import MALFORMED, RawSafetensors

ORIGIN_KEY = "runner.fingerprints"
_EXPORTED = ("data", "images", "code", "syntax", "late_files", "changes")
MAX_ANCESTORS = 20


@dataclass(frozen=True)
class Origin:
    fingerprints: Fingerprints
    """A folder of data has one hash here, so that an export does not list its files."""
    rows: dict[str, int | None] = field(default_factory=dict)
    """The size of each split."""
    other_data: list[str] = field(default_factory=list)
    """Each way in which the weights were also trained on another version of the same data, as a clause."""

    @classmethod
    def read(cls, path: Path, ancestors: int = MAX_ANCESTORS) -> Self | None:
        """That of a run or an export. None if it is lost, or for an export of release 1."""
        if not path.is_dir():
            return cls._read_export(path)
        run = RunDirectory(path)
        if (found := Fingerprints.read(run)) is None:
            return None
        data = {name: single_hash(value) for name, value in found.data.items() if value is not None}
        other_data = [
            f"the run was resumed at step {change['step']} although {change['what']}"
            for change in found.changes
            if change["kind"] in ("data", "images")
        ]
        # Release 1 kept no note of what run.resume=force had let through.
        resumes = read_attempts(run)[1:] if found.syntax is None and data else []
        if any("run.resume=force" in str(attempt.get("overrides")) for attempt in resumes):
            other_data.append("the run was resumed with run.resume=force, perhaps on other data")
        source = ((run.read_config_fast() or {}).get("init") or {}).get("source")
        records = source_records(source) if source and ancestors else None
        if records and (parent := cls.read(owning_run(records), ancestors - 1)):
            shared = [name for name in data if name in parent.fingerprints.data]
            other_data += parent.other_data if shared else []
            differing = [name for name in shared if parent.fingerprints.data[name] != data[name]]
            other_data += [f"the run started from {source}, which trained on another {name}" for name in differing]
        rows = (run.read_result() or {}).get("rows")
        return cls(replace(found, data=data), rows if isinstance(rows, dict) else {}, other_data)

    @classmethod
    def _read_export(cls, path: Path) -> Self | None:
        with contextlib.suppress(OSError, *MALFORMED), open(path, "rb") as file:
            stored = json.loads(RawSafetensors(file).metadata[ORIGIN_KEY])
            known = {key: stored["fingerprints"][key] for key in _EXPORTED}  # A later release may have added others.
            known["extra_hashes"] = stored["fingerprints"].get("extra_hashes")
            fields = {"fingerprints": known, "rows": stored["rows"], "other_data": stored["other_data"]}
            return typed.parse(cls, fields, "")
        return None

    def to_json(self) -> str:
        """For an export, which has no use for the paths of this machine's code and first weights."""
        known = {key: getattr(self.fingerprints, key) for key in (*_EXPORTED, "extra_hashes")}
        known["late_files"] = {label: label for label in known["late_files"]}
        return json.dumps({"fingerprints": known, "rows": self.rows, "other_data": self.other_data})


def owning_run(source: Path) -> Path:
    """The run that a checkpoint or a weights file lies in, or else the source itself."""
    return source.parent.parent if source.parent.name in ("checkpoints", "weights") else source
