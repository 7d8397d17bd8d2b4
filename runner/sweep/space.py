"""The search space, and sampling from it with Optuna. Values are text, written as on a command line."""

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
    whole: bool = False  # Only integers. The field names here and in `Choice` are hashed into a study's id.

    @property
    def count(self) -> float:
        return self.high - self.low + 1 if self.whole else math.inf

    def examples(self) -> Sequence[str]:
        # An end may be invalid (a learning rate of 0), and the midpoint may be an integer, which hides a type error.
        return [self.to_text(self.low + (self.high - self.low) / math.e)]

    def distribution(self, optuna: Any) -> Any:
        kind = optuna.distributions.IntDistribution if self.whole else optuna.distributions.FloatDistribution
        return kind(self.low, self.high, log=self.log)

    def to_text(self, drawn: float) -> str:
        if self.whole:
            return str(round(drawn))
        # Round to few digits, but keep enough to distinguish a thousand values even in a narrow interval.
        digits = 4 + max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return repr(min(max(float(f"{drawn:.{digits}g}"), self.low), self.high))

    def from_text(self, value: str) -> float:
        return int(value) if self.whole else float(value)


Space: TypeAlias = Mapping[str, Choice | Interval]


def propose(space: Space, trials: Sequence[Mapping[str, Any]], seed: int) -> dict[str, str] | None:
    """An untried point, determined by the seed and the trials so far. Returns None if all have been tried."""
    tried = [trial["values"] for trial in trials]
    candidates = itertools.chain(_draws(space, trials, seed), _first_points(space, len(tried) + 1))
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
        use_history = draw < 3  # If TPE keeps proposing points that were tried, fall back to random sampling.
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=draw_seed, n_startup_trials=_STARTUP_TRIALS)
        )
        study.add_trials(history if use_history else [])
        drawn = study.ask(distributions).params
        yield {key: dim.to_text(drawn[key]) for key, dim in space.items()}


def space_size(space: Space) -> float:
    """How many different trials there can be."""
    return math.prod(len(dim.values) if isinstance(dim, Choice) else dim.count for dim in space.values())


def _first_points(space: Space, count: int) -> Iterator[dict[str, str]]:
    """At least `count` points of a finite space, or all. Random draws may never hit its last few untried ones."""
    if math.isfinite(space_size(space)):
        axes = [
            dim.values if isinstance(dim, Choice) else map(str, range(int(dim.low), int(dim.high) + 1))
            for dim in space.values()
        ]
        points = itertools.product(*(itertools.islice(axis, count) for axis in axes))
        yield from (dict(zip(space, values, strict=True)) for values in points)
