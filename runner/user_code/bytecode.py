"""Comparing code that Python has already compiled with source, which may have been edited since."""

import ast
import dis
import hashlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from runner.user_code.syntax import parse


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def hash_code(code: CodeType) -> str:
    """A hash without line numbers and docstrings. Unlike that of a syntax tree, it depends on the version of Python."""

    def text(value: Any) -> str:
        if isinstance(value, CodeType):
            return hash_code(value)
        return ascii(sorted(map(ascii, value)) if isinstance(value, frozenset) else value)

    operations = [(op.opname, text(op.argval)) for op in dis.get_instructions(code) if op.opname != "NOP"]
    return hashlib.sha256(ascii([code.co_varnames, code.co_argcount, operations]).encode()).hexdigest()


class CompiledSource:
    """Source as Python would compile it now."""

    def __init__(self, source: str | bytes, filename: str) -> None:
        self.tree = parse(source) or ast.Module([], [])
        self._by_name: dict[str, list[CodeType]] = defaultdict(list)
        try:
            with warnings.catch_warnings(action="ignore"):
                module = compile(self.tree, filename, "exec", dont_inherit=True)
        except SyntaxError:
            return
        for code in nested_code(module):
            self._by_name[code.co_qualname].append(code)

    def find(self, code: CodeType) -> CodeType | None:
        """The function in this source that does what `code` does, wherever it has moved to."""
        candidates = self._by_name[code.co_qualname]
        if code in candidates:
            return code
        return next((other for other in candidates if hash_code(other) == hash_code(code)), None)


def differences(module: ModuleType, source: bytes) -> dict[str, str]:
    """The functions of an imported module that its source does not give, each with its own hash."""
    compiled = CompiledSource(source, str(module.__file__))
    found = {}
    nodes = [node for node in ast.walk(compiled.tree) if isinstance(node, ast.FunctionDef)]
    defaults = {(node.name, first_line(node)): node.args.defaults for node in nodes}
    # Only the names in the source count, since a reload leaves behind those that were deleted from it.
    written = {node.name: node for node in compiled.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    members = {name: value for name, value in vars(module).items() if name in written}
    for function in functions_in(members):
        code, values = function.__code__, function.__defaults__ or ()
        if code.co_filename != module.__file__:
            continue
        same = compiled.find(code)
        if not same or any(map(_contradicts, defaults.get((same.co_name, same.co_firstlineno), ()), values)):
            found[code.co_qualname] = hash_code(code) + ascii([value for value in values if is_scalar(value)])
    for name, cls in members.items():
        if isinstance(cls, type) and cls.__module__ == module.__name__:
            methods = (node.name for node in written[name].body if isinstance(node, ast.FunctionDef))
            found |= {f"{name}.{method}": "" for method in methods if method[:2] != "__" and method not in vars(cls)}
    return found


def first_line(node: Any) -> int:
    """The line at which a definition's code object starts, which is that of its first decorator."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def functions_in(members: Mapping[str, Any], within: str = "") -> Iterator[FunctionType]:
    """The functions among a module's or a class's members, without their decorators, and its classes' methods."""
    for name, member in members.items():
        member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        member = member.fget if isinstance(member, property) else member
        if isinstance(member, FunctionType) and not name.startswith("__annotate"):  # Python 3.14 writes those itself.
            if isinstance(function := inspect.unwrap(member), FunctionType):
                yield function
        elif isinstance(member, type) and member.__qualname__ == within + name:
            yield from functions_in(vars(member), f"{member.__qualname__}.")


def _contradicts(written: ast.expr | None, value: Any) -> bool:
    is_constant = isinstance(written, ast.Constant) and is_scalar(written.value)
    return is_constant and is_scalar(value) and getattr(written, "value", None) != value


def is_scalar(value: Any) -> bool:
    return type(value) in (bool, int, float, str)
