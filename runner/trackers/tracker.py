"""What the built-in trackers have in common: they know how much they hold, and refuse some names and texts."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from runner.loggers.logger import Logger, RunInfo

_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Position:
    """How much of a run a tracker holds."""

    step: int = -1
    figures: list[str] = field(default_factory=list)
    """Those of that step. A run's last step gets more once it has been tested."""
    fingerprint: str | None = None
    """The run's, if the tracker holds all of it."""
    state: dict[str, Any] | None = None
    """The logger's `state_dict`."""

    @classmethod
    def parse(cls, stored: Any) -> Self:
        is_intact = isinstance(stored, dict) and stored.keys() == {entry.name for entry in fields(cls)}
        return cls(**stored) if is_intact else cls()


class Tracker(Logger):
    """A note in the run's directory can be out of date, so these ask the tracker itself where to go on."""

    def __init__(self, run: RunInfo) -> None:
        self.run = run
        self.wall_time = run.start_time
        """When the step that is being sent was trained."""

    def read_position(self, noted: Position, run: RunInfo) -> Position:
        raise NotImplementedError

    def write_position(self, position: Position) -> None: ...


def safe_name(name: str) -> str:
    """A name that is valid as a key and as a relative path. One that has to change gets a checksum, to stay unique."""
    parts = (re.sub(r"[^\w. -]|^\.", "_", part).strip() or "_" for part in name.split("/"))
    safe = "/".join(parts).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return name if safe == name else f"{safe.rstrip('/')}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def safe_text(text: str, limit: int) -> str:
    """Text of at most `limit` characters that a database takes. One that is cut ends in a checksum of the whole."""
    data = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return text if len(text := data.decode()) <= limit else f"{text[: limit - 11]}...{zlib.crc32(data):08x}"


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set those of these variables that the user has not."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
