"""Choosing the loggers that a run writes to."""

from collections.abc import Sequence

from runner.config import Job
from runner.loggers.console import ConsoleLogger
from runner.loggers.jsonl import JsonlLogger
from runner.loggers.logger import Logger, LoggerGroup
from runner.loggers.tensorboard import TensorBoardLogger
from runner.loggers.version import VersionLogger
from runner.progress import Progress
from runner.rundir.directory import RunDirectory
from runner.rundir.recorder import Recorder


def build_loggers(
    job: Job,
    directory: RunDirectory,
    recorder: Recorder | None,
    progress: Progress,
    monitor: str | None,
    extra_loggers: Sequence[Logger],
) -> LoggerGroup:
    """Only rank 0, which has the recorder, writes."""
    if recorder is None:
        return LoggerGroup()
    files = [VersionLogger(recorder), JsonlLogger(directory.metrics), TensorBoardLogger(directory, job.raw)]
    return LoggerGroup([*files, ConsoleLogger(progress, monitor=monitor), *extra_loggers])
