"""Converts config values to the types that torch's constructors are annotated with. An error names the config key."""

import functools
import math
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Union, get_args, get_origin

import torch

from runner.errors import UsageError, suggest
from runner.imports import parameters
from runner.typed import check

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def convert_arguments(function: Callable[..., Any], arguments: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Convert between ints and floats, and lists to tuples or tensors, as the function's annotations ask."""
    declared = parameters(function) or {}
    converted = dict(arguments)
    for key, value in arguments.items():
        if key not in declared or isinstance(value, Mapping) or (value is None and declared[key].default is None):
            continue
        annotation, default = declared[key].annotation, declared[key].default
        if annotation is declared[key].empty and type(default) in (bool, float) and value is not None:
            annotation = type(default)
        if key == "device":
            raise UsageError(f"{where}.device: run.device chooses the device of the whole model. Leave this out.")
        if key == "dtype":
            converted[key] = to_dtype(value, f"{where}.dtype")
        elif wants_tensor(annotation):
            converted[key] = to_tensor(value, f"{where}.{key}")
        elif key == "lr" or value not in (math.inf, -math.inf):  # A bound, a fill value or a norm may be infinite.
            value = check(_config_type(annotation), value, f"{where}.{key}")
            converted[key] = tuple(value) if isinstance(value, list) else value
    return converted


def to_dtype(name: Any, where: str) -> torch.dtype:
    found = DTYPES.get(str(name).removeprefix("torch."))
    if found is None:
        raise UsageError(f"{where}: there is no dtype {name!r}. {suggest(name, DTYPES)}")
    return found


def wants_tensor(annotation: Any) -> bool:
    return annotation in (torch.Tensor, torch.Tensor | None)


def to_tensor(value: Any, where: str) -> torch.Tensor:
    try:
        return torch.tensor(value, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{where}: expected a number or a list of numbers, but got {value!r}.") from error


def _config_type(annotation: Any) -> Any:
    """The closest type to `annotation` that a config value can have, or Any if there is no clear one."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal or annotation in (int, float, bool, str, types.NoneType):
        return annotation
    if origin not in (Union, types.UnionType, tuple, list, Sequence):
        return Any
    kinds = [_config_type(arg) for arg in inner if arg not in (torch.Tensor, ...)]
    kind = Any if not kinds or Any in kinds else functools.reduce(operator.or_, kinds)
    return kind if origin in (Union, types.UnionType) else list[kind]  # type: ignore[valid-type]
