"""A mirrored run's head: the one small object that lists its files and names its writer. Replacing it commits."""

import hashlib
import json
import uuid
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from runner import typed
from runner.checkpoint_names import step_in_name
from runner.errors import RunError, UsageError
from runner.rundir.lock import LOCK_FILE
from runner.state.manifest import json_with_checksum, matches_checksum
from runner.typed import Natural, NonNegative, Rule

FORMAT = 1
HEAD = "head.json"
PART_BYTES = 8 * 2**20
"""Files are cut into objects of at most this size. That bounds the memory, and what a failed request loses."""
LOCAL_PREFIX = ".mirror"
"""How the names begin of what a local copy keeps about its mirror. They are never uploaded or downloaded."""


def is_mirrored_name(name: str) -> bool:
    """Whether a file may have this path within a run. None may lead out of it, or replace the lock."""
    parts = name.split("/")
    is_plain = "\0" not in name and not {"", ".", ".."} & set(parts)
    return is_plain and parts[0].lower() != LOCK_FILE and not parts[0].lower().startswith(LOCAL_PREFIX)


@dataclass(frozen=True)
class Part:
    key: Annotated[str, Rule("a name within the run", is_mirrored_name)]
    size: Annotated[int, Rule("the size of a part", lambda size: 0 < size <= PART_BYTES)]
    sha256: str

    def matches(self, content: bytes) -> bool:
        return len(content) == self.size and hashlib.sha256(content).hexdigest() == self.sha256


Files = dict[str, list[Part]]
"""By path within the run, the objects whose contents make up the file."""


@dataclass(frozen=True)
class Head:
    epoch: Natural = 0
    """Each new writer raises it."""
    token: str = ""
    """The last writer's random name."""
    holder: str = ""
    """The same, for people."""
    lease: NonNegative = 0
    """For how many seconds after this write nobody else may take over. A writer that leaves sets it to 0."""
    restarts: list[str] = field(default_factory=list)
    """For each run that `run.resume=restart` has set aside, the hash of its first attempt."""
    launch: dict[str, int | None] = field(default_factory=dict)
    """The launcher's job that made the last restart."""
    files: dict[str, list[Part]] = field(default_factory=dict)

    def encode(self) -> bytes:
        """The nonce makes each write differ from all before it."""
        return json_with_checksum({"format": FORMAT, "nonce": uuid.uuid4().hex, **vars(self)})

    @classmethod
    def decode(cls, content: bytes, url: str) -> Self:
        try:
            if not matches_checksum(content):
                raise ValueError("it does not match its checksum")
            stored: dict[str, Any] = json.loads(content)
            if stored["format"] > FORMAT:
                raise RunError(f"{url} was written by a newer release of runner. Upgrade to open it.")
            head = typed.parse(cls, {key: stored[key] for key in cls.__dataclass_fields__}, "")
            folders = {str(folder) for name in head.files for folder in PurePosixPath(name).parents}
            for name in head.files:
                if not is_mirrored_name(name) or name in folders:
                    raise ValueError(f"it names the file {name!r}, which a run cannot have")
            return head
        except (UsageError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise RunError(
                f"{url}/{HEAD} is damaged: {str(error).rstrip('.')}. Nothing was changed. Restore an earlier version "
                "of that object, or delete the run there, so that a machine that has a copy uploads it again."
            ) from error


def checkpoint_steps(files: Files) -> list[int]:
    """Oldest first."""
    return sorted({step for name in files if (step := step_of(name)) is not None})


def step_of(name: str) -> int | None:
    """The step of the checkpoint that this file is part of."""
    folder, _, inside = name.partition("/")
    return step_in_name(inside.partition("/")[0]) if folder == "checkpoints" else None


def keys_of(files: Files) -> set[str]:
    return {part.key for parts in files.values() for part in parts}
