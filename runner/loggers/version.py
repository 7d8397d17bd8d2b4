"""Writes the fingerprints of a run's code and data. It is a logger only to be synced before each commit."""

from runner.loggers.logger import Logger
from runner.rundir.version_recorder import VersionRecorder


class VersionLogger(Logger):
    def __init__(self, recorder: VersionRecorder) -> None:
        self.recorder = recorder

    def sync(self) -> None:
        self.recorder.commit()
