"""Choosing the loggers that a run writes to."""

from collections.abc import Sequence

from runner.config import Job
from runner.loggers.console import ConsoleLogger
from runner.loggers.jsonl import JsonlLogger
from runner.loggers.logger import Logger, LoggerGroup
from runner.loggers.options import is_histograms
from runner.loggers.tensorboard import TensorBoardLogger
from runner.progress import Progress
from runner.rundir.directory import RunDirectory
from runner.rundir.version_recorder import VersionRecorder


class _RecordVersionOnSync(Logger):
    """It logs nothing. Loggers are synced before each checkpoint and the result, when the version must be on disk."""

    def __init__(self, recorder: VersionRecorder) -> None:
        self.recorder = recorder

    def sync(self) -> None:
        self.recorder.commit()


def build_loggers(
    job: Job,
    directory: RunDirectory,
    recorder: VersionRecorder | None,
    progress: Progress,
    monitor: str | None,
    extra_loggers: Sequence[Logger],
) -> LoggerGroup:
    """Only rank 0, which has the recorder, writes."""
    loggers = LoggerGroup()
    for name, options in job.config.run.loggers.items():
        if is_histograms(name, options):
            loggers.histograms = options
    if recorder is not None:
        loggers += [
            _RecordVersionOnSync(recorder),
            JsonlLogger(directory.metrics),
            TensorBoardLogger(directory, job.raw),
        ]
        loggers += [ConsoleLogger(progress, monitor=monitor), *extra_loggers]
        if job.config.run.loggers:
            from runner.trackers.process import Trackers, destinations_of

            if destinations := destinations_of(job, directory):
                loggers.append(Trackers(destinations))
    return loggers
