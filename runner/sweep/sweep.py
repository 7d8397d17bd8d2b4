"""A running sweep: it hands out the plan's trials and collects their outcomes."""

import itertools
import logging
import os
import time
from collections.abc import Callable

from runner.distributed.context import Distributed
from runner.errors import Interrupted
from runner.rundir.lock import is_locked
from runner.sharing.eligibility import is_course_key
from runner.sweep.entries import read_run
from runner.sweep.leaderboard import Leaderboard
from runner.sweep.leases import Leases
from runner.sweep.plans import Grid, Plan
from runner.sweep.search import Search
from runner.sweep.tree import Tree
from runner.sweep.trials import Outcome, Trial

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
"""The interval at which other processes' locks and files are polled."""


class Sweep:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.outcomes: dict[int, Outcome] = {}
        self.begun: set[int] = set()
        self.locked: dict[int, Trial] = {}
        """Trials that another process is training. Each is checked again once its lock is free."""
        self._waiting: dict[int, Trial] = {}
        """Trials whose first steps another trial has yet to train."""
        self._leases = Leases()
        self._unstarted = iter(plan)
        items = plan.items if isinstance(plan, Grid) else []
        finished = [item.directory for item in items if isinstance(item, Outcome) and item.directory]
        self._tree = Tree([item for item in items if isinstance(item, Trial)], finished, plan.runs.version)
        self._tree.announce()
        if isinstance(plan, Search) and all(map(is_course_key, plan.space)):
            log.info("A grid of these trials could share steps. A search does not, since it may prune any trial.")

    @property
    def has_postponed(self) -> bool:
        return bool(self.locked or self._waiting)

    def next_trial(self) -> Trial | None:
        """The next trial to train. Returns None if none is left, or if all that are left must wait."""
        for item in itertools.chain([*self.locked.values(), *self._waiting.values()], self._unstarted):
            self._waiting.pop(item.number, None)
            if isinstance(item, Trial) and (is_locked(item.directory) or self._leases.is_held(item)):
                self._postpone(item)
                continue
            self.locked.pop(item.number, None)
            item = self.plan.skip_if_done(item) if isinstance(item, Trial) else item
            if isinstance(item, Trial) and self._tree.must_wait(item, self.outcomes, elsewhere=self._leases):
                self._waiting[item.number] = item
                continue
            if isinstance(item, Trial):
                log.info("%s: %s", self._name(item), item.label)
                self.begun.add(item.number)
                return item
            self._record(item, f"{item.label}: " if item.error else f"{item.label}: already ")
        return None

    def report(self, trial: Trial, outcome: Outcome) -> None:
        if outcome.locked:
            self._leases.note_refusal(trial)
            self._postpone(trial)
        elif not outcome.signum:
            self._record(outcome, "")

    def leaderboard(self) -> str:
        paths = dict.fromkeys(outcome.directory for _, outcome in sorted(self.outcomes.items()))
        return Leaderboard([read_run(path) for path in paths if path and os.path.isdir(path)]).as_text()

    def failures(self) -> list[str]:
        failed = [outcome for _, outcome in sorted(self.outcomes.items()) if outcome.error is not None]
        return [f"{self._name(outcome)} ({outcome.label}): {outcome.error}" for outcome in failed]

    def _postpone(self, trial: Trial) -> None:
        if trial.number not in self.locked:
            log.info("%s: %s: another process has it.", self._name(trial), trial.label)
        trial.resume_on_retry()
        self.locked[trial.number] = trial

    def _record(self, outcome: Outcome, prefix: str) -> None:
        self.plan.record_outcome(outcome)
        self.outcomes[outcome.number] = outcome
        self._tree.remove_unneeded_branch_points(self.outcomes)
        if result := outcome.result:
            state = "pruned" if result["reason"] == "pruned" else result["status"]
            score = result["metrics"].get(result["monitor"])
            summary = f"{state} at step {result['step']}"
            summary += "" if score is None else f", {result['monitor']} {score:.4g}"
        else:
            summary = f"failed. {outcome.trace.rstrip() or outcome.error}"
        log.info("%s: %s%s", self._name(outcome), prefix, summary)

    def _name(self, trial: Trial | Outcome) -> str:
        return f"Trial {trial.number + 1}/{self.plan.size}"


def run_sequentially(sweep: Sweep, distributed: Distributed, run: Callable[[Trial], Outcome]) -> None:
    """Train one trial after another, on all ranks. Rank 0 picks the trials; `sweep` is unused on the others."""
    while True:
        trial, waiting = distributed.run_on_rank_zero(lambda: (sweep.next_trial(), sweep.has_postponed))
        if trial:
            outcome = run(trial)
            if outcome.signum:
                raise Interrupted(outcome.signum)
            distributed.run_on_rank_zero(lambda: sweep.report(trial, outcome))  # noqa: B023
        elif waiting:
            time.sleep(POLL_SECONDS)
        else:
            return
