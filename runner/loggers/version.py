"""The record of a run's code and data. Like a log, it must be on the disk before a checkpoint or a result is."""

from runner.loggers.logger import Logger
from runner.rundir.recorder import Recorder


class VersionLogger(Logger):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def sync(self) -> None:
        self.recorder.commit()
