"""Which of a run's checkpoints outlive the newest few: `keep_every`, `keep_best` and `keep=all`."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runner import typed
from runner.errors import UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import read_json, write_json
from runner.state.checkpoints import Checkpoints, Draft
from runner.train.best import BestTracker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Record:
    """retention.json. It is written before a commit, so after a crash it may list a step that has no checkpoint."""

    pinned: list[int] = field(default_factory=list)
    """The steps that `keep_every` or `keep=all` has kept. No later attempt deletes them."""
    best: dict[str, float] = field(default_factory=dict)
    """The monitored score at each step that `keep_best` has saved. Only an attempt with `keep_best` deletes these."""


class RetainedCheckpoints(Checkpoints):
    """A run's checkpoints. What one attempt was told to keep is on record, so that the next one keeps it too."""

    def __init__(
        self, run: RunDirectory, keep: int | str, keep_every: int | None, keep_best: int | None, tracker: BestTracker
    ) -> None:
        if keep_best and tracker.monitor is None:
            raise UsageError(
                "run.checkpoint.keep_best: there is no score to rank checkpoints by. "
                "Set train.monitor, and hold out rows with data.split.val."
            )
        super().__init__(run.checkpoints, keep if isinstance(keep, int) else 1)
        self.keep_every, self.keep_best, self.tracker = 1 if keep == "all" else keep_every, keep_best, tracker
        self._file = run.path / "retention.json"
        self._written = record = self._read()
        committed = self.committed()
        self._pinned = {step for step in committed if step in record.pinned}
        self._scores = {step: record.best[str(step)] for step in committed if str(step) in record.best}

    def add_score(self, step: int, scores: Mapping[str, float]) -> bool:
        """Note a validation. Returns whether it is among the `keep_best` best so far, so that it must be saved."""
        score = scores.get(self.tracker.monitor or "", math.nan)
        with_this = self._scores | {step: score}
        if not math.isfinite(score) or step not in self._best_steps(with_this):
            return False
        self._scores = with_this  # This is a new dict, since the saver's thread may be reading the old one.
        return True

    def add_restored_best(self, step: int) -> None:
        """The best validation may be from before the run had `keep_best`. `step` is where the attempt starts."""
        if self.keep_best and (best := self.tracker.step) and best in (step, *self.committed()):
            self.add_score(best, self.tracker.metrics)

    def _begin(self, step: int) -> Draft:
        """Every save, sharded or not, starts here. So retention.json is up to date before each commit."""
        self._record({*self.committed(), step})
        return super()._begin(step)

    def finish_pruning(self) -> None:
        """A run that was killed just after its last commit has no further save that would do this."""
        self._record({*self.committed()})
        self._prune()

    def _record(self, steps: set[int]) -> None:
        """Note which of these steps the attempt's options keep."""
        self._pinned |= {kept for kept in steps if self.keep_every and kept % self.keep_every == 0}
        best = {str(kept): score for kept, score in self._scores.items() if kept in steps}
        if (record := _Record(sorted(self._pinned), best)) != self._written:
            write_json(self._file, vars(record))
            self._written = record

    def _expired(self) -> dict[int, Path]:
        committed = self.committed()
        # A better score counts only once its checkpoint is committed.
        best = self._best_steps({step: score for step, score in self._scores.items() if step in committed})
        kept = {*self._pinned, *best}
        return {step: path for step, path in super()._expired().items() if step not in kept}

    def _best_steps(self, scores: Mapping[int, float]) -> list[int]:
        """Of equal scores the earlier wins, as it does for the best weights."""
        sign = 1 if self.tracker.mode == "min" else -1
        return sorted(scores, key=lambda step: (sign * scores[step], step))[: self.keep_best]

    def _read(self) -> _Record:
        if not self._file.exists():
            return _Record()
        try:
            return typed.parse(_Record, read_json(self._file), "")
        except UsageError:
            log.warning("%s is damaged, so all the checkpoints that are there now will be kept.", self._file)
            return _Record(list(self.committed()))
