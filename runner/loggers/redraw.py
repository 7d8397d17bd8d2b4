"""Drawing a finished run's TensorBoard curves again, from its metrics.jsonl and its result."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from runner import atomic
from runner.errors import explain_write_errors
from runner.loggers import tensorboard_events as events
from runner.loggers.jsonl import read_metrics
from runner.loggers.logger import name_final_scores
from runner.loggers.tensorboard import config_events
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import nulls_as_nan

_EVENT_FILE = "events.out.tfevents.0.redrawn"
"""It sorts before an attempt's files, which so replace its points. It lacks their suffix, by which the mirror and the
trackers know them."""


def redraw_curves(run: RunDirectory, config: Mapping[str, Any], result: Mapping[str, Any]) -> None:
    """The run need not be locked: any process writes the same points, and the file appears whole."""
    # TensorBoard ignores a run's first purge, which must therefore not be that of a later attempt.
    start = events.file_version(), events.purge_from(0), *config_events(config)
    with explain_write_errors(run.tensorboard):
        run.tensorboard.mkdir(exist_ok=True)
        with atomic.replacing(run.tensorboard / _EVENT_FILE) as temporary, temporary.open("wb") as file:
            for event in itertools.chain(start, _scalars(run, result)):
                RecordWriter(file).write(event.SerializeToString())


def _scalars(run: RunDirectory, result: Mapping[str, Any]) -> Iterator[Event]:
    curves: set[str] = set()
    best_line: dict[str, Any] = {}
    for line in read_metrics(run.metrics):
        step = line.pop("step")
        curves.update(line)
        best_line = line if step == result["best_step"] else best_line
        yield events.scalars(step, nulls_as_nan(line))
    # The result also repeats the best validation, which has its points already.
    final = {name: score for name, score in result["metrics"].items() if (name, score) not in best_line.items()}
    yield events.scalars(result["step"], name_final_scores(nulls_as_nan(final), curves))
