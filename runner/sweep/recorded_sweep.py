"""A sweep that keeps a record of its runs, by which `list` and `board` find them."""

from runner.sweep.membership import SweepRecord
from runner.sweep.plans import Grid, Plan
from runner.sweep.sweep import Sweep
from runner.sweep.trials import Outcome, Trial


class RecordedSweep(Sweep):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.record = SweepRecord(item.directory for item in (plan.items if isinstance(plan, Grid) else ()))

    def next_trial(self) -> Trial | None:
        if trial := super().next_trial():
            self.record.add(trial.directory)  # An open board shows the trial while it trains.
        return trial

    def _record(self, outcome: Outcome, prefix: str) -> None:
        self.record.add(outcome.directory)
        super()._record(outcome, prefix)
