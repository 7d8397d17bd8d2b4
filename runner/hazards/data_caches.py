"""Emptying the user's `functools` caches when a file has changed, since they outlive a run and do not notice."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from runner.rundir.other_inputs import is_first_weights
from runner.rundir.version import Version
from runner.user_code.snapshot import CodeSnapshot

_fingerprints: dict[Any, Any] = {}
"""Those of the files that this process's runs have passed to the user's code."""
_modules: set[str] = set()
"""The user's modules that those runs have used. Any of them may have cached one of the files."""


def clear_if_files_have_changed(fingerprints: Mapping[Any, Any], code: CodeSnapshot) -> None:
    has_changed = any(_fingerprints.get(path) not in (now, None) for path, now in fingerprints.items())
    _fingerprints.update(fingerprints)
    _modules.update(file.module for file in (code.files | code.late_files).values())
    _modules.update(["__main__"] if code.main_names else [])
    for module in _modules if has_changed else ():
        for function in _cached_functions(module):
            function.cache_clear()


def fingerprints_of_files(version: Version) -> dict[Any, Any]:
    """Inputs are not all hashed alike, so those go by their config key as well as their path."""
    inputs = version.inputs | version.task_and_data_files
    return version.data | {
        (key, item["path"]): item["hash"] for key, item in inputs.items() if not is_first_weights(key)
    }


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
