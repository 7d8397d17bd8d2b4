"""The globals of a script or a notebook that differ at each start, such as a timestamp. Their values cannot count."""

import ast
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from runner.user_code.live.assignments import place_of
from runner.user_code.live.plain_values import UNKNOWN, members, plain

_CLOCK = re.compile(
    r"\b(time|time_ns|monotonic|perf_counter|now|utcnow|today|strftime|uuid[14]|getpid|mkdtemp|TemporaryDirectory"
    r"|SummaryWriter|tqdm|wandb\.init)\(|\b(default_rng|Random|RandomState)\(\)"
)
"""Calls whose value is another one in every process."""
_LOOP_OVER_BAR = re.compile(r"( in (?:[\w.]+\()*?[\w.]*)tqdm\(")
_MAX_DEPTH = 5


class VolatileGlobals:
    def __init__(self, trees: Sequence[ast.Module]) -> None:
        """`trees` are the script, or the notebook's cells in order."""
        self._trees = trees

    def assignment(self, name: str) -> ast.expr | None:
        """What was assigned to a global, if that depends on the clock or the like."""
        expression = self._in_loops.get(name) or self.assignments.get(name)
        return expression if expression and self._is_volatile(expression, name, bars_count=True) else None

    def steady_part(self, name: str, value: Any) -> Any:
        """What recurs of a global that has an `assignment`, although the script may change it. None if nothing does."""
        expression = self.assignment(name)
        assert expression
        if not self._is_volatile(expression, name):
            return value  # It was only made under a progress bar.
        keys = {key for key, node in _arguments(expression) if self._is_volatile(node, name)}
        if not keys or "" in keys:
            return None
        is_scripts_own = type(value).__module__ == "__main__"
        found = members(value) or (getattr(value, "__dict__", {}) if is_scripts_own else {})
        stamps = [os.fspath(stamp) if isinstance(stamp := found.get(key), os.PathLike) else str(stamp) for key in keys]
        return dict(self._steady_members({key: found[key] for key in found if key not in keys}, stamps, 0)) or None

    def sets_from_the_clock(self, key: str) -> bool:
        """Whether any attribute or item of this name is given such a value, as in `CFG.log_file = f"{time()}.log"`."""
        return key in self._volatile_keys

    def _steady_members(self, found: dict[str, Any], stamps: list[str], depth: int) -> Iterator[tuple[str, Any]]:
        """A member that holds a timestamp's text was made from it, as a run's folder may be."""
        for key, member in sorted(found.items()):
            if self.sets_from_the_clock(key):
                continue
            if (inner := not isinstance(member, type) and members(member)) and depth < _MAX_DEPTH:
                yield key, dict(self._steady_members(inner, stamps, depth + 1))
            elif plain(member) is not UNKNOWN and not any(stamp in str(member) for stamp in stamps):
                yield key, member

    def _is_volatile(self, expression: ast.expr, owner: str, bars_count: bool = False, depth: int = 0) -> bool:
        """With `bars_count`, so is a loop over a progress bar. The ids of stored forks depend on that."""
        if _calls_the_clock(expression, bars_count):
            return True
        others = ((name, self._in_loops.get(name) or self.assignments.get(name)) for name in _names(expression))
        return depth < _MAX_DEPTH and any(
            other and name != owner and self._is_volatile(other, name, bars_count, depth + 1) for name, other in others
        )

    @functools.cached_property
    def _volatile_keys(self) -> set[str]:
        places: set[str] = set()
        for tree in self._trees:
            lines = (node for node in ast.walk(tree) if isinstance(node, ast.Assign))
            for line in sorted(lines, key=lambda node: node.lineno):
                read = {place_of(node) for node in ast.walk(line.value) if isinstance(node, ast.Name | ast.Attribute)}
                if read & places or _CLOCK.search(ast.unparse(line.value)):
                    places.update(map(place_of, line.targets))
        return {place.rpartition(".")[2] for place in places if "." in place}

    @functools.cached_property
    def assignments(self) -> dict[str, ast.expr]:
        """The expression that was last assigned to each name, outside functions, classes and loops."""
        return {name: value for name, value, is_in_loop in self._all_assignments() if not is_in_loop}

    @functools.cached_property
    def _in_loops(self) -> dict[str, ast.expr]:
        """The names that were last assigned in a loop, and there from the clock or from another of these."""
        found: dict[str, ast.expr] = {}
        for name, value, is_in_loop in self._all_assignments():
            if is_in_loop and (_calls_the_clock(value) or _names(value) & found.keys() - {name}):
                found[name] = value
            else:
                found.pop(name, None)
        return found

    def _all_assignments(self) -> Iterator[tuple[str, ast.expr, bool]]:
        pending = [(line, False) for tree in reversed(self._trees) for line in reversed(tree.body)]
        while pending:
            node, is_in_loop = pending.pop()
            if isinstance(node, ast.If | ast.With | ast.For):
                pending += [(line, is_in_loop or isinstance(node, ast.For)) for line in reversed(node.body)]
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        yield target.id, node.value, is_in_loop


def _calls_the_clock(expression: ast.expr, bars_count: bool = False) -> bool:
    text = ast.unparse(expression)
    return bool(_CLOCK.search(text if bars_count else _LOOP_OVER_BAR.sub(r"\1bar(", text)))


def _names(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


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
