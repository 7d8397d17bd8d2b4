"""The values that a search may try, and Optuna's choice among them. Values are spelt as on a command line."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from runner.imports import require
from runner.seeds import derive_seed

_RANDOM_AT_FIRST = 8
_DRAWS = 20


@dataclass
class Choice:
    values: Sequence[str]
    ordered: bool = False

    def examples(self) -> Sequence[str]:
        return [self.values[0], self.values[-1]] if self.ordered else self.values

    def distribution(self, kinds: Any) -> Any:
        count = len(self.values)
        return kinds.IntDistribution(0, count - 1) if self.ordered else kinds.CategoricalDistribution(range(count))

    def spell(self, drawn: int) -> str:
        return self.values[drawn]

    def read(self, value: str) -> int:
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
        return [self.spell(self.low + (self.high - self.low) / math.e)]

    def distribution(self, kinds: Any) -> Any:
        return (kinds.IntDistribution if self.whole else kinds.FloatDistribution)(self.low, self.high, log=self.log)

    def spell(self, drawn: float) -> str:
        if self.whole:
            return str(round(drawn))
        # Few enough digits to read and type, and enough to tell a thousand values of even a narrow interval apart.
        digits = 4 + max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return repr(min(max(float(f"{drawn:.{digits}g}"), self.low), self.high))

    def read(self, value: str) -> float:
        return int(value) if self.whole else float(value)


Space: TypeAlias = Mapping[str, Choice | Interval]


def propose(space: Space, trials: Sequence[Mapping[str, Any]], seed: int) -> dict[str, str] | None:
    """Values that no trial has had, as a function of the trials so far. None if there are none left."""
    tried = [trial["values"] for trial in trials]
    candidates = itertools.chain(_draws(space, trials, seed), _every_point(space))
    return next((values for values in candidates if values not in tried), None)


def _draws(space: Space, trials: Sequence[Mapping[str, Any]], seed: int) -> Iterator[dict[str, str]]:
    optuna = require("optuna", "search", "hydra/sweeper=search")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: each.distribution(optuna.distributions) for key, each in sorted(space.items())}
    past = []
    for trial in trials:
        if trial["state"] != "open":
            # Optuna ranks pruned trials below the rest, by how far they got. So a failed one, with no scores, is last.
            complete = trial["state"] == "finished" and trial["cost"] is not None
            rungs = trial["rungs"].items() if trial["state"] == "pruned" else ()
            costs = {round(float(share) * 1e6): rung["cost"] for share, rung in rungs if rung["cost"] is not None}
            frozen = optuna.trial.create_trial(
                state=optuna.trial.TrialState.COMPLETE if complete else optuna.trial.TrialState.PRUNED,
                value=trial["cost"] if complete else None,
                params={key: each.read(trial["values"][key]) for key, each in space.items()},
                distributions=distributions,
                intermediate_values=costs,
            )
            past.append(frozen)
    for draw in range(_DRAWS):
        own_seed = derive_seed(seed, "search", len(trials), draw) % 2**32
        guided = draw < 3  # A sampler that keeps to what has been tried gives way to chance.
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=own_seed, n_startup_trials=_RANDOM_AT_FIRST)
        )
        study.add_trials(past if guided else [])
        drawn = study.ask(distributions).params
        yield {key: each.spell(drawn[key]) for key, each in space.items()}


def count(space: Space) -> float:
    """How many different trials there can be."""
    return math.prod(len(each.values) if isinstance(each, Choice) else each.count for each in space.values())


def _every_point(space: Space) -> Iterator[dict[str, str]]:
    """Of a finite space, in which chance may take long to find the last few."""
    if math.isfinite(count(space)):
        axes = [
            each.values if isinstance(each, Choice) else map(str, range(int(each.low), int(each.high) + 1))
            for each in space.values()
        ]
        yield from (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))
