"""Choosing the loggers that a run writes to."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.config import Job, RunOptions
from runner.loggers.console import ConsoleLogger
from runner.loggers.jsonl import JsonlLogger
from runner.loggers.logger import Logger, LoggerGroup, OnSync
from runner.loggers.options import is_histograms
from runner.loggers.tensorboard import TensorBoardLogger
from runner.progress import Progress
from runner.rundir.directory import RunDirectory
from runner.rundir.version_recorder import VersionRecorder


def histogram_options(run: RunOptions) -> Mapping[str, Any] | None:
    return next((options for name, options in reversed(run.loggers.items()) if is_histograms(name, options)), None)


def build_loggers(
    job: Job,
    directory: RunDirectory,
    recorder: VersionRecorder | None,
    progress: Progress,
    monitor: str | None,
    extra_loggers: Sequence[Logger],
) -> LoggerGroup:
    """Only a process that has the recorder writes to the run's directory. That is rank 0, unless this is a replay."""
    if recorder is None:
        return LoggerGroup(extra_loggers)
    loggers = [
        OnSync(lambda: recorder.before_commit(has_ended=progress.ended is not None)),
        JsonlLogger(directory.metrics),
        TensorBoardLogger(directory, job.raw),
        ConsoleLogger(progress, monitor=monitor),
        *extra_loggers,
    ]
    if job.config.run.loggers:
        from runner.trackers.process import Trackers, destinations_of

        if destinations := destinations_of(job, directory):
            loggers.append(Trackers(destinations))
    return LoggerGroup(loggers)
