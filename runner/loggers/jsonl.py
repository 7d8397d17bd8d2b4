"""metrics.jsonl: one line for each logged step, which a resume truncates to the checkpoint."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner import atomic
from runner.errors import explain_write_errors
from runner.loggers.log_file import LogFile
from runner.loggers.logger import Logger
from runner.rundir.json_files import json_safe

log = logging.getLogger(__name__)


class JsonlLogger(Logger):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_warned = False

    def open(self, step: int, state: Mapping[str, Any] | None, cleanup: contextlib.ExitStack) -> None:
        size, last_line = (state["metrics_size"], state["last_line"]) if state else (0, "")
        with explain_write_errors(self.path):
            self._truncate(step, size, last_line)
        self._file = LogFile(self.path, "a")
        cleanup.callback(self._file.close)

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        if "step" in values and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A callback logs 'step', which %s keeps for its own step. Log it under another name.", self.path
            )
        self._last_line = json.dumps(json_safe({"step": step, **values} | {"step": step})) + "\n"
        self._file.write(self._last_line.encode())

    def state_dict(self) -> dict[str, Any]:
        return {"metrics_size": self._file.size(), "last_line": self._last_line}

    def sync(self) -> None:
        self._file.sync()

    def _truncate(self, step: int, size: int, last_line: str) -> None:
        with self.path.open("a+b") as file:
            file.seek(size - len(last_line))
            if ends_as_saved := file.read(len(last_line)) == last_line.encode():
                file.truncate(size)
        damage = describe_damage(self.path)
        if ends_as_saved and not damage:
            self._last_line = last_line
            return
        log.warning(
            "%s is not as the checkpoint at step %d left it%s. Going on with the lines that remain.",
            *(self.path, step, f": {damage}" if damage else ""),
        )
        lines = [json.dumps(row) + "\n" for row in read_metrics(self.path) if row["step"] <= step]
        atomic.write_text(self.path, "".join(lines))
        self._last_line = "".join(lines[-1:])


def warn_if_damaged(path: Path, saved: Mapping[str, Any], *, is_complete: bool) -> None:
    """`saved` is the loggers' state in a checkpoint of the run, by which lines that are gone whole are noticed."""
    if damage := describe_damage(path, is_complete=is_complete) or _describe_loss(path, saved.get("metrics_size", 0)):
        log.warning("%s is damaged: %s. The curves lack what was logged there.", path, damage)


def _describe_loss(path: Path, saved_size: int) -> str | None:
    size = os.path.getsize(path) if os.path.exists(path) else 0
    return f"it has {size:,} of the {saved_size:,} bytes that were written" if size < saved_size else None


def describe_damage(path: Path, *, is_complete: bool = False) -> str | None:
    """Where a metrics file is first damaged. Unless its run `is_complete`, the last line may still be being written.

    Parsing every line would slow down the resume of a long run, so this only looks at the shape of each.
    """
    with contextlib.suppress(OSError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if b"\0" in line:
                return f"line {number} holds zero bytes, as a power cut or a failing disk leaves them"
            if line.endswith(b"\n") and line.strip() and line[:1] + line.rstrip()[-1:] != b"{}":
                return f"line {number} is not a JSON object"
            if is_complete and not line.endswith(b"\n") and line.strip() and not parse_line(line):
                return f"it is cut short in line {number}"
    return None


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The intact lines of a metrics file."""
    with path.open("rb") as file:
        yield from filter(None, map(parse_line, file))


def parse_line(line: bytes) -> dict[str, Any] | None:
    """A line of a metrics file, or None if it is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    step = row.get("step") if isinstance(row, dict) else None
    # In a run of an earlier release, a callback that logged `step` may have made it a float.
    is_whole = isinstance(step, int) or (isinstance(step, float) and step.is_integer())
    return row | {"step": int(row["step"])} if is_whole else None
