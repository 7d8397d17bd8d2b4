"""A cache of configs. It keeps them pickled, because Hydra changes them in place and unpickling is the fastest copy."""

import pickle
from collections.abc import Hashable
from typing import Any, TypeVar

T = TypeVar("T")

MAX_ENTRIES = 1024


class PickleCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A launcher's thread may pickle the cache while the sweep adds to it."""
        return {"_entries": self._entries.copy()}

    def get(self, key: Hashable) -> Any:
        """A new copy of the value, or None."""
        data = self._entries.get(key)
        return data and pickle.loads(data)

    def put(self, key: Hashable, value: T) -> T:
        """Keep the value, unless it cannot be pickled, and return it as `get` will. A full cache starts anew."""
        if len(self._entries) >= MAX_ENTRIES:
            self._entries.clear()
        if data := try_pickle(value):
            self._entries[key] = data
        return pickle.loads(data) if data else value


def try_pickle(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):  # Such as a local dataclass.
        return None
