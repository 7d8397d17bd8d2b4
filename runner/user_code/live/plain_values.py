"""Copies of plain values, which can be compared and hashed.

Plain are numbers, text, None, classes, functions, dtypes, and small containers of those.
"""

import abc
import argparse
import dataclasses
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from runner.user_code.live import bytecode

UNKNOWN = object()
"""Stands for a value that is absent, or not plain."""

_MAX_ITEMS = 1000
_SINGLE_VALUES = (type(None), type(...), bool, int, float, complex, str, bytes)


class _Definition(str):
    """A class, a function or a dtype, by its name."""


class _NumpyNumber(float):
    """It equals Python's number, but is no literal."""


def plain(value: Any) -> Any:
    """A copy whose `ascii` is the same in every process, or `UNKNOWN`."""
    try:
        return _copy(value, iter(range(_MAX_ITEMS)))
    except (TypeError, RecursionError):
        return UNKNOWN


def members(value: Any) -> dict[str, Any]:
    """Those of a dict, a class, a namespace or a dataclass. A metaclass may rewrite a class's, so they are left out."""
    kind = type(value)  # Unlike isinstance, this runs none of a proxy's code.
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, UNKNOWN) for field in dataclasses.fields(kind)}
    has_attributes = kind in (type, abc.ABCMeta) or issubclass(kind, SimpleNamespace | argparse.Namespace)
    found = vars(value) if has_attributes else value if kind is dict and len(value) <= _MAX_ITEMS else {}
    return {key: item for key, item in list(found.items()) if type(key) is str and not key.startswith("__")}


def keeps_arguments(kind: type) -> bool:
    """Whether a class only stores its arguments. A dataclass's generated `__init__` is in no file."""
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    is_generated = code is not None and code.co_filename.startswith("<") and not hasattr(kind, "__post_init__")
    return is_generated or kind in (dict, SimpleNamespace, argparse.Namespace)


def is_definition(value: Any) -> bool:
    kind = type(value)
    is_dtype = (kind.__name__, kind.__module__) == ("dtype", "torch")
    return is_dtype or issubclass(kind, type | FunctionType | BuiltinFunctionType)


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
    if kind.__module__ == "numpy" and kind.__name__.startswith(("float", "int", "uint")):
        return _NumpyNumber(value)
    if not is_definition(value):
        raise TypeError("not plain")
    if not callable(value):
        return _Definition(value)
    package = str(value.__module__).partition(".")[0]  # Libraries move their names.
    # No file's hash covers a script's own definition.
    functions = bytecode.functions_in({value.__name__: value}) if package == "__main__" else ()
    hashes = (bytecode.hash_code(function.__code__) for function in functions)
    return _Definition(" ".join([f"{package}.{value.__qualname__}", *hashes]))
