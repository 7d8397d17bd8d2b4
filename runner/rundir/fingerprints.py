"""fingerprints.json: the code, the data and the other inputs that a run was trained with."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self, TypeAlias

from runner import typed
from runner.errors import UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import read_json, write_json

Kind: TypeAlias = Literal["code", "setting", "data", "images", "input", "file", "config", "argument"]
"""What has changed, apart from the code, the data and a table's images:

- `setting`: a constant that the program sets in a module;
- `input`: a source of the first weights, or a file that is passed to the user's model or loss and may be one;
- `file`: one that is passed to the task or a dataset, and that the run may have written itself;
- `config`: the order of a mapping's keys, where that order is known to matter;
- `argument`: the order of the keys in an argument of the user's code.
"""
CODE_KINDS = ("code", "setting")


@dataclass(frozen=True)
class Change:
    """One way in which the present differs from what a run has recorded."""

    kind: Kind
    name: str
    how: str = "has changed"
    is_missing: bool = False
    """Whether all of a file or folder is gone, so that nothing could be trained with it now."""
    key: str | None = None
    """The config key that names an input or a file."""

    def __str__(self) -> str:
        return f"{self.name} {self.how}"


@dataclass(frozen=True)
class Fingerprints:
    data: dict[str, Any]
    """By path as the config gives it: a file's hash, a folder's hashes by relative path, or None if it was missing."""
    code: dict[str, str]
    """The hash of each source file's bytes. Release 1 compared these. Now they vouch for the copy in code/."""
    syntax: dict[str, str] | None = None
    """The hash of each file's syntax, and of each definition in `__main__`. A run of release 1 has none."""
    extra_hashes: dict[str, str] | None = None
    """More hashes of `__main__`, and of constants that the program set in other modules. Older runs have none.

    They are kept out of `syntax`, because the ids of forks are made from that.
    """
    late_files: dict[str, str] = field(default_factory=dict)
    """The path of each file that the run used, although no `_target_` or import statement leads to it."""
    images: str | None = None
    """One hash for the image files that a table names."""
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By config key, the `path` and `hash` of each other input, and the `step` of one that is a run.

    A file is marked as `rewritten` if it changed before the run had finished. The run may have written it itself.
    """
    changes: list[dict[str, Any]] = field(default_factory=list)
    """The `step`, `kind` and `what` of each change that the run was resumed across. The hashes are the latest ones."""
    accepted: list[str] = field(default_factory=list)
    """The other versions under which `run.resume=force` has kept the finished run's result."""

    @classmethod
    def read(cls, directory: RunDirectory) -> Self | None:
        """None if the file is absent or damaged."""
        stored = read_json(directory.fingerprints) or {}
        try:
            found = typed.parse(cls, {key: stored[key] for key in cls.__dataclass_fields__ if key in stored}, "")
        except UsageError:
            return None
        is_whole = all({"step", "kind", "what"} <= change.keys() for change in found.changes)
        is_whole = is_whole and all(isinstance(change["step"], int) for change in found.changes)  # It names a folder.
        return found if is_whole and all({"path", "hash"} <= item.keys() for item in found.inputs.values()) else None

    @classmethod
    def read_or_empty(cls, directory: RunDirectory) -> Self:
        return cls.read(directory) or cls({}, {})

    def write(self, directory: RunDirectory) -> None:
        write_json(directory.fingerprints, asdict(self))

    @property
    def settings(self) -> dict[str, str]:
        """The hash of each name in an imported module to which the program had given another value than its file."""
        hashes = (self.syntax or {}) | (self.extra_hashes or {})
        return {
            name: value for name, value in hashes.items() if name not in self.code and not name.startswith("__main__.")
        }

    @property
    def code_version(self) -> str:
        if self.extra_hashes:
            return digest([self.syntax, self.extra_hashes])
        return digest(self.code if self.syntax is None else self.syntax)

    @property
    def data_version(self) -> str:
        inputs = {key: item["hash"] for key, item in self.inputs.items() if not item.get("rewritten")}
        return digest([self.data, self.images, inputs])

    @property
    def task_and_data_files(self) -> dict[str, dict[str, Any]]:
        """The inputs that every attempt reads, apart from those that are `rewritten`."""
        inputs = self.inputs.items()
        return {key: item for key, item in inputs if key.startswith(("task.", "data.")) and not item.get("rewritten")}

    @property
    def rewritten(self) -> list[str]:
        return [f"{item['path']} ({key})" for key, item in self.inputs.items() if item.get("rewritten")]

    @property
    def rewritten_data(self) -> list[str]:
        """The paths of those under `data`. A task may well write to its files, but a dataset hardly does."""
        return [item["path"] for key, item in self.inputs.items() if item.get("rewritten") and key.startswith("data.")]


def digest(value: Any) -> str:
    """12 hex digits for some fingerprints. The ids of forks depend on this, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
