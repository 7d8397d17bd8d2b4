"""Parsing plain config values into dataclasses by their annotations, with errors that name the key."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from runner.errors import UsageError, did_you_mean, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition on a value, for use in `Annotated`. `text` completes "must be …"."""

    text: str
    holds: Callable[[Any], bool]


@dataclasses.dataclass(frozen=True)
class ParsedBy:
    """For use in `Annotated`: `function` takes the raw value, checks it, and returns the annotated type."""

    function: Callable[[Any], Any]


NOT_NEGATIVE = Rule("at least 0", lambda value: value >= 0)
BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)

Count = Annotated[int, Rule("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, NOT_NEGATIVE]
Positive = Annotated[float, Rule("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, NOT_NEGATIVE]
Fraction = Annotated[float, BELOW_ONE]

NO_KEY = "no_key"
"""In a field's metadata, this says that the config has no key for it."""

_WORDS = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    list: "a list such as [a,b]",
    dict: "a mapping",
    types.NoneType: "null",
}


def parse(cls: type[T], raw: Any, where: str) -> T:
    """Build the dataclass `cls` from a mapping. `where` is the mapping's config key, or "" at the top."""
    return cast(T, check(cls, raw, where))


def check(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind` wants it."""
    if get_origin(kind) is Annotated and isinstance(parser := get_args(kind)[1], ParsedBy):
        return parser.function(value)
    if not _fits(kind, value):
        choices = [name for option in _options(kind) if get_origin(option) is Literal for name in get_args(option)]
        hint = did_you_mean(value, choices) if isinstance(value, str) else ""
        raise UsageError(f"{where}: expected {_describe(kind)}, but got {value!r}. {hint}".rstrip())
    kind = next(option for option in _options(kind) if _fits(option, value))
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        value = check(inner[0], value, where)
        for rule in inner[1:]:
            if not rule.holds(value):
                raise UsageError(f"{where}: must be {rule.text}, but is {value!r}.")
        return value
    if origin is list:
        return [check(inner[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {check(inner[0], key, where): check(inner[1], item, f"{where}.{key}") for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        return _build(kind, value, f"{where}." if where else "")
    return kind(value) if kind in (int, float) else value


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def _build(cls: Any, raw: Mapping[str, Any], prefix: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init and NO_KEY not in field.metadata}
    for key in raw:
        if key not in fields:
            raise UsageError(f"{prefix}{key}: there is no such key. {suggest(key, fields)}")
    for name, field in fields.items():
        if name not in raw and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{prefix}{name}: this key needs a value.")
    return cls(**{key: check(_hints(cls)[key], raw[key], prefix + key) for key in fields if key in raw})


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def _fits(kind: Any, value: Any) -> bool:
    """Whether the value has the right outer type. Its items and its rules are checked later."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return any(_fits(option, value) for option in inner)
    if origin is Annotated:
        return _fits(inner[0], value)
    if origin is Literal:
        return any(type(value) is type(option) and value == option for option in inner)
    if kind in (int, float):
        # 3.0 passes as 3, because the two have one run id.
        is_finite_float = type(value) is float and math.isfinite(value)
        return type(value) is int or (is_finite_float and (kind is float or value % 1 == 0))
    if dataclasses.is_dataclass(kind):
        return isinstance(value, Mapping)
    return kind is Any or isinstance(value, origin or kind)


def _describe(kind: Any) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_describe, inner)))
    if origin is Annotated:
        return _describe(inner[0])
    if origin is Literal:
        return " or ".join(map(str, inner))
    return _WORDS.get(origin or kind, "a mapping")
