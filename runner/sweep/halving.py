"""Successive halving: at set fractions of its budget, a trial goes on only if it is among the best to get there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.sweep.study import Study, Trials
from runner.train.callbacks import BestScoreCallback, RunControl


def cost(score: float | None, mode: str) -> float | None:
    """A score, turned so that lower is better. None is the worst."""
    return None if score is None or not math.isfinite(score) else score if mode == "min" else -score


def has_lost(stored: Mapping[str, Any]) -> bool:
    """Whether a trial of the study was told to stop at a rung."""
    return any(not rung["go_on"] for rung in stored["rungs"].values())


def pruned_at_step(stored: Mapping[str, Any]) -> int:
    """The step at which it was told to stop, or 0."""
    return min((rung["step"] for rung in stored["rungs"].values() if not rung["go_on"]), default=0)


def is_pruned(stored: Mapping[str, Any]) -> bool:
    """The decision comes before the outcome, and counts until that is recorded, with the name of the `run`."""
    return bool(stored["state"] == "pruned" or ("run" not in stored and has_lost(stored)))


@dataclass
class SuccessiveHalving(BestScoreCallback):
    """The pruner, a callback of each trial. A decision is stored before it takes effect, so a resume repeats it."""

    study: Study
    number: int
    fractions: Sequence[float]
    keep: float
    run: str
    """The name of the trial's directory."""

    def on_start(self, runner: RunControl) -> None:
        # A trial may have been killed after it was pruned and saved, but before it wrote its result.
        rungs = runner.distributed.run_on_rank_zero(lambda: self.study.trials()[self.number]["rungs"])
        if any(not rung["go_on"] and rung["step"] == runner.progress.step for rung in rungs.values()):
            runner.pause_all_ranks("pruned")

    def after_best_updated(self, runner: RunControl) -> None:
        step, steps = runner.progress.step, runner.progress.steps
        previous = step - runner.validation_interval
        passed = [fraction for fraction in self.fractions if previous < round(fraction * steps, 6) <= step]
        if passed and not runner.progress.ended:
            own_cost = cost(runner.best_score, runner.monitor_mode)
            if not runner.distributed.run_on_rank_zero(lambda: self._is_promoted(str(max(passed)), step, own_cost)):
                runner.pause_all_ranks("pruned")

    def _is_promoted(self, rung: str, step: int, own_cost: float | None) -> bool:
        def decide(trials: Trials) -> bool:
            rungs = trials[self.number]["rungs"]
            if rung not in rungs:
                costs = [trial["rungs"][rung]["cost"] for trial in trials if rung in trial["rungs"]]
                better = sum(other is not None and (own_cost is None or other < own_cost) for other in costs)
                promoted = better < max(1, round(self.keep * (len(costs) + 1)))
                rungs[rung] = {"step": step, "cost": own_cost, "go_on": promoted}
                trials[self.number]["judged_run"] = self.run
            return bool(rungs[rung]["go_on"])

        return self.study.update(decide)


@dataclass
class FollowFirstRun(BestScoreCallback):
    """In a search over means, the first run of each point is judged. This stops the others if that one is pruned."""

    study: Study
    number: int

    def on_start(self, runner: RunControl) -> None:
        self.after_best_updated(runner)

    def after_best_updated(self, runner: RunControl) -> None:
        if not runner.progress.ended and runner.distributed.run_on_rank_zero(self._is_pruned):
            runner.pause_all_ranks("pruned")

    def _is_pruned(self) -> bool:
        return is_pruned(self.study.trials()[self.number])
