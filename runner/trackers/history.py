"""Reading a run's metrics and figures step by step, as far as they are committed."""

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event

from runner.loggers.jsonl import parse_line
from runner.loggers.tensorboard_events import figure_in
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import nulls_as_nan
from runner.task import EncodedFigure

_HEADER, _CHECKSUM = 12, 4
"""The bytes before and after each event in its file. The first 8 are its length."""


@dataclass
class Step:
    step: int
    wall_time: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    figures: dict[str, EncodedFigure] = field(default_factory=dict)


class History:
    """Each call of `steps` goes on where the last one stopped, and holds one step in memory."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.metric_names: set[str] = set()
        self._offsets: dict[Path, int] = {}

    def steps(self, last: int) -> Iterator[Step]:
        lines, events = self._lines(last), self._events(last)
        line, event = next(lines, None), next(events, None)
        while line or event:
            step = Step(min(line["step"] if line else last, event.step if event else last))
            while line and line["step"] == step.step:
                step.metrics |= numbers({name: value for name, value in line.items() if name != "step"})
                line = next(lines, None)
            while event and event.step == step.step:
                step.wall_time = step.wall_time or event.wall_time
                step.figures |= {value.tag: figure for value in event.summary.value if (figure := figure_in(value))}
                event = next(events, None)
            if not step.step:
                step.figures.pop("config", None)  # The parameters say as much, and without any credential.
            self.metric_names.update(step.metrics)
            yield step

    def _lines(self, last: int) -> Iterator[dict[str, Any]]:
        path = self.directory.metrics
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offsets.setdefault(path, 0))
            while (text := file.readline()).endswith(b"\n"):
                if line := parse_line(text):
                    if line["step"] > last:
                        return
                    yield line
                self._offsets[path] += len(text)

    def _events(self, last: int) -> Iterator[Event]:
        for path in sorted(self.directory.tensorboard.glob("*.runner")):
            with contextlib.suppress(FileNotFoundError, DecodeError), path.open("rb") as file:
                size = path.stat().st_size
                file.seek(self._offsets.get(path, 0))
                while len(header := file.read(_HEADER)) == _HEADER:
                    (length,) = struct.unpack_from("<Q", header)
                    if file.tell() + length + _CHECKSUM > size:
                        break
                    event = Event.FromString(file.read(length + _CHECKSUM)[:length])
                    if event.summary.value:
                        if event.step > last:
                            return
                        yield event
                    self._offsets[path] = file.tell()


def numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in nulls_as_nan(values).items() if isinstance(value, int | float)}
