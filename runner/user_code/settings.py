"""The constants of imported modules that a program has set to other values, as with `settings.WIDTH = 64`.

Only plain values count: numbers, text, None, classes, functions, dtypes and small containers of those. They may be a
module's globals, or the members of a class, a dict, a dataclass or a namespace there.
"""

import argparse
import ast
import builtins
import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from runner.user_code import bytecode
from runner.user_code.assignments import Assignments
from runner.user_code.source_file import SourceFile

log = logging.getLogger(__name__)

_MAX_ITEMS = 1000
_UNKNOWN = object()
_SINGLE_VALUES = (type(None), type(...), bool, int, float, complex, str, bytes)
_DEFINITIONS = (type, FunctionType, BuiltinFunctionType)
_ARITHMETIC = (ast.Constant, ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator)

_set_by_runs: dict[tuple[str, str], tuple[Any, Any]] = {}
"""By module and name, the value that a run left there, and the one before (unknown if it was not yet imported)."""


class _Definition(str):
    """A class, a function or a dtype, by its name."""


def changed_settings(module: ModuleType, file: SourceFile, assigned: Assignments) -> Iterator[tuple[str, Any]]:
    """Each name in the module that has another value than its file gives it, with that value."""
    evaluate = functools.partial(_evaluate, module=module, written_to=assigned.written_to)
    for name, expression in assigned.expressions.items():
        owner, _, key = name.rpartition(".")
        live = (_members(vars(module).get(owner)) if owner else vars(module)).get(key, _UNKNOWN)
        if (plain := _plain(live)) is _UNKNOWN and not _members(live):
            continue
        if repr(plain) == expression and (file.module, name) not in _set_by_runs:
            continue  # This is so for most names, and spares them the parser.
        node = ast.parse(expression, mode="eval").body
        for place, value, written in _written_values(name, live, node, evaluate):
            left, before = _set_by_runs.get((file.module, place), (_UNKNOWN, _UNKNOWN))
            value = before if (value := _plain(value)) == left else value
            is_own_change = place not in assigned.literals and not assigned.written_to.isdisjoint(place.split("."))
            # Other modules fill a registry that starts empty, as they are imported.
            if not is_own_change and value is not _UNKNOWN and written not in (value, _UNKNOWN, [], {}):
                log.info("%s.%s is %r in this process, and %r in %s.", file.module, place, value, written, file.label)
                yield place, value


@contextlib.contextmanager
def ignoring_writes_to_modules(files: Iterable[SourceFile]) -> Iterator[None]:
    """What a run itself stores in a module, such as a count of its steps, is no change to its code."""
    modules = [file.module for file in files]
    before = _all_values(modules)
    try:
        yield
    finally:
        for place, value in _all_values(modules).items():
            if (earlier := before.get(place, _UNKNOWN)) != value:
                left, first = _set_by_runs.get(place, (_UNKNOWN, _UNKNOWN))
                _set_by_runs[place] = value, (first if earlier == left else earlier)


def _all_values(modules: list[str]) -> dict[tuple[str, str], Any]:
    found = {}
    for module in modules:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if name.startswith("__"):
                continue
            found[module, name] = _plain(value)
            is_imported_class = issubclass(type(value), type) and value.__module__ != module
            for key, member in () if is_imported_class else _members(value).items():
                place = f"{name}.{key}"
                if type(member) is not FunctionType or member.__qualname__ != place:  # A method is no constant.
                    found[module, place] = _plain(member)
    return found


def _written_values(
    name: str, live: Any, node: ast.expr, evaluate: Callable[[ast.expr | None], Any]
) -> Iterator[tuple[str, Any, Any]]:
    """The name, the live value and the written value of a constant, or of each member of one at the top level."""
    written = None if "." in name else _written_members(node, type(live), evaluate)
    if written is None:
        yield name, live, _plain(evaluate(node))
    else:
        members = _members(live)
        yield from ((f"{name}.{key}", members[key], _plain(value)) for key, value in written.items() if key in members)


def _written_members(node: ast.expr, kind: type, evaluate: Callable[[ast.expr | None], Any]) -> dict[Any, Any] | None:
    """None unless the expression makes a dict, or calls `kind` itself. A `**` in it could override any member."""
    match node:
        case ast.Dict(keys, values) if kind is dict and all(keys):
            return {
                key.value: evaluate(v) for key, v in zip(keys, values, strict=True) if isinstance(key, ast.Constant)
            }
        case ast.Call(function, [], keywords) if evaluate(function) is kind and not hasattr(kind, "__post_init__"):
            fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
            given = {keyword.arg: evaluate(keyword.value) for keyword in keywords}
            return None if None in given else {field.name: field.default for field in fields} | given
    return None


def _evaluate(node: ast.expr | None, module: ModuleType, written_to: set[str]) -> Any:
    """The value of an expression, if it can be had without calling anything and is the same at any time."""
    evaluate = functools.partial(_evaluate, module=module, written_to=written_to)
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp() | ast.BinOp() if all(isinstance(part, _ARITHMETIC) for part in ast.walk(node)):
            with contextlib.suppress(Exception):  # The file may have been edited since it ran.
                return eval(compile(ast.Expression(node), "", "eval"), {})
        case ast.List(items):
            return list(map(evaluate, items))
        case ast.Tuple(items):
            return tuple(map(evaluate, items))
        case ast.Set(items):
            with contextlib.suppress(TypeError):
                return set(map(evaluate, items))
        case ast.Dict(keys, values):
            with contextlib.suppress(TypeError):
                return dict(zip(map(evaluate, keys), map(evaluate, values), strict=True))
        case ast.Name(name) if name not in written_to:
            return _if_definition(vars(module).get(name, getattr(builtins, name, _UNKNOWN)))
        case ast.Attribute(owner, name) if name not in written_to:
            return _if_definition(getattr(evaluate(owner), "__dict__", {}).get(name, _UNKNOWN))
    return _UNKNOWN


def _if_definition(value: Any) -> Any:
    return value if issubclass(type(value), (*_DEFINITIONS, ModuleType)) or _is_dtype(type(value)) else _UNKNOWN


def _is_dtype(kind: type) -> bool:
    return (kind.__name__, kind.__module__) == ("dtype", "torch")


def _members(value: Any) -> Mapping[str, Any]:
    kind = type(value)  # Unlike isinstance, this runs none of a proxy's code.
    if kind is dict:
        return {key: item for key, item in list(value.items()) if type(key) is str} if len(value) <= _MAX_ITEMS else {}
    if issubclass(kind, type | SimpleNamespace | argparse.Namespace):
        return {key: item for key, item in list(vars(value).items()) if not key.startswith("__")}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name: getattr(value, field.name, _UNKNOWN) for field in fields}


def _plain(value: Any) -> Any:
    """A copy whose `ascii` is the same in every process, or `_UNKNOWN`."""
    try:
        return _copy(value, iter(range(_MAX_ITEMS)))
    except (TypeError, RecursionError):
        return _UNKNOWN


def _copy(value: Any, budget: Iterator[int]) -> Any:
    kind = type(value)
    if next(budget, None) is None or (kind is int and value.bit_length() > _MAX_ITEMS):
        raise TypeError("too large")
    if kind in _SINGLE_VALUES:
        return value
    if kind in (list, tuple):
        return kind([_copy(item, budget) for item in value])
    if kind in (set, frozenset):
        return sorted([_copy(item, budget) for item in list(value)], key=ascii)
    if kind is dict:
        return {_copy(key, budget): _copy(item, budget) for key, item in list(value.items())}
    if _is_dtype(kind):
        return _Definition(value)
    if not issubclass(kind, _DEFINITIONS):
        raise TypeError("not plain")
    package = str(value.__module__).partition(".")[0]  # Libraries move their names.
    # No file's hash covers a script's own definition.
    functions = bytecode.functions_in({value.__name__: value}) if package == "__main__" else ()
    return _Definition(
        " ".join([f"{package}.{value.__qualname__}", *(bytecode.hash_code(f.__code__) for f in functions)])
    )
