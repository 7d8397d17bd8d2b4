"""What a source file assigns to its constants, so that settings.py can tell when a program has set them otherwise."""

import ast
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_MUTATORS = frozenset({"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear", "sort"})
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Assignments(NamedTuple):
    expressions: dict[str, str]
    """The source of what is assigned to each name that is assigned once, at the top level or in a class there."""
    literals: set[str]
    """The names at the top level that are given a single literal, and that no function has as a variable."""
    written_to: set[str]
    """The names and attributes that the module itself changes, so that their first value says nothing."""


def read_assignments(tree: ast.Module) -> Assignments:
    found = dict(_assigned_once(tree.body))
    for cls in tree.body:
        if isinstance(cls, ast.ClassDef):
            found |= {f"{cls.name}.{name}": value for name, value in _assigned_once(cls.body)}
    nodes = list(ast.walk(tree)) if found else []
    stores = _count_stores(nodes)
    literals = {name for name, value in found.items() if isinstance(value, ast.Constant) and stores[name] == 1}
    expressions = {}
    for name, value in found.items():
        with contextlib.suppress(RecursionError, ValueError):  # A sum can be too long to print, and so can a number.
            expressions[name] = ast.unparse(value)
    return Assignments(expressions, literals, {name for node in nodes for name in _written_to(node)})


def _assigned_once(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    stores = _count_stores([node for line in body if not isinstance(line, _SCOPES) for node in ast.walk(line)])
    for line in body:
        match line:
            case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                if stores[name] == 1 and not (isinstance(value, ast.Call) and value.args):
                    yield name, value


def _count_stores(nodes: list[ast.AST]) -> Counter[str]:
    return Counter(node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store)


def _written_to(node: ast.AST) -> list[str]:
    kind = type(node)
    if kind is ast.Global or kind is ast.Attribute or kind is ast.Subscript:
        match node:
            case ast.Global(names):
                return names
            case ast.Attribute(owner, name, ast.Store()) if getattr(owner, "id", None) != "self":
                return [name]
            case ast.Attribute(owner, name) if name in _MUTATORS:
                return _container(owner)
            case ast.Subscript(owner, _, ast.Store() | ast.Del()):
                return _container(owner)
    return []


def _container(node: ast.expr) -> list[str]:
    while isinstance(node, ast.Subscript):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else [node.attr] if isinstance(node, ast.Attribute) else []
