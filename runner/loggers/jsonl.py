"""metrics.jsonl: one line for each logged step, which a resume truncates to the checkpoint."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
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

    def open(self, step: int, state: Mapping[str, Any] | None, cleanup: ExitStack) -> None:
        with explain_write_errors(self.path):
            self._truncate(step, *((state["metrics_size"], state["last_line"]) if state else (0, "")))
        self._file = LogFile(self.path, "a")
        cleanup.callback(self._file.close)

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._last_line = json.dumps(json_safe({"step": step, **values})) + "\n"
        self._file.write(self._last_line.encode())

    def state_dict(self) -> dict[str, Any]:
        return {"metrics_size": self._file.size(), "last_line": self._last_line}

    def sync(self) -> None:
        self._file.sync()

    def _truncate(self, step: int, size: int, last_line: str) -> None:
        # The checkpoint holds its last line, so that the file can be checked without reading all of it.
        with self.path.open("a+b") as file:
            file.seek(size - len(last_line))
            if file.read(len(last_line)) == last_line.encode():
                file.truncate(size)
                self._last_line = last_line
                return
        log.warning(
            "%s is not as the checkpoint at step %d left it. Going on with the lines that remain.", self.path, step
        )
        lines = [json.dumps(row) + "\n" for row in read_metrics(self.path) if row["step"] <= step]
        atomic.write_text(self.path, "".join(lines))
        self._last_line = "".join(lines[-1:])


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The intact lines of a metrics file."""
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row
