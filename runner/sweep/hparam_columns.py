"""Chooses the leaderboard's hyperparameter columns: the few config keys that tell the runs apart."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from runner.objects.nodes import without_bookkeeping
from runner.overrides import override_key
from runner.rundir.identity import ABSENT, canonical
from runner.sweep.entries import Entry

_VAGUE_NAMES = ("_target_", "type", "kind", "name")


def hparam_columns(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each run, its value in each column: the groups whose option differs, then the other keys that differ.

    A resolved config no longer shows its interpolations. So a key that nobody set on a command line gets no column if
    the groups' options determine it, or if the columns so far determine it and it copies one of them.
    """
    runs = [entry for entry in entries if entry.hparams]
    columns: dict[str, list[Any]] = {}
    for group in _keys(run.choices for run in runs):
        if len({str(run.choices[group]) for run in runs if group in run.choices}) > 1:
            columns[group] = [run.choices.get(group, ABSENT) for run in runs]
    options = [tuple(str(column[index]) for column in columns.values()) for index in range(len(runs))]
    overridden = {override_key(override) for run in runs for override in run.overrides or ()}
    hparams = [without_bookkeeping(run.hparams) for run in runs]
    values = {key: [row.get(key, ABSENT) for row in hparams] for key in _keys(hparams)}
    rows = options
    for key in sorted(values, key=lambda key: (key not in overridden, _has_lists(values[key]), key.count("."), key)):
        normalized = _canonical_values(values[key], key)
        if len(set(normalized)) < 2:
            continue
        if key not in overridden:
            if determines(options, normalized):
                continue
            if determines(rows, normalized) and _copies_a_column(values[key], columns.values(), options):
                continue
        columns[key] = values[key]
        rows = [(*row, value) for row, value in zip(rows, normalized, strict=True)]
    cells = {id(run): {key: column[index] for key, column in columns.items()} for index, run in enumerate(runs)}
    return [cells.get(id(entry), dict.fromkeys(columns, ABSENT)) for entry in entries]


def short_keys(keys: Sequence[str]) -> dict[str, str]:
    """Each dotted key by the shortest end that no other has, such as `lr` for `optimizer.lr`."""

    def shorten(key: str) -> str:
        parts = key.split(".")
        for start in range(len(parts) - 1 - (parts[-1] in _VAGUE_NAMES or parts[-1].isdecimal()), 0, -1):
            end = ".".join(parts[start:])
            if not any(f".{other}".endswith(f".{end}") for other in keys if other != key):
                return end
        return key

    return {key: shorten(key) for key in keys}


def _keys(mappings: Iterable[dict[str, Any]]) -> list[str]:
    return list({key: None for mapping in mappings for key in mapping})


def _has_lists(column: list[Any]) -> bool:
    return any(isinstance(value, list) for value in column)


def _canonical_values(column: list[Any], key: str) -> list[str]:
    """Each value as canonical text. That is slow, so it is computed once for each distinct value."""
    texts = list(map(repr, column))
    by_repr = {text: canonical(value, key) for text, value in dict(zip(texts, column, strict=True)).items()}
    return [by_repr[text] for text in texts]


def determines(causes: Sequence[Hashable], effects: Sequence[Hashable]) -> bool:
    return len(set(zip(causes, effects, strict=True))) == len(set(causes))


def _copies_a_column(column: list[Any], sources: Iterable[list[Any]], options: Sequence[Hashable]) -> bool:
    """Whether, among the runs of each option, the column is constant or contains the value of a varying source."""
    sources = list(sources)
    members = {option: [i for i, other in enumerate(options) if other == option] for option in set(options)}

    def varies(values: list[Any], indices: list[int]) -> bool:
        return any(values[index] != values[indices[0]] for index in indices)

    return all(
        any(varies(source, indices) and all(_contains(column[i], source[i]) for i in indices) for source in sources)
        for indices in members.values()
        if varies(column, indices)
    )


def _contains(value: Any, part: Any) -> bool:
    if value == part and isinstance(value, bool) == isinstance(part, bool):  # To Python, False and True are 0 and 1.
        return True
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_contains(item, part) for item in inner)
