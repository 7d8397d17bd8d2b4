"""The few columns that tell some runs apart, out of the many keys in which their resolved configs differ."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from runner.rundir.identity import ABSENT, canonical, override_key
from runner.sweep.entries import Entry


def varied(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each run, its value in each column: the groups whose option differs, then the keys that differ besides.

    A resolved config no longer shows its interpolations. So a key counts as following others when nobody set it on a
    command line, the columns so far determine it, and it repeats the value of one of them.
    """
    runs = [entry for entry in entries if entry.settings]
    columns: dict[str, list[Any]] = {}
    for group in _keys(run.choices for run in runs):
        if len({str(run.choices[group]) for run in runs if group in run.choices}) > 1:
            columns[group] = [run.choices.get(group, ABSENT) for run in runs]
    options = [tuple(str(column[index]) for column in columns.values()) for index in range(len(runs))]
    named = {override_key(each) for run in runs for each in run.overrides or ()}
    values = {key: [run.settings.get(key, ABSENT) for run in runs] for key in _keys(run.settings for run in runs)}
    rows = options
    for key in sorted(values, key=lambda key: (key not in named, _has_lists(values[key]), key.count("."), key)):
        spelt = _spellings(values[key], key)
        if len(set(spelt)) < 2:
            continue
        if key not in named:
            comes_with_option = _determines(options, spelt)
            if comes_with_option or (_determines(rows, spelt) and _echoes(values[key], columns.values(), options)):
                continue
        columns[key] = values[key]
        rows = [(*row, each) for row, each in zip(rows, spelt, strict=True)]
    cells = {id(run): {key: column[index] for key, column in columns.items()} for index, run in enumerate(runs)}
    return [cells.get(id(entry), dict.fromkeys(columns, ABSENT)) for entry in entries]


def _keys(mappings: Iterable[dict[str, Any]]) -> list[str]:
    return list({key: None for mapping in mappings for key in mapping})


def _has_lists(column: list[Any]) -> bool:
    return any(isinstance(value, list) for value in column)


def _spellings(column: list[Any], key: str) -> list[str]:
    """Each value's canonical spelling, worked out once for each distinct value."""
    texts = list(map(repr, column))
    spelt = {text: canonical(value, key) for text, value in dict(zip(texts, column, strict=True)).items()}
    return [spelt[text] for text in texts]


def _determines(causes: Sequence[Hashable], effects: Sequence[Hashable]) -> bool:
    return len(set(zip(causes, effects, strict=True))) == len(set(causes))


def _echoes(column: list[Any], leaders: Iterable[list[Any]], options: Sequence[Hashable]) -> bool:
    """Whether, among the runs of each option, the column is constant or holds the value of one leader that varies."""
    leaders = list(leaders)
    members: dict[Hashable, list[int]] = {}
    for index, option in enumerate(options):
        members.setdefault(option, []).append(index)

    def varies(values: list[Any], among: list[int]) -> bool:
        return any(values[index] != values[among[0]] for index in among)

    return all(
        any(varies(leader, among) and all(_holds(column[i], leader[i]) for i in among) for leader in leaders)
        for among in members.values()
        if varies(column, among)
    )


def _holds(value: Any, part: Any) -> bool:
    if value == part:
        return True
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_holds(each, part) for each in inner)
