"""TensorBoard's event files: one for each attempt, so that a running server shows one clean curve after a resume."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tensorboard.summary.writer.record_writer import RecordWriter

from runner.errors import explain_write_errors
from runner.loggers import tensorboard_events as events
from runner.loggers.figures import encode_figure
from runner.loggers.jsonl import read_metrics
from runner.loggers.log_file import LogFile
from runner.loggers.logger import Logger, name_final_scores
from runner.rundir.directory import RunDirectory, config_yaml
from runner.rundir.identity import hashed_values
from runner.rundir.json_files import nulls_as_nan
from runner.task import EncodedFigure

log = logging.getLogger(__name__)

_EVENT_FILE = "events.out.tfevents.{}.runner"


class TensorBoardLogger(Logger):
    """Open it after the `JsonlLogger`, from whose file it redraws curves that were lost."""

    def __init__(self, directory: RunDirectory, config: Mapping[str, Any]) -> None:
        self.directory, self.config = directory, config
        self._formats: dict[str, str] = {}
        """The format of each figure of this attempt, by name."""
        self._metric_names: set[str] = set()
        self._has_unread_metrics = False
        self._warned: set[str] = set()

    def open(self, step: int, state: Mapping[str, Any] | None, cleanup: ExitStack) -> None:
        folder, saved_sizes = self.directory.tensorboard, state["event_sizes"] if state else {}
        self._has_unread_metrics = bool(state)
        with explain_write_errors(folder):
            folder.mkdir(exist_ok=True)
            sizes_now = {path.name: path.stat().st_size for path in folder.glob(_EVENT_FILE.format("*"))}
            intact = all(sizes_now.get(name, 0) >= size for name, size in saved_sizes.items())
            self._kept_sizes = dict(saved_sizes) if intact else {}
            for name, size in sizes_now.items():
                # Files are truncated and never deleted, since a running server stops following a run that loses one.
                if size != self._kept_sizes.get(name, 0):
                    os.truncate(folder / name, self._kept_sizes.get(name, 0))
        # Servers read the files in order of name, so this one must sort last, whatever the clock says.
        number = max([time.time_ns() // 10**6, *(_file_number(name) + 1 for name in sizes_now | saved_sizes)])
        self._file = LogFile(folder / _EVENT_FILE.format(f"{number:013d}"), "x")
        cleanup.callback(self._file.close)
        self._write(events.file_version(), events.purge_from(step + 1 if self._kept_sizes else 0))
        if not intact:
            log.warning("%s has lost events. Redrawing its curves from metrics.jsonl.", folder)
            self.log_history(list(read_metrics(self.directory.metrics)))
        if not (state and state["described"] and intact):
            self._write(*config_events(self.config))

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        for name in values.keys() & self._formats.keys():
            self._warn_of_clash(name)
        self._metric_names.update(values)
        self._write(events.scalars(step, values))

    def log_history(self, lines: Sequence[Mapping[str, Any]]) -> None:
        super().log_history([nulls_as_nan(line) for line in lines])

    def log_final_scores(self, step: int, scores: Mapping[str, float]) -> None:
        self.log_metrics(step, name_final_scores(scores, self._curve_names()))

    def log_figure(self, step: int, name: str, figure: EncodedFigure) -> None:
        """TensorBoard and W&B keep one kind of value under a name, so a figure gives way to a metric."""
        name = f"{name}/figure" if name in self._curve_names() else name
        if self._formats.setdefault(name, figure.format) != figure.format:
            self._warn_of_clash(name)
        self._write(events.figure(step, name, figure))

    def state_dict(self) -> dict[str, Any]:
        # "described" says that the config's text and the row of the HParams tab are among these events.
        return {"event_sizes": self._kept_sizes | {self._file.path.name: self._file.size()}, "described": True}

    def sync(self) -> None:
        self._file.sync()

    def _curve_names(self) -> set[str]:
        """Those of earlier attempts count too."""
        if self._has_unread_metrics:
            with suppress(OSError):
                self._metric_names.update(key for line in read_metrics(self.directory.metrics) for key in line)
            self._metric_names.discard("step")
            self._has_unread_metrics = False
        return self._metric_names

    def _warn_of_clash(self, name: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("%r names two kinds of value, which TensorBoard cannot show. Give each its own name.", name)

    def _write(self, *messages: Any) -> None:
        for message in messages:
            RecordWriter(self._file).write(message.SerializeToString())


def config_events(config: Mapping[str, Any]) -> list[Any]:
    """The config's text, and its row of the HParams tab."""
    text = encode_figure("config", config_yaml(config))
    return [events.figure(0, "config", text), events.hparams(hashed_values(config))]


def _file_number(name: str) -> int:
    number = name.split(".")[3]
    return int(number) if number.isdecimal() else 0
