"""The source of definitions in `__main__`, from the script's file or the notebook's cells."""

import __future__

import argparse
import ast
import contextlib
import functools
import importlib.util
import inspect
import linecache
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from runner.user_code.live.bytecode import compile_by_name, find_code, first_line, functions_in, hash_code, nested_code
from runner.user_code.live.executed_text import script_lines, update_if_executed_again
from runner.user_code.live.volatile import VolatileGlobals
from runner.user_code.syntax import hash_tree, parse

_MAX_LITERAL = 10_000


class _ParsedSource:
    def __init__(self, text: str) -> None:
        self._text, self.tree = text, parse(text) or ast.Module([], [])
        self.classes: dict[str, list[ast.ClassDef]] = {}
        self.functions: dict[tuple[str, int], list[ast.AST]] = {}
        """By name and first line, as a code object has them."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ClassDef):
                self.classes.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                self.functions.setdefault((getattr(node, "name", "<lambda>"), first_line(node)), []).append(node)

    @functools.cached_property
    def code(self) -> dict[str, tuple[CodeType, ...]]:
        return compile_by_name(self._text)


_parse_source = functools.lru_cache(maxsize=4096)(_ParsedSource)
"""A run looks at its script several times, or at every cell that its notebook has run."""


class MainSource:
    def __init__(self, main_globals: dict[str, Any] | None = None) -> None:
        self._globals = main_globals or vars(sys.modules["__main__"])
        self._files_of_functions: dict[str, None] = {}
        """A class without methods may be in one of these, if a notebook has run it with %run."""
        self._lines = functools.cache(self._read_lines)
        self._parsed = functools.cache(lambda file: _parse_source("".join(self._lines(file))))

    def _read_lines(self, file: str) -> list[str]:
        return script_lines(file) if file == self._globals.get("__file__") else linecache.getlines(file)

    def function_nodes(self, code: CodeType) -> list[Any]:
        """A function's syntax tree; several for lambdas on one line; none if its source is gone or was edited."""
        # A notebook's cell is no file and cannot change, and its statements are compiled one by one, to other bytecode.
        same = self._find_in_file(code) if os.path.isfile(code.co_filename) else code
        return self._parsed(code.co_filename).functions.get((same.co_name, same.co_firstlineno), []) if same else []

    def _find_in_file(self, code: CodeType) -> CodeType | None:
        file = code.co_filename
        self._files_of_functions[file] = None
        same = find_code(self._parsed(file).code, code)
        if not update_if_executed_again(code, is_in_text=same is code):
            return same
        self._lines.cache_clear()
        self._parsed.cache_clear()
        vars(self).pop("volatile", None)
        return find_code(self._parsed(file).code, code)

    def function_hashes(self, code: CodeType) -> list[str]:
        """Those of a function's syntax trees, or else that of its bytecode."""
        return [*map(hash_tree, self.function_nodes(code))] or [hash_code(code)]

    @functools.cached_property
    def volatile(self) -> VolatileGlobals:
        return VolatileGlobals([self._parsed(file).tree for file in reversed(self._files())])

    def module_text(self, names: Iterable[str]) -> str:
        """A module that defines these globals and those that they mention, and runs nothing else of the script."""
        statements: dict[str, str] = {}
        seen: set[str] = set()

        def add(name: str) -> None:
            if name not in seen and name in self._globals and not name.startswith("__"):
                seen.add(name)
                text = self._statement(name, self._globals[name])
                for node in ast.walk(ast.parse(text)):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in _bound(text):
                        add(node.id)
                statements[name] = text

        for name in sorted(names):
            add(name)
        text, package = "\n\n".join(dict.fromkeys(statements.values())) + "\n", self._globals.get("__package__")
        needs_package = package and any(relative_imports(ast.parse(text), package))
        text = f"__package__, __spec__ = {package!r}, None\n\n{text}" if needs_package else text
        is_postponed = self._globals.get("annotations") is __future__.annotations
        return f"from __future__ import annotations\n\n{text}" if is_postponed else text

    def _statement(self, name: str, value: Any) -> str:
        if isinstance(value, ModuleType):
            return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
        module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", "")
        if module == "__main__" and own_name and (text := self._definition(value)):
            if own_name == "<lambda>":
                return f"{name} = {text}"
            return text if own_name == name else f"{text}\n\n{name} = {own_name}"
        if module != "__main__" and own_name and getattr(sys.modules.get(str(module)), own_name, None) is value:
            return f"from {module} import {own_name}" + f" as {name}" * (own_name != name)
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            options = {key: item for key, item in vars(value).items() if is_literal(item)}
            if isinstance(value, argparse.Namespace):
                return f"import argparse\n{name} = argparse.Namespace(**{options!r})"
            return f"import types\n{name} = types.SimpleNamespace(**{options!r})"
        if is_literal(value):
            return f"{name} = {value!r}"
        expression = self.volatile.last_assigned.get(name)
        if expression and not any(isinstance(node, ast.Call) for node in ast.walk(expression)):  # A call could differ.
            return f"{name} = {ast.unparse(expression)}"
        return f"# {name} is of type {type(value).__name__}, and is not stored."

    def _definition(self, value: Any) -> str | None:
        if not isinstance(value, type):
            code = getattr(inspect.unwrap(value), "__code__", None)
            nodes = self.function_nodes(code) if code else []
            return self._text(code.co_filename, nodes[0]) if code and len(nodes) == 1 else None
        # `inspect` cannot find a class in a notebook, but each of its methods knows where it was written.
        codes = (function.__code__ for function in functions_in(vars(value)))
        methods = [code for code in codes if code.co_qualname.startswith(f"{value.__qualname__}.")]
        if not all(map(self.function_nodes, methods)):
            return None
        within = self.function_nodes(methods[0])[0] if methods else None
        for file in [methods[0].co_filename] if methods else [*self._files(), *self._files_of_functions]:
            for node in self._parsed(file).classes.get(value.__name__, ()):
                if within in (None, *ast.walk(node)):
                    return self._text(file, node)
        return None

    def _files(self) -> list[str]:
        """The script, or else the notebook's cells, the latest first."""
        script = self._globals.get("__file__")
        return [script] if script else [name for name in reversed(linecache.cache) if not os.path.exists(name)]

    def _text(self, file: str, node: Any) -> str:
        if not isinstance(node, ast.Lambda):
            text = textwrap.dedent("".join(self._lines(file)[first_line(node) - 1 : node.end_lineno])).rstrip()
            with contextlib.suppress(SyntaxError):  # Moving an indented definition to the left can alter its strings.
                if ast.dump(ast.parse(text).body[0]) == ast.dump(node):
                    return text
        return ast.unparse(node)


def is_left_out(name: str, module_text: bytes | None) -> bool:
    """Whether `MainSource.module_text` has written only a comment for this global."""
    return f"\n# {name} is of type ".encode() in b"\n" + (module_text or b"")


def relative_imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """The dotted names that this code's relative imports may stand for, as in a script started with `python -m`."""
    for node in ast.walk(tree):
        if package and isinstance(node, ast.ImportFrom) and 0 < node.level <= package.count(".") + 1:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@functools.lru_cache(maxsize=64)
def _bound(text: str) -> set[str]:
    """The names that a definition only uses for its own arguments and variables."""
    code = compile(text, "", "exec", dont_inherit=True)
    read = {name for part in nested_code(code) for name in part.co_names}
    return {name for part in nested_code(code) for name in (*part.co_varnames, *part.co_cellvars)} - read


def is_literal(value: Any) -> bool:
    if not isinstance(value, int | float | str | bytes | list | tuple | dict | set | None):
        return False
    try:
        ast.literal_eval(text := repr(value))
    except (ValueError, SyntaxError, TypeError):
        return False
    return len(text) <= _MAX_LITERAL
