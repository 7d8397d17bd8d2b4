"""The constants of imported modules that a program has set to other values, as with `settings.WIDTH = 64`."""

import ast
import builtins
import contextlib
import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from runner.user_code.live.assignments import Assignments, place_of
from runner.user_code.live.plain_values import UNKNOWN, is_definition, keeps_arguments, members, plain
from runner.user_code.source_file import SourceFile

_ARITHMETIC = (ast.Constant, ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator)

_set_by_runs: dict[tuple[str, str], tuple[Any, Any]] = {}
"""By module and place, the value that a run left there, and the one before (unknown if it was not yet imported)."""


@dataclass(frozen=True)
class ModuleConstants:
    name: str
    module: ModuleType
    assigned: Assignments
    written_at_import: set[str]
    """The places that any of the run's files writes to while it is imported."""

    def changed(self) -> Iterator[tuple[str, Any, Any]]:
        """Each place that the program has set, with its value and the one that the file gives it."""
        for place, now, in_file in self._constants():
            value = _before_runs(self.name, place, now)
            is_other = value is not UNKNOWN and in_file is not UNKNOWN and value != in_file
            if is_other and (place in self.assigned.literals or not self._is_changed_by_code(place, in_file)):
                yield place, value, in_file

    def differing_copies(self, modules: Mapping[str, "ModuleConstants"]) -> Iterator[tuple[str, Any, Any, str]]:
        """Each name that `from` has copied out of one of these modules, and that is no longer equal to the original.

        It comes with its value, and with the original's value and dotted name.
        """
        for name, dotted in self.assigned.imported.items():
            with contextlib.suppress(ImportError, KeyError):  # It is a library's, or has been deleted.
                module, _, key = importlib.util.resolve_name(dotted, self.module.__package__).rpartition(".")
                original = modules[module]
                if vars(self.module)[name] is vars(original.module)[key]:
                    continue
                copy, now = self._steady_value(name), original._steady_value(key)
                if key in original.assigned.expressions and UNKNOWN not in (copy, now) and ascii(copy) != ascii(now):
                    yield name, copy, now, f"{module}.{key}"

    def patched(self, methods: Mapping[str, Iterable[str]]) -> Iterator[tuple[str, Any]]:
        """Each of the file's functions, classes and `methods` that the script has replaced with one of its own."""
        for name, own in methods.items():
            value = vars(self.module).get(name)
            inside = vars(value) if issubclass(type(value), type) else {}
            for place, found in (name, value), *((f"{name}.{method}", inside.get(method)) for method in own):
                is_scripts = issubclass(type(found), type | FunctionType) and found.__module__ == "__main__"
                if is_scripts and (before := _before_runs(self.name, place, plain(found))) is not UNKNOWN:
                    yield place, before

    def _steady_value(self, name: str) -> Any:
        """A global's plain value apart from what runs have set, or `UNKNOWN` if the code changes it by itself."""
        value = _before_runs(self.name, name, now := plain(vars(self.module).get(name, UNKNOWN)))
        if value is UNKNOWN:  # A run has imported the module, and the program has not set this since.
            text = self.assigned.expressions.get(name)
            value = plain(self._evaluate(ast.parse(text, mode="eval").body)) if text else now
        return UNKNOWN if self._is_changed_by_code(name, value) else value

    def _constants(self) -> Iterator[tuple[str, Any, Any]]:
        """Each place, with plain copies of its value now and of the one in the file."""
        scope = functools.cache(lambda owner: members(vars(self.module).get(owner)) if owner else vars(self.module))
        for place, expression in self.assigned.expressions.items():
            owner, _, key = place.rpartition(".")
            live = scope(owner).get(key, UNKNOWN)
            value = plain(live)
            if (starred := self._bound_by_star(place)) is not UNKNOWN:
                # The members of an object that is bound in this way count in the module that defines it.
                yield from [] if owner or live is starred else [(place, value, plain(starred))]
                continue
            if value is UNKNOWN and not members(live):
                continue
            if repr(value) == expression and (self.name, place) not in _set_by_runs:
                continue  # This is so for most constants, and spares them the parser.
            node = ast.parse(expression, mode="eval").body
            whole = plain(self._evaluate(node))
            is_comparable = value is not UNKNOWN and whole is not UNKNOWN and not self._is_changed_by_code(place, whole)
            if not is_comparable and not owner and (by_key := self._members_in_file(node, type(live))):
                found = members(live)
                for key, item in by_key.items():
                    yield f"{place}.{key}", plain(found.get(key, UNKNOWN)), plain(item)
            else:
                yield place, value, whole

    def _bound_by_star(self, place: str) -> Any:
        """What an `import *` has put in place of the global, as that of a local_settings.py does."""
        name = place.partition(".")[0]
        for dotted in reversed(self.assigned.later_stars.get(place, ())):
            with contextlib.suppress(ImportError, KeyError):  # That module is missing, or has no such name.
                found = vars(sys.modules[importlib.util.resolve_name(dotted, self.module.__package__)])
                if name in found.get("__all__", () if name.startswith("_") else found):
                    return found[name]
        return UNKNOWN

    def _is_changed_by_code(self, place: str, in_file: Any) -> bool:
        """The first value of such a place says nothing of what it holds once all is imported."""
        owner = place.rpartition(".")[0]
        rebindings = {place, owner, f"{owner}.*"} if owner else {place}
        is_mutable = isinstance(in_file, list | dict)
        return not rebindings.isdisjoint(self._writes) or (is_mutable and place in self._written_into)

    @functools.cached_property
    def _written_into(self) -> set[str]:
        """The places that hold one that is written to."""
        return {write[:at] for write in self._writes for at, letter in enumerate(write) if letter == "."}

    @functools.cached_property
    def _writes(self) -> set[str]:
        prefix = f"{self.name.rpartition('.')[2]}."  # Another module may write to `settings.SIZES`.
        return self.assigned.written | {place.removeprefix(prefix) for place in self.written_at_import}

    def _members_in_file(self, node: ast.expr, kind: type) -> dict[Any, Any]:
        """Those of a dict, or of an object that is made by calling its class. A `**` could override any of them."""
        match node:
            case ast.Dict(keys, values) if kind is dict and all(keys):
                items = zip(keys, values, strict=True)
                return {key.value: self._evaluate(value) for key, value in items if isinstance(key, ast.Constant)}
            case ast.Call(function, [], keywords) if self._evaluate(function) is kind and keeps_arguments(kind):
                fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
                given = {keyword.arg: self._evaluate(keyword.value) for keyword in keywords}
                return {} if None in given else {field.name: field.default for field in fields} | given
        return {}

    def _evaluate(self, node: ast.expr | None) -> Any:
        """The value of an expression, if it can be had without calling anything and is the same at any time."""
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):  # The file may have been edited since it ran.
            match node:
                case ast.Constant(value):
                    return value
                case ast.UnaryOp() | ast.BinOp() if all(isinstance(part, _ARITHMETIC) for part in ast.walk(node)):
                    return eval(compile(ast.Expression(node), "", "eval"), {})
                case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                    return {ast.List: list, ast.Tuple: tuple, ast.Set: set}[type(node)](map(self._evaluate, items))
                case ast.Dict(keys, values):
                    return dict(zip(map(self._evaluate, keys), map(self._evaluate, values), strict=True))
                case ast.Name() | ast.Attribute() if place_of(node) not in self.assigned.written:
                    return self._definition_at(place_of(node))
        return UNKNOWN

    def _definition_at(self, place: str) -> Any:
        name, *attributes = place.split(".")
        value = vars(self.module).get(name, vars(builtins).get(name, UNKNOWN))
        for attribute in attributes:
            value = vars(value).get(attribute, UNKNOWN) if issubclass(type(value), ModuleType | type) else UNKNOWN
        return value if is_definition(value) else UNKNOWN


@contextlib.contextmanager
def ignoring_writes_to_modules(
    files: Callable[[], Iterable[SourceFile]],
) -> Iterator[Callable[[Iterable[SourceFile]], None]]:
    """What a run itself stores in a module, such as a count of its steps, is no change to its code.

    Call the function that this yields with any further `files`, so that it notes their values in time.
    """
    imported, noted = set(sys.modules), set[str]()
    before: dict[tuple[str, str], Any] = {}

    def note_values(more: Iterable[SourceFile]) -> None:
        new = ({file.module for file in more} & imported) - noted
        before.update(_all_values(new))
        noted.update(new)

    note_values(files())
    try:
        yield note_values
    finally:
        modules = noted | ({file.module for file in files()} - imported)
        for place, value in _all_values(modules).items():
            if (earlier := before.get(place, UNKNOWN)) != value:
                _set_by_runs[place] = value, _before_runs(*place, earlier)


def _before_runs(module: str, place: str, value: Any) -> Any:
    """What this place held before the runs of this process wrote to it, unless the program has set it since."""
    left, before = _set_by_runs.get((module, place), (UNKNOWN, UNKNOWN))
    return before if value == left else value


def _all_values(modules: Iterable[str]) -> dict[tuple[str, str], Any]:
    found = {}
    for module in modules:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if name.startswith("__"):
                continue
            found[module, name] = plain(value)
            is_imported_class = issubclass(type(value), type) and value.__module__ != module
            for key, member in () if is_imported_class else members(value).items():
                place = f"{name}.{key}"
                if type(member) is not FunctionType or member.__qualname__ != place:  # A method is no constant.
                    found[module, place] = plain(member)
    return found
