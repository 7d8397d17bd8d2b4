"""The globals of a script or a notebook that differ at each start, such as a timestamp. Their values cannot count."""

import ast
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from runner.user_code.live.assignments import place_of
from runner.user_code.live.plain_values import UNKNOWN, keeps_arguments, members, plain

_CLOCK = re.compile(
    r"\b(time|time_ns|monotonic|perf_counter|now|utcnow|today|strftime|uuid[14]|getpid|mkdtemp|TemporaryDirectory"
    r"|SummaryWriter|tqdm|wandb\.init)\(|\b(default_rng|Random|RandomState)\(\)"
)
"""Calls whose value is another one in every process."""
_BAR_IN_COMPREHENSION = re.compile(r" in ([\w.]+\()*?[\w.]*tqdm\(")
"""A progress bar that is only looped over leaves nothing of itself in the result."""
_MAX_DEPTH = 5


class VolatileGlobals:
    def __init__(self, trees: Sequence[ast.Module]) -> None:
        """`trees` are the script, or the notebook's cells in order."""
        self._trees = trees

    def volatile_expression(self, name: str) -> ast.expr | None:
        """What was assigned to a global, if that depends on the clock or the like.

        A comprehension over a progress bar is the same at each start. It is still returned, because the ids of stored
        forks hash its code, and `steady_part` then gives its value.
        """
        expression = self.last_assigned.get(name)
        return expression if expression and self._is_volatile(expression, name, with_bars=True) else None

    def steady_part(self, name: str, value: Any, mentioned: Set[str]) -> Any:
        """The part of a global with a `volatile_expression` that is the same at each start, or None if none is known.

        Only the members whose names the run's code has `mentioned` count. One that it never reads may differ at each
        start without harm, as a Slurm job's id does.
        """
        expression = self.last_assigned[name]
        if not self._is_volatile(expression, name):
            return value  # It was only made under a progress bar.
        keys = {key for key, node in _arguments(expression) if self._is_volatile(node, name)}
        is_scripts_own = type(value).__module__ == "__main__"
        found = _given_members(value) or (getattr(value, "__dict__", {}) if is_scripts_own else {})
        if not keys or not keys <= found.keys():
            return None  # There is no telling where the timestamp has gone.
        stamps = [os.fspath(found[key]) if isinstance(found[key], os.PathLike) else str(found[key]) for key in keys]
        keeps_text = _is_built_as_written(expression, type(value))

        def is_steady(member: Any) -> bool:
            """Text may have been made from the timestamp, as the name of a run's folder is."""
            is_derived = (not keeps_text or any(stamp in text for stamp in stamps) for text in _texts(member))
            return plain(member) is not UNKNOWN and not any(is_derived)

        # A key that is set straight from the clock is skipped whatever its object, since `self.began = time()` may
        # be in this global's class. One that is only derived from the clock is skipped if it is set on this global.
        places = self._places_set_from_the_clock(name, keys)
        skipped = _keys_of(place for place, is_direct in places.items() if is_direct or place.startswith(f"{name}."))

        def select(group: dict[str, Any], keys: Set[str], depth: int) -> Iterator[tuple[str, Any]]:
            for key in sorted(keys - skipped):
                member = group[key]
                if (inner := not isinstance(member, type) and _given_members(member)) and depth < _MAX_DEPTH:
                    # Code that hands a nested group to a call, or names none of its keys, is taken to use them all.
                    used = set() if key in self._keys_passed_whole else inner.keys() & mentioned
                    yield key, dict(select(inner, used or inner.keys(), depth + 1))
                elif is_steady(member):
                    yield key, member

        return dict(select(found, found.keys() & mentioned, 0))

    def sets_from_the_clock(self, key: str) -> bool:
        """Whether any attribute or item of this name is given such a value, as in `CFG.log_file = f"{time()}.log"`."""
        return key in self._volatile_keys

    def _is_volatile(self, expression: ast.expr, owner: str, with_bars: bool = False, depth: int = 0) -> bool:
        """Whether it calls the clock, or reads a global that does. `owner` is the global that it is assigned to."""
        text = ast.unparse(expression)
        if _CLOCK.search(text if with_bars else _BAR_IN_COMPREHENSION.sub(" in (", text)):
            return True
        names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)} - {owner}
        return depth < _MAX_DEPTH and any(
            self._is_volatile(self.last_assigned[name], name, with_bars, depth + 1)
            for name in names & self.last_assigned.keys()
        )

    @functools.cached_property
    def _keys_passed_whole(self) -> set[str]:
        """The last key of each argument of any call, such as `conv` in `nn.Conv2d(**cfg["conv"])`."""
        calls = (node for tree in self._trees for node in ast.walk(tree) if isinstance(node, ast.Call))
        return _keys_of(place_of(argument) for call in calls for _, argument in _arguments(call))

    @functools.cached_property
    def _volatile_keys(self) -> set[str]:
        return _keys_of(self._places_set_from_the_clock())

    def _places_set_from_the_clock(self, owner: str = "", own_keys: Iterable[str] = ()) -> dict[str, bool]:
        """What any line, even in a function, sets from the clock (True) or from another of these places (False).

        Of the global `owner`, only the members `own_keys` are taken to come from the clock. Without an owner, the
        result decides which of a module's constants are not hashed. Stored runs depend on that choice, so only a
        plain `=` is followed then, and reading an item is not.
        """
        places = {f"{owner}.{key}": True for key in own_keys}
        kinds = (ast.Name, ast.Attribute, ast.Subscript) if owner else (ast.Name, ast.Attribute)
        for tree in self._trees:
            for targets, value in _writes(tree, in_any_form=bool(owner)):
                read = {place_of(node) for node in ast.walk(value) if isinstance(node, kinds)}
                if (is_direct := bool(_CLOCK.search(ast.unparse(value)))) or read & places.keys():
                    for place in targets - {owner}:
                        places[place] = is_direct or places.get(place, False)
        return places

    @functools.cached_property
    def last_assigned(self) -> dict[str, ast.expr]:
        """The expression that was last assigned to each name, at the top level or in an `if` or `with` there."""
        found: dict[str, ast.expr] = {}
        pending = [line for tree in reversed(self._trees) for line in reversed(tree.body)]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.If | ast.With):
                pending += reversed(node.body)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    found |= {target.id: node.value} if isinstance(target, ast.Name) else {}
        return found


def _writes(tree: ast.Module, in_any_form: bool) -> Iterator[tuple[set[str], ast.expr]]:
    """The places that each assignment writes to, and its value, in the order of the lines."""
    for node in sorted(ast.walk(tree), key=lambda node: getattr(node, "lineno", 0)):
        match node:
            case ast.Assign(targets, value):
                yield set(map(place_of, targets)), value
            case ast.AnnAssign(target, value=ast.expr() as value) | ast.AugAssign(target, value=value) if in_any_form:
                yield {place_of(target)}, value
            case ast.Call(ast.Attribute(updated, "update"), keywords=keywords) if in_any_form:
                yield from (({f"{place_of(updated)}.{keyword.arg}"}, keyword.value) for keyword in keywords)


def _keys_of(places: Iterable[str]) -> set[str]:
    return {place.rpartition(".")[2] for place in places if "." in place}


def _given_members(value: Any) -> dict[str, Any]:
    """The members, without a number or text that a dataclass has made by itself, since that may be an id or a time."""
    found = members(value)
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(type(value)) else ():
        if not field.init or (callable(field.default_factory) and isinstance(found[field.name], int | float | str)):
            del found[field.name]
    return found


def _is_built_as_written(expression: ast.expr, kind: type) -> bool:
    """Whether it is a dict, or a call of a class that only stores its arguments."""
    if isinstance(expression, ast.Call):
        return place_of(expression.func).rpartition(".")[2] == kind.__name__ and keeps_arguments(kind)
    return isinstance(expression, ast.Dict)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | set | frozenset | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)


def _arguments(expression: ast.expr) -> list[tuple[str, ast.expr]]:
    """The parts of a call or a dict. Those that give one member have its name, and the others an empty one."""
    parts: list[tuple[Any, ast.expr]] = []
    match expression:
        case ast.Call(function, arguments, keywords):
            called = ast.Call(function, [], [])
            parts = [*((None, node) for node in (called, *arguments)), *((item.arg, item.value) for item in keywords)]
        case ast.Dict(keys, values):
            parts = [(getattr(key, "value", None), node) for key, node in zip(keys, values, strict=True)]
    return [(key if isinstance(key, str) else "", node) for key, node in parts]
