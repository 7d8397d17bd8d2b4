"""A callback that traces a few steps with torch's profiler."""

import logging
from pathlib import Path

from torch.profiler import profile, supported_activities

from runner.train.callbacks import RunControl

log = logging.getLogger(__name__)

_SKIPPED_STEPS, _TRACED_STEPS = 10, 10


class Profiler:
    """Traces steps 11 to 20 of an attempt, or the last ones of a shorter one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.trace: profile | None = None

    def on_start(self, runner: RunControl) -> None:
        step, steps = runner.progress.step, runner.progress.steps
        self.first_step = max(step, min(step + _SKIPPED_STEPS, steps - _TRACED_STEPS))

    def on_before_step(self, runner: RunControl) -> None:
        if runner.progress.step == self.first_step:
            self.trace = profile(activities=supported_activities(), record_shapes=True, acc_events=True)
            self.trace.start()

    def on_after_step(self, runner: RunControl) -> None:
        if runner.progress.step == self.first_step + _TRACED_STEPS:
            self.close()

    def close(self) -> None:
        trace, self.trace = self.trace, None
        if trace:
            trace.stop()
            self.folder.mkdir(exist_ok=True)
            path = self.folder / f"step-{self.first_step}.pt.trace.json"
            trace.export_chrome_trace(str(path))
            log.info("run.profile: wrote %s. Perfetto and chrome://tracing open it.", path)
