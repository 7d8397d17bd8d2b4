"""What a class, a function, a generator or an array is made of, as far as its hash goes."""

import contextlib
import dataclasses
import enum
import hashlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any


def class_parts(cls: type) -> Iterator[Any]:
    yield from (cls.__name__, cls.__bases__)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        yield field.name, field.default_factory if callable(field.default_factory) else None
    for name, member in sorted(vars(cls).items()):
        code = getattr(getattr(member, "__func__", member), "__code__", None)
        # Python adds methods and attributes of its own to a class, and other ones in each version.
        is_written = code and f"{cls.__name__}." in code.co_qualname and not name.startswith("__annotate")
        is_special = name.startswith("_") and (name.endswith("_") or name == "_abc_impl")
        is_slot = inspect.isdatadescriptor(member) and not isinstance(member, property)
        if is_written or not (is_special or is_slot):
            yield name, member


def bound_values(function: FunctionType) -> list[Any]:
    """A function's defaults, and the variables of its closure."""
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in sorted(cells):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values.append((name, cells[name].cell_contents))
    return values


def generator_state(value: Any) -> Any:
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    getter = getattr(value, "get_state", None) or getattr(value, "getstate", None)
    return getter() if getter else None


def array_parts(value: Any) -> list[Any]:
    """The content of a NumPy array, a tensor or a data frame."""
    import numpy as np

    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    array = np.asarray(value)
    if isinstance(value, np.memmap):
        return [array.shape, str(array.dtype)]  # It can be larger than the memory.
    flat = array.ravel()
    content = flat.tolist() if array.dtype.hasobject else hashlib.sha256(flat.view(np.uint8).data).hexdigest()
    return [array.shape, str(array.dtype), content]


def own_name(value: Any) -> str:
    """That of an enum's member, a class or a function. Lambdas and closures share theirs, and so have none."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name}"
    is_named = isinstance(value, type | FunctionType) and "<" not in value.__qualname__
    return f"{value.__module__}.{value.__qualname__}" if is_named else ""


def has_stable_repr(value: Any) -> bool:
    return isinstance(value, int | float | str | bytes) or (
        isinstance(value, tuple) and all(map(has_stable_repr, value))
    )
