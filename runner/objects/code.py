"""The classes and functions that an object holds.

One that a dotted name leads to counts by that name, and its code is fingerprinted as a `_target_`'s is. No name leads
to a lambda, a local class, or a class that has since been defined anew, so the code of those is part of the content.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from runner.user_code.discovery import ModuleLocator
from runner.user_code.live.bytecode import globals_read, hash_code
from runner.user_code.live.main_source import MainSource
from runner.user_code.live.value_parts import bound_values, class_parts
from runner.user_code.syntax import hash_tree


class Code:
    """`is_same` tells whether a definition equals the one that has taken its name, as after a cell is run again.

    Without `by_name`, all of the user's definitions count by their code.
    """

    def __init__(self, is_same: Callable[[Any, Any], bool] = lambda *_: True, *, by_name: bool = True) -> None:
        self.names: set[str] = set()
        """The dotted names of the user's code that was met."""
        self.outdated: set[str] = set()
        """The names that now lead to other code than the object has."""
        self._is_same, self._by_name = is_same, by_name
        self._locator, self._source = ModuleLocator(), MainSource()

    def describe(self, definition: Any) -> tuple[str, dict[str, Any]]:
        """A name for a class or a function, and the parts of it that this name does not vouch for."""
        module, name = str(definition.__module__), definition.__qualname__
        if self._is_named(definition):
            if self._is_library(module):
                return public_name(module, name), {}
            self.names.add(f"{module}.{name}")
            return f"{module}.{name}", {}
        if isinstance(definition, FunctionType):
            return self._describe_function(definition)
        if self._is_library(module):
            return public_name(module, name), {"bases": definition.__bases__}
        return name, {"members": tuple(class_parts(definition))}

    def module_name(self, module: ModuleType) -> str:
        if self._locator.find(module.__name__):
            self.names.add(module.__name__)
        return module.__name__

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        is_standard = package in ("runner", *sys.stdlib_module_names) and not self._locator.find(package)
        return package != "__main__" and (is_standard or self._locator.is_installed(module))

    def _is_fingerprinted(self, module: str) -> bool:
        return module == "__main__" or self._locator.find(module) is not None

    def _is_named(self, definition: Any) -> bool:
        module, path = str(definition.__module__), definition.__qualname__.split(".")
        current = functools.reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(module))
        if self._is_library(module):
            return current is definition
        is_method = isinstance(definition, FunctionType) and len(path) > 1
        if is_method or not self._by_name or not self._is_fingerprinted(module):
            return False
        if current is definition or (type(current) is type(definition) and self._is_same(current, definition)):
            return True
        if current is not None:
            self.outdated.add(definition.__qualname__)
        return False

    def _describe_function(self, function: FunctionType) -> tuple[str, dict[str, Any]]:
        """A decorator's wrapper takes another function's name and module, so this goes by the code and its globals."""
        code, scope = function.__code__, function.__globals__
        module = str(scope.get("__name__"))
        defaults, keyword_defaults, *closure = bound_values(function)
        parts = {"<defaults>": (defaults, keyword_defaults), **dict(closure)}
        if self._is_library(module):
            return public_name(module, code.co_qualname), parts
        used = {name for name, _ in globals_read(code) if name in scope}
        if self._is_fingerprinted(module) and scope is getattr(sys.modules.get(module), "__dict__", None):
            self.names |= {f"{module}.{name}" for name in used}
        else:  # It was made by `exec`, so no fingerprint covers its globals.
            parts |= {name: scope[name] for name in used}
        return self._hash_source(code), parts

    def _hash_source(self, code: CodeType) -> str:
        nodes = self._source.function_nodes(code)
        if len(nodes) > 1:  # Several lambdas share the line. The innermost that spans all of this code is meant.
            spans = [((line, start), (last, end)) for line, last, start, end in code.co_positions() if start or end]
            nodes = [node for node in nodes if spans and all(_spans(node.body, *span) for span in spans)][-1:]
        return hash_tree(nodes[0]) if nodes else hash_code(code)


def _spans(node: Any, start: tuple[Any, Any], end: tuple[Any, Any]) -> bool:
    return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)


def public_name(module: str | None, name: str) -> str:
    """A library's name without its private modules, which come and go between versions."""
    package, *rest = str(module).split(".")
    return ".".join([package, *itertools.takewhile(lambda part: not part.startswith("_"), rest), name])
