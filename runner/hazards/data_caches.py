"""Emptying the user's `functools` caches when a data file has changed, since they outlive a run and do not notice."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from runner.user_code.snapshot import CodeSnapshot

_fingerprints: dict[str, Any] = {}
"""Those of the data that this process's runs have read with the user's code, by path."""


def clear_if_data_has_changed(fingerprints: Mapping[str, Any], code: CodeSnapshot) -> None:
    has_changed = any(_fingerprints.get(path) not in (now, None) for path, now in fingerprints.items())
    _fingerprints.update(fingerprints)
    if has_changed:
        modules = [file.module for file in (code.files | code.late_files).values()]
        for module in [*modules, *(["__main__"] if code.main_names else [])]:
            for function in _cached_functions(module):
                function.cache_clear()


def _cached_functions(module: str) -> Iterator[Any]:
    """Those at a module's top level or in its own classes, apart from any that it has only imported."""
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    classes = [value for value in values if inspect.isclass(value) and value.__module__ == module]
    for value in [*values, *(member for kind in classes for member in vars(kind).values())]:
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if hasattr(type(function), "cache_clear"):
            # `read = functools.cache(np.load)` takes NumPy's names, but is not what NumPy has under them.
            home = sys.modules.get(function.__module__)
            if function.__module__ == module or function is not getattr(home, getattr(function, "__name__", ""), None):
                yield function
