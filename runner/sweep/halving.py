"""Successive halving: at set shares of its budget, a trial goes on only if it is among the best that got so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.sweep.study import Study
from runner.sweep.trials import Pruned


def cost(score: float | None, mode: str) -> float | None:
    """A score, turned so that lower is better. None is the worst."""
    return None if score is None or not math.isfinite(score) else score if mode == "min" else -score


@dataclass
class SuccessiveHalving:
    """A trial's callback. A verdict is stored before it takes effect, so a resumed trial meets the same one."""

    study: Study
    number: int
    shares: Sequence[float]
    keep: float

    def on_start(self, runner: Any) -> None:
        rungs = runner.policy.distributed.run_on_rank_zero(lambda: self.study.trials()[self.number]["rungs"])
        if any(not rung["go_on"] and rung["step"] == runner.step for rung in rungs.values()):
            # Cut off between its last checkpoint and its result. `pause` would take one step too many.
            raise Pruned(runner.reporter.conclude("paused", "pruned"))

    def on_after_validation(self, runner: Any) -> None:
        step, best = runner.step, runner.validation.best
        since = step - runner.validation.every
        passed = [share for share in self.shares if since < round(share * runner.progress.steps, 6) <= step]
        if passed and not runner.progress.ended:
            own = cost(best.metrics.get(best.monitor), best.mode)
            if not runner.policy.distributed.run_on_rank_zero(lambda: self._judge(str(max(passed)), step, own)):
                runner.pause("pruned")
                runner.policy.pause_at = step  # Or several ranks would go on until they next compare wishes.

    def _judge(self, share: str, step: int, own: float | None) -> bool:
        with self.study.changing() as trials:
            rungs = trials[self.number]["rungs"]
            if share not in rungs:
                rivals = [trial["rungs"][share]["cost"] for trial in trials if share in trial["rungs"]]
                better = sum(rival is not None and (own is None or rival < own) for rival in rivals)
                go_on = better < max(1, round(self.keep * (len(rivals) + 1)))
                rungs[share] = {"step": step, "cost": own, "go_on": go_on}
            return bool(rungs[share]["go_on"])
