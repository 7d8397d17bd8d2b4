"""A sweep that keeps a record of its runs, by which `list` and `board` find them."""

import contextlib
from pathlib import Path

from runner.mirror.store import StoreError, open_store
from runner.sweep.membership import FOLDER, SUFFIX, SweepRecord
from runner.sweep.plans import Grid, Plan
from runner.sweep.sweep import Sweep
from runner.sweep.trials import Outcome, Trial


class RecordedSweep(Sweep):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.record = SweepRecord(item.directory for item in (plan.items if isinstance(plan, Grid) else ()))
        self._mirrored: dict[tuple[str, Path], int] = {}
        """How many runs the record had when it was last uploaded, by mirror and local folder."""

    def next_trial(self) -> Trial | None:
        if trial := super().next_trial():
            self.record.add(trial.directory)  # An open board shows the trial while it trains.
            if url := trial.job.config.run.mirror:
                self._upload_record(url, Path(trial.directory).parent)
        return trial

    def _record(self, outcome: Outcome, prefix: str) -> None:
        self.record.add(outcome.directory)
        super()._record(outcome, prefix)

    def _upload_record(self, url: str, folder: Path) -> None:
        if self.record.id and self._mirrored.get((url, folder)) != (count := len(self.record.runs[folder])):
            with contextlib.suppress(StoreError, OSError):  # The next trial tries again.
                name = f"{FOLDER}/{self.record.id}{SUFFIX}"
                open_store(url).put(name, (folder / name).read_bytes())
                self._mirrored[url, folder] = count
