"""A callback that traces a few steps with torch's profiler."""

import logging
from pathlib import Path
from typing import Any

from torch.profiler import profile, supported_activities

log = logging.getLogger(__name__)

_SKIPPED, _TRACED = 10, 10


class Profiler:
    """Traces steps 11 to 20 of an attempt, or the last ones of a shorter one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.trace: profile | None = None

    def on_start(self, runner: Any) -> None:
        self.first = max(runner.step, min(runner.step + _SKIPPED, runner.progress.steps - _TRACED))

    def on_before_step(self, runner: Any) -> None:
        if runner.step == self.first:
            self.trace = profile(activities=supported_activities(), record_shapes=True, acc_events=True)
            self.trace.start()

    def on_after_step(self, runner: Any) -> None:
        if runner.step == self.first + _TRACED:
            self.close()

    def close(self) -> None:
        trace, self.trace = self.trace, None
        if trace:
            trace.stop()
            self.folder.mkdir(exist_ok=True)
            path = self.folder / f"step-{self.first}.pt.trace.json"
            trace.export_chrome_trace(str(path))
            log.info("run.profile: wrote %s. Perfetto and chrome://tracing open it.", path)
