"""metrics.jsonl and TensorBoard: two views of a run's past, which a resume cuts back to the checkpoint."""

import contextlib
import io
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner import atomic
from runner.loggers import tensorboard_events as events
from runner.rundir.directory import RunDirectory, config_yaml
from runner.rundir.identity import hashed_values
from runner.rundir.json_files import AnyPath, json_safe, write_error, writing
from runner.task import Figure

log = logging.getLogger(__name__)

_EVENT_FILE = "events.out.tfevents.{}.runner"


class History:
    """Each line goes straight to the kernel, which buffers it: readers see it at once, and a fork copies no buffer."""

    def __init__(self, directory: AnyPath) -> None:
        self.directory = RunDirectory(directory)
        self.restored: Mapping[str, Any] | None = None
        """What `load_state_dict` was given, to be passed to `open`."""
        self._files = contextlib.ExitStack()

    def open(self, state: Mapping[str, Any] | None, step: int) -> None:
        """Drop whatever was written after `state` was taken at `step` (everything, for None), and be ready to write."""
        self.close()
        kept = state or {"metrics_size": 0, "last_line": "", "event_sizes": {}, "described": False}
        with writing(self.directory):
            self.directory.tensorboard.mkdir(parents=True, exist_ok=True)
            self._cut_metrics(kept["metrics_size"], kept["last_line"], step)
            self._metrics = self._files.enter_context(io.FileIO(self.directory.metrics, "a"))
            sizes = {
                path.name: path.stat().st_size for path in self.directory.tensorboard.glob(_EVENT_FILE.format("*"))
            }
            whole = all(sizes.get(name, 0) >= size for name, size in kept["event_sizes"].items())
            self._event_sizes = dict(kept["event_sizes"]) if whole else {}
            self._described = kept["described"] and whole
            for name, size in sizes.items():
                # Cut and never deleted: a running server stops following a run if its file vanishes.
                if size != self._event_sizes.get(name, 0):
                    os.truncate(self.directory.tensorboard / name, self._event_sizes.get(name, 0))
            # Servers read the files in order of name, so this one must sort last, whatever the clock says.
            number = max([time.time_ns() // 10**6, *(_number(name) + 1 for name in sizes | kept["event_sizes"])])
            self._events_path = self.directory.tensorboard / _EVENT_FILE.format(f"{number:013d}")
            self._events = self._files.enter_context(io.FileIO(self._events_path, "x"))
            _append(self._events, events.start(step + 1 if self._event_sizes else 0))
            if not whole:
                log.warning("%s has lost events. Redrawing its curves from metrics.jsonl.", self.directory.tensorboard)
                for row in _rows(self.directory.metrics):
                    self.scalars(row.pop("step"), row)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Add a line to metrics.jsonl, and a point to TensorBoard for each number in it."""
        self._last_line = json.dumps(json_safe({"step": step, **values})) + "\n"
        _append(self._metrics, self._last_line.encode())
        self.scalars(step, values)

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        _append(self._events, events.scalars(step, values))

    def figure(self, step: int, name: str, figure: Figure) -> None:
        _append(self._events, events.figure(step, name, figure))

    def describe(self, config: Mapping[str, Any]) -> None:
        """Show the config as text and in the HParams tab, unless an earlier attempt has."""
        if not self._described:
            _append(
                self._events, events.figure(0, "config", config_yaml(config)) + events.hparams(hashed_values(config))
            )
            self._described = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "metrics_size": self._metrics.tell(),
            "last_line": self._last_line,
            "event_sizes": self._event_sizes | {self._events_path.name: self._events.tell()},
            "described": self._described,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Files are cut only by `open`, so that reading a checkpoint changes nothing.
        self.restored = state

    def sync(self) -> None:
        """Put all that was written on the disk, before a checkpoint counts on it. Any thread may call this."""
        for path in (self.directory.metrics, self._events_path, self.directory.tensorboard, self.directory.path):
            # A view that someone deleted is no reason to lose the checkpoint; the next resume reports it.
            with writing(path), contextlib.suppress(FileNotFoundError):
                atomic.sync(path)

    def close(self) -> None:
        with writing(self.directory):
            self._files.close()

    def _cut_metrics(self, size: int, last_line: str, step: int) -> None:
        path = self.directory.metrics
        with path.open("a+b") as file:
            file.seek(size - len(last_line))
            if file.read(len(last_line)) == last_line.encode():
                file.truncate(size)
                self._last_line = last_line
                return
        log.warning("%s is not as the checkpoint at step %d left it. Going on with the lines that remain.", path, step)
        lines = [json.dumps(row) + "\n" for row in _rows(path) if row["step"] <= step]
        atomic.write_text(path, "".join(lines))
        self._last_line = "".join(lines[-1:])


def _append(file: io.FileIO, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise write_error(str(file.name), error) from error


def _number(name: str) -> int:
    number = name.split(".")[3]
    return int(number) if number.isdecimal() else 0


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a metrics file that are whole."""
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row
