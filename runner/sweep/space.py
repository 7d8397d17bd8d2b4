"""The values that a search may try, and Optuna's choice among them. Values are spelt as on a command line."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from runner.imports import require
from runner.seeds import derive_seed

_STARTUP_TRIALS = 8
_MAX_DRAWS = 20


@dataclass
class Choice:
    values: Sequence[str]
    ordered: bool = False

    def examples(self) -> Sequence[str]:
        return [self.values[0], self.values[-1]] if self.ordered else self.values

    def distribution(self, optuna: Any) -> Any:
        if self.ordered:
            return optuna.distributions.IntDistribution(0, len(self.values) - 1)
        return optuna.distributions.CategoricalDistribution(range(len(self.values)))

    def to_text(self, drawn: int) -> str:
        return self.values[drawn]

    def from_text(self, value: str) -> int:
        return self.values.index(value)


@dataclass
class Interval:
    low: float
    high: float
    log: bool = False
    whole: bool = False

    @property
    def count(self) -> float:
        return self.high - self.low + 1 if self.whole else math.inf

    def examples(self) -> Sequence[str]:
        # Not the ends, which may be out of bounds, as a rate of 0 is; nor the middle, which may pass for an integer.
        return [self.to_text(self.low + (self.high - self.low) / math.e)]

    def distribution(self, optuna: Any) -> Any:
        kind = optuna.distributions.IntDistribution if self.whole else optuna.distributions.FloatDistribution
        return kind(self.low, self.high, log=self.log)

    def to_text(self, drawn: float) -> str:
        if self.whole:
            return str(round(drawn))
        # Few enough digits to read and type, and enough to tell a thousand values of even a narrow interval apart.
        digits = 4 + max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return repr(min(max(float(f"{drawn:.{digits}g}"), self.low), self.high))

    def from_text(self, value: str) -> float:
        return int(value) if self.whole else float(value)


Space: TypeAlias = Mapping[str, Choice | Interval]


def propose(space: Space, trials: Sequence[Mapping[str, Any]], seed: int) -> dict[str, str] | None:
    """Values that no trial has had, as a function of the trials so far. None if there are none left."""
    tried = [trial["values"] for trial in trials]
    candidates = itertools.chain(_draws(space, trials, seed), _all_points(space))
    return next((values for values in candidates if values not in tried), None)


def _draws(space: Space, trials: Sequence[Mapping[str, Any]], seed: int) -> Iterator[dict[str, str]]:
    optuna = require("optuna", "search", "hydra/sweeper=search")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: dim.distribution(optuna) for key, dim in sorted(space.items())}
    history = []
    for trial in trials:
        if trial["state"] != "open":
            # Optuna ranks pruned trials below the rest, by how far they got. So a failed one, with no scores, is last.
            complete = trial["state"] == "finished" and trial["cost"] is not None
            rungs = trial["rungs"].items() if trial["state"] == "pruned" else ()
            costs = {round(float(fraction) * 1e6): rung["cost"] for fraction, rung in rungs if rung["cost"] is not None}
            frozen = optuna.trial.create_trial(
                state=optuna.trial.TrialState.COMPLETE if complete else optuna.trial.TrialState.PRUNED,
                value=trial["cost"] if complete else None,
                params={key: dim.from_text(trial["values"][key]) for key, dim in space.items()},
                distributions=distributions,
                intermediate_values=costs,
            )
            history.append(frozen)
    for draw in range(_MAX_DRAWS):
        draw_seed = derive_seed(seed, "search", len(trials), draw) % 2**32
        use_history = draw < 3  # A sampler that keeps to what has been tried gives way to chance.
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=draw_seed, n_startup_trials=_STARTUP_TRIALS)
        )
        study.add_trials(history if use_history else [])
        drawn = study.ask(distributions).params
        yield {key: dim.to_text(drawn[key]) for key, dim in space.items()}


def space_size(space: Space) -> float:
    """How many different trials there can be."""
    return math.prod(len(dim.values) if isinstance(dim, Choice) else dim.count for dim in space.values())


def _all_points(space: Space) -> Iterator[dict[str, str]]:
    """Of a finite space, in which chance may take long to find the last few."""
    if math.isfinite(space_size(space)):
        axes = [
            dim.values if isinstance(dim, Choice) else map(str, range(int(dim.low), int(dim.high) + 1))
            for dim in space.values()
        ]
        yield from (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))
