"""What all specs share: they are plain data of limited size, which converts to and from JSON."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from runner.errors import UsageError

MAX_NESTING = 64
"""How deeply lists and mappings may nest. A block takes two levels."""
MAX_CONTAINERS = 200_000
"""How many lists and mappings a spec may hold. With YAML anchors, a few lines can expand to billions."""


class Spec(ABC):
    """A description that is checked when it is read, and built later."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_dict(cls, raw: Any, where: str = "") -> Self: ...

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls.from_dict(parse_json(text, cls.__name__))


def parse_json(text: str | bytes, where: str) -> Any:
    """JSON in any Unicode encoding. A repeated key is refused, since the first of the two would be lost."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UsageError(f"{where}: the key {key!r} is given twice. Remove one.")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=mapping)
    except json.JSONDecodeError as error:
        raise UsageError(f"{where}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}).") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{where}: byte {error.start} is not valid {error.encoding}. Save it as UTF-8.") from error
    except RecursionError as error:
        raise UsageError(f"{where}: nested more than {MAX_NESTING} levels deep, which is the limit.") from error


def plain_copy(raw: Any, where: str) -> Any:
    """A copy made of dicts, lists and JSON's scalars, so that a spec shares nothing with its source."""
    containers = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal containers
        if isinstance(value, Spec):
            value = value.to_dict()
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, str | int | float):
            return value
        containers += 1
        if depth >= MAX_NESTING:
            raise UsageError(f"{where}: nested more than {MAX_NESTING} levels deep, which is the limit.")
        if containers > MAX_CONTAINERS:
            raise UsageError(f"{where}: holds more than {MAX_CONTAINERS:,} lists and mappings, which is the limit.")
        if isinstance(value, Mapping):
            return {str(key): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [copy(item, depth + 1) for item in value]
        raise UsageError(f"{where}: a spec holds only text, numbers, lists and mappings, but got {value!r}.")

    return copy(raw, 0)
