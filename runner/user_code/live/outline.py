"""What a source file defines, in a form that can be cached, and how an imported module differs from that."""

import ast
import sys
import textwrap
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from runner.user_code.live.assignments import read_assignments
from runner.user_code.live.bytecode import compile_by_name, find_code, first_line, functions_in, hash_code
from runner.user_code.syntax import parse, statements


class Outline(NamedTuple):
    code: dict[str, tuple[CodeType, ...]]
    """What Python would compile the source to now, by qualified name."""
    defaults: dict[tuple[str, int], tuple[Any, ...]]
    """Each function's default arguments, by its name and first line. One that is no plain constant is None."""
    methods: dict[str, tuple[str, ...]]
    """The classes and functions at the top level, each with the functions that it defines."""
    assignments: tuple[dict[str, str], set[str], set[str], set[str], dict[str, str], dict[str, list[str]]]
    """The fields of its `Assignments`, in a plain tuple because the cache holds no other."""


def read_outline(source: bytes) -> Outline:
    tree = parse(source) or ast.Module([], [])
    functions = (node for node in statements(tree) if isinstance(node, ast.FunctionDef))
    defaults = {(node.name, first_line(node)): tuple(map(_plain_constant, node.args.defaults)) for node in functions}
    methods = {
        node.name: tuple(member.name for member in node.body if isinstance(member, ast.FunctionDef))
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    return Outline(compile_by_name(source), defaults, methods, (*read_assignments(tree),))


def differences(module: ModuleType, source: bytes, outline: Outline) -> dict[str, str]:
    """The functions of an imported module that its source does not give, each with its own hash."""
    found = {}
    # Only the names in the source count, since a reload leaves behind those that were deleted from it.
    members = {name: value for name, value in vars(module).items() if name in outline.methods}
    for function in functions_in(members):
        code, values = function.__code__, function.__defaults__ or ()
        if code.co_filename != module.__file__:
            continue
        same = find_code(outline.code, code) or _find_patched(function, source, outline)
        if not same or any(map(_contradicts, outline.defaults.get((same.co_name, same.co_firstlineno), ()), values)):
            found[code.co_qualname] = hash_code(code) + ascii([value for value in values if is_scalar(value)])
    for name, cls in members.items():
        if isinstance(cls, type) and cls.__module__ == module.__name__:
            missing = (method for method in outline.methods[name] if method[:2] != "__" and method not in vars(cls))
            found |= {f"{name}.{method}": "" for method in missing}
    return found


def _find_patched(function: FunctionType, source: bytes, outline: Outline) -> CodeType | None:
    """IPython 9's autoreload compiles an edited function alone, in a class of its own, and so to other bytecode."""
    code, owner = function.__code__, function.__code__.co_qualname.rpartition(".")[0]
    candidates = {other.co_firstlineno: other for other in outline.code.get(function.__qualname__, ())}
    tree = parse(source) if candidates and uses_autoreload() else None
    for node in statements(tree):
        if isinstance(node, ast.FunctionDef) and (candidate := candidates.get(first_line(node))):
            text = f"class {owner}:\n{textwrap.indent(ast.unparse(node), ' ')}" if owner else ast.unparse(node)
            if find_code(compile_by_name(text), code):
                return candidate
    return None


def uses_autoreload() -> bool:
    return "IPython.extensions.autoreload" in sys.modules


def is_scalar(value: Any) -> bool:
    return type(value) in (bool, int, float, str)


def _plain_constant(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) and is_scalar(node.value) else None


def _contradicts(written: Any, value: Any) -> bool:
    return written is not None and is_scalar(value) and written != value
