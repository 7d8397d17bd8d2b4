"""The values that a sweep's overrides stand for. They are counted before they are listed, as a range may be huge."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.types import Override

from runner.errors import UsageError, suggest
from runner.overrides import override_key
from runner.sweep.plans import check_grid_size
from runner.sweep.seed_groups import FOLD_KEY, SEED_KEYS
from runner.sweep.space import Choice, Interval

log = logging.getLogger(__name__)

MAX_RANGE = 1_000_000
"""The most values of one range in a search, whose study lists them all."""


def grid_choices(swept: Mapping[str, Override]) -> dict[str, list[str]]:
    check_grid_size({key: _count(override) for key, override in swept.items()})
    return {key: list(override.sweep_string_iterator()) for key, override in swept.items()}


def averaged_choices(swept: Mapping[str, Override], mean_over: list[str] | str | None) -> dict[str, list[str]]:
    """The values of the keys that a search averages over. They are sorted, since they are part of the study's id."""
    names = [mean_over] if isinstance(mean_over, str) else mean_over or []
    keys = {override_key(key): key for key in swept}
    for name in names:
        if name not in keys:
            advice = f"Give it several values, as in {name}=0,1,2. {suggest(name, keys)}"
            raise UsageError(f"hydra.sweeper.mean_over: {name} is not swept. {advice}")
        if (override := swept[keys[name]]).is_interval_sweep():
            raise UsageError(f"{override.input_line}: a mean needs a list of values or a range, not an interval.")
    for name in SEED_KEYS:
        if name in keys and name not in names:
            log.warning(
                "The search looks for the best %s. To average over it, add hydra.sweeper.mean_over=%s.", name, name
            )
    choices = grid_choices({key: swept[key] for name, key in sorted(keys.items()) if name in (*names, FOLD_KEY)})
    return {key: sorted(set(values), key=lambda value: (len(value), value)) for key, values in choices.items()}


def dimension(override: Override) -> Choice | Interval:
    """One dimension of the search space. Choices are sorted, so that their order does not change the study's id."""
    interval: Any = override.value()
    logarithmic = "log" in getattr(interval, "tags", ())
    if not override.is_interval_sweep():
        if logarithmic:
            example = "tag(log,int(interval(8,512)))"
            raise UsageError(f"{override.input_line}: `log` goes with an interval, as in {example}.")
        if (count := _count(override)) > MAX_RANGE:
            raise UsageError(
                f"{override.input_line}: this gives {count:,} values, and the limit in a search is {MAX_RANGE:,}. "
                "An interval has no limit: interval(0,1), or int(interval(0,9)) for whole numbers."
            )
        ordered = override.is_range_sweep()
        return Choice(sorted(set(override.sweep_string_iterator()), key=float if ordered else str), ordered)
    if not (0 if logarithmic else -float("inf")) < interval.start < interval.end < float("inf"):
        raise UsageError(f"{override.input_line}: give the lower end first{', and above 0' if logarithmic else ''}.")
    return Interval(interval.start, interval.end, logarithmic, whole=isinstance(interval.start, int))


def _count(override: Override) -> int:
    if override.is_interval_sweep():
        advice = "Add hydra/sweeper=search, or list values."
        raise UsageError(f"{override.input_line}: a grid cannot try all of an interval. {advice}")
    if override.is_range_sweep():
        span: Any = override.value()
        if not span.step or not math.isfinite(steps := (span.stop - span.start) / span.step):
            raise UsageError(f"{override.input_line}: this range never ends. Give finite ends and a step other than 0.")
        count = math.ceil(steps)
    else:
        count = len(list(override.sweep_string_iterator()))
    if count <= 0:
        raise UsageError(f"{override.input_line}: this gives no values to try.")
    return count
