"""Hashes of the definitions in `__main__` (a script or a notebook) that a run uses.

They are taken from the live objects, since a notebook has no file, and a script's other lines have no part in the run.
"""

import argparse
import ast
import contextlib
import enum
import functools
import hashlib
import inspect
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from runner.user_code.discovery import ModuleLocator
from runner.user_code.live.bytecode import globals_read, modules_imported, names_mentioned
from runner.user_code.live.imported_modules import stale_code_hashes
from runner.user_code.live.main_source import MainSource, relative_imports
from runner.user_code.live.value_parts import (
    array_parts,
    bound_values,
    class_parts,
    generator_state,
    has_stable_repr,
    own_name,
)
from runner.user_code.syntax import hash_tree

DETAILS = " (in detail)"
"""The ending of the names of the third pass's hashes. A stored run that lacks one of these has not changed."""

_MAX_DEPTH = 40
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    enum.Enum: ("value",),
}

_before_runs: dict[tuple[str, str], str] = {}
"""By a global's name and the hash that a run left it with, its hash before that run."""


class MainDefinitions:
    """The globals that `names` lead to. One that is a class or a function leads to those that its code reads.

    What stored runs have recorded must keep its hash, so what earlier releases did not hash has further passes. The
    first pass gives `hashes`, which are in the ids of forks. The second gives the *extras* and the third the
    *details*. These are only compared with a run's record, and a record that lacks a detail counts as unchanged.
    """

    def __init__(self, names: Iterable[str], locator: ModuleLocator) -> None:
        self._locator = locator
        self._main = vars(sys.modules["__main__"])
        self.globals = dict(self._main)
        """A function from %run has globals of its own, which take the place of the notebook's here."""
        self.source = MainSource(self.globals)
        self.modules: set[str] = set()
        """The other modules that these definitions use, among which may be the user's."""
        self._relative_modules: set[str] = set()
        """Those that they import by relative names. These count among `more_modules`, which are in no fork's id."""
        self._pending, self._done = list(names), set[str]()
        self._scopes = dict.fromkeys(self._pending, self._main)
        """By name, the globals that it is taken from. The first function that reads a name decides."""
        self._extras: dict[str, list[Any]] = {}
        """By global, the `_extra_parts` of all that it holds. The first pass sets them aside for the second."""
        self._details: dict[str, list[Any]] = {}
        """Likewise the `_detail_parts`, which wait for the third pass."""
        self._volatile: list[str] = []
        self._mentioned: set[str] = set()
        """The attributes and strings in the functions so far, by which they may read a volatile global's members."""
        self._pass = 1
        self.hashes = dict(self._hash_pending())

        self._pass, first_modules = 2, set(self.modules)
        self.extra_hashes = {name: self._hash(name, parts) for name, parts in self._extras.items()}
        self.extra_hashes |= dict(self._hash_pending())

        self._pass = 3
        for name, parts in self._details.items():
            self.extra_hashes[name + DETAILS] = self._hash(name + DETAILS, parts)
        self.extra_hashes |= dict(self._hash_pending(DETAILS))
        for name in self._volatile:  # This comes last, when all the code has been seen. The list may still grow.
            if (steady := self.source.volatile.steady_part(name, self.globals[name], self._mentioned)) is not None:
                self.extra_hashes[name + DETAILS] = self._hash(name + DETAILS, steady)
                self.extra_hashes |= dict(self._hash_pending(DETAILS))
        self.modules, self.more_modules = first_modules, (self.modules | self._relative_modules) - first_modules

    def _hash_pending(self, suffix: str = "") -> Iterator[tuple[str, str]]:
        while self._pending:
            name = self._pending.pop()
            head, _, attribute = name.partition(".")
            if name not in self._done and head in self.globals:
                self._done.add(name)
                value = getattr(self.globals[head], attribute, None) if attribute else self.globals[head]
                is_assigned_here = self._scopes.get(head, self._main) is self._main
                if is_assigned_here and (expression := self.source.volatile.volatile_expression(name)):
                    value = hash_tree(expression)
                    self._pending += self._names_in(expression)
                    self._volatile.append(name)
                yield name + suffix, self._hash(name + suffix, value)

    def _hash(self, name: str, value: Any) -> str:
        self._current_name = name
        self._seen: dict[int, tuple[int, Any]] = {}
        found = hashlib.sha256(" ".join(self._tokens(value, 0)).encode()).hexdigest()
        return _before_runs.get((name, found), found)

    def _tokens(self, value: Any, depth: int) -> Iterator[str]:
        if value is None or isinstance(value, int | float | complex | str | bytes | range | os.PathLike):
            yield ascii(value)
            yield from self._extra_tokens(value, depth) if isinstance(value, enum.Enum) else ()
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            yield f"module {value.__name__}"
        elif id(value) in self._seen and not isinstance(value, tuple):
            yield f"again {self._seen[id(value)][0]}"
        elif depth < _MAX_DEPTH:
            if not isinstance(value, tuple):  # Whether equal tuples are one object is up to the compiler.
                self._seen[id(value)] = len(self._seen), value  # Holding the value keeps its id from being reused.
            try:
                parts = list(self._parts(value))
            except Exception:  # Looking at an object runs its code, and a sparse tensor, for one, is no array.
                parts = [type(value).__name__]
            yield "("
            for part in parts:
                yield from self._tokens(part, depth + 1)
            yield from self._extra_tokens(value, depth)
            yield ")"

    def _extra_tokens(self, value: Any, depth: int) -> Iterator[str]:
        later = (2, self._extras, self._extra_parts), (3, self._details, self._detail_parts)
        for number, set_aside, find_parts in later:
            if (parts := find_parts(value)) and self._pass < number:
                set_aside.setdefault(self._current_name, []).append(parts)
            elif parts:
                yield from self._tokens(parts, depth + 1)

    def _parts(self, value: Any) -> Iterable[Any]:
        """What a value is made of."""
        if isinstance(value, FunctionType) and self._is_of_main(value):
            return self._function_parts(value)
        if isinstance(value, type) and value.__module__ == "__main__":
            return class_parts(value)
        for kind, attributes in _WRAPPERS.items():
            if isinstance(value, kind):
                return [getattr(value, attribute) for attribute in attributes]
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(item if isinstance(item, str) else ascii(item) for item in value if has_stable_repr(item))
        if isinstance(value, Mapping) and value is not os.environ:
            return itertools.chain.from_iterable(list(value.items()))
        if isinstance(name := getattr(value, "__name__", None), str) and callable(value):
            module = str(getattr(value, "__module__", None))
            self.modules.add(module)
            parts = [module.partition(".")[0], name, getattr(value, "__wrapped__", None)]  # Libraries move their names.
            if isinstance(value, type | FunctionType) and self._locator.find(module):
                # The user's module is hashed as a file, but that does not cover what a closure was given.
                parts += filter(
                    None, [stale_code_hashes(value), isinstance(value, FunctionType) and bound_values(value)]
                )
            return parts
        libraries = {base.__module__.partition(".")[0] for base in type(value).__mro__}
        if libraries & {"numpy", "torch", "pandas"} and hasattr(value, "__array__"):
            return array_parts(value)
        return [type(value), self._state(value)]

    def _extra_parts(self, value: Any) -> list[Any]:
        """What `_parts` leaves out: a set's objects, and the class and slots of a user's enum, container or object."""
        kind = type(value)
        if kind in (set, frozenset):
            # A set's order differs between processes, so only members that have a name of their own can be sorted.
            return sorted((item for item in value if own_name(item)), key=own_name)
        if kind.__module__ != "__main__" and not self._locator.find(str(kind.__module__)):
            return []
        members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        slots = sorted(name for name, member in members if inspect.ismemberdescriptor(member))
        if slots or isinstance(value, enum.Enum | list | tuple | Mapping):
            return [kind, *(getattr(value, name, None) for name in slots)]
        return []

    def _detail_parts(self, value: Any) -> list[Any]:
        """A class's special methods that are wrapped or were assigned, a vectorized function, or a table's header."""
        kind = type(value)
        if issubclass(kind, type) and value.__module__ == "__main__":
            taken = {part[0] for part in class_parts(value) if isinstance(part, tuple) and part}
            others = ((name, member) for name, member in sorted(vars(value).items()) if name not in taken)
            return [(name, member) for name, member in others if self._is_written_here(member)]
        match str(kind.__module__).partition(".")[0], kind.__name__:
            case "numpy", "vectorize":
                return [value.pyfunc]
            case "pandas", "DataFrame":
                return list(map(str, value.columns))
        return []

    def _is_of_main(self, function: FunctionType) -> bool:
        """IPython's %run executes a file with globals of its own, drops their `__name__`, and copies them here."""
        scope = function.__globals__
        was_run = "__file__" in scope and scope.get("__name__", function.__module__) == "__main__"
        return scope is self._main or was_run

    def _is_written_here(self, member: Any) -> bool:
        """A method that `dataclass` or Python itself has made has no source."""
        function = inspect.unwrap(member) if inspect.isroutine(member) else None
        if not isinstance(function, FunctionType) or not self._is_of_main(function):
            return False
        return bool(self.source.function_nodes(function.__code__))

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield from self.source.function_hashes(code)
        yield from bound_values(function)
        self.modules.update(modules_imported(code))
        self._mentioned.update(names_mentioned(code))
        for node in self.source.function_nodes(code):
            self._relative_modules.update(relative_imports(node, self.globals.get("__package__")))
            for decorator in getattr(node, "decorator_list", ()):
                self._pending += self._names_in(decorator)
        scope = function.__globals__
        for name, attribute in globals_read(code):
            if name in scope and name not in self._scopes:
                self._scopes[name], self.globals[name] = scope, scope[name]
            if name not in scope or scope[name] is self.globals.get(name):
                self._pending.append(self._used_part(name, attribute))
            else:  # Two files, or a file and the notebook, use this name for different things.
                yield name, scope[name]

    def _names_in(self, expression: ast.expr) -> list[str]:
        code = compile(ast.Expression(expression), "", "eval", dont_inherit=True)
        return [self._used_part(name, attribute) for name, attribute in globals_read(code)]

    def _used_part(self, name: str, attribute: str | None) -> str:
        """Of a script's parsed arguments, only those count that its code reads."""
        value = self.globals.get(name)
        if isinstance(value, ModuleType) and attribute:
            self.modules.add(f"{value.__name__}.{attribute}")
        is_option = isinstance(value, argparse.Namespace | SimpleNamespace) and attribute in vars(value)
        return f"{name}.{attribute}" if is_option else name

    def _state(self, value: Any) -> Any:
        module = type(value).__module__
        if module.startswith(("random", "numpy.random", "torch")) and (state := generator_state(value)) is not None:
            return state
        if (attributes := getattr(value, "__dict__", None)) is None:  # Such as a dtype, a date or a pattern.
            return None if "0x" in (text := repr(value)) else text
        if module == "__main__" or isinstance(value, argparse.Namespace | SimpleNamespace):
            return attributes
        if module.partition(".")[0] in sys.stdlib_module_names:
            return None  # An open file or a logger is no part of what is computed.
        if self._locator.find(module):
            return attributes
        # These are the settings of a transform, the tensors of a dataset, or the layers and weights of a module.
        private = ("_modules", "_parameters", "_buffers")
        return {name: part for name, part in attributes.items() if not name.startswith("_") or name in private}


@contextlib.contextmanager
def ignoring_writes_to_main(names: list[str]) -> Iterator[None]:
    """What a run does to a global, such as appending its losses to a list, is not an edit."""

    def hashes() -> dict[tuple[int, str], str]:
        found = MainDefinitions(names, ModuleLocator()) if names else None
        groups = (found.hashes, found.extra_hashes) if found else ()
        return {(number, name): value for number, group in enumerate(groups) for name, value in group.items()}

    before = hashes()
    try:
        yield
    finally:
        for key, after in hashes().items():
            if before.get(key, after) != after:
                _before_runs[key[1], after] = before[key]
