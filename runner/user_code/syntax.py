"""A hash of what Python source means. Comments, docstrings, formatting and the version of Python do not change it."""

import ast
import functools
import hashlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_ignores"})


class Syntax(NamedTuple):
    hash: str
    imports: list[str]
    """The dotted names that its import statements mention. A relative one keeps its leading dots."""


def parse(source: str | bytes) -> ast.Module | None:
    """None for source that is not valid. Importing it will report that better, and its warnings too."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def read_syntax(source: bytes) -> Syntax:
    if (tree := parse(source)) is None:
        return Syntax(hash_bytes(source), [])
    imports: list[str] = []
    for node in statements(tree):
        if isinstance(node, ast.Import):
            imports += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            imports += (prefix + alias.name for alias in node.names)
    return Syntax(hash_tree(tree), imports)


def hash_bytes(source: bytes) -> str:
    """Release 1's hash of a file, in which only the line endings do not count."""
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def hash_tree(tree: ast.AST) -> str:
    """Stored runs depend on this hash, so it must not change."""
    return hashlib.sha256(" ".join(_tokens(tree)).encode()).hexdigest()


def statements(node: Any) -> Iterator[ast.AST]:
    """The statements at any depth. This is far quicker than `ast.walk`, which visits every expression too."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for statement in getattr(node, field, ()):
            yield statement
            yield from statements(statement)


def _tokens(tree: ast.AST) -> Iterator[str]:
    """The tree in prefix order. Empty fields are left out, since newer Pythons add some, such as `type_params`."""
    pending: list[Any] = [tree]
    while pending:
        node: Any = pending.pop()
        kind: Any = type(node)
        if kind is ast.Constant:
            yield hex(node.value) if type(node.value) is int else f"={node.value!a}"
        elif kind is list:
            yield f"[{len(node)}]"
            pending += reversed(node)
        elif isinstance(node, ast.AST):
            fields = {}
            for name in _field_names(kind):
                value = _text_and_values(node) if kind is ast.JoinedStr else getattr(node, name, None)
                if type(value) is list:
                    value = [item for item in value if not _does_nothing(item)] or None
                if value is not None:
                    fields[name] = value
            yield f"{kind.__name__}({','.join(fields)})"
            pending += reversed(fields.values())
        else:
            yield ascii(node)


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return sorted(set(kind._fields) - _IGNORED_FIELDS)


def _text_and_values(node: Any) -> list[Any]:
    """The parts of an f-string. Pythons differ in where they split its text, and in whether they keep empty parts."""
    parts: list[Any] = []
    for part in node.values:
        text = str(part.value) if isinstance(part, ast.Constant) else None
        if text is not None and parts and isinstance(parts[-1], str):
            parts[-1] += text
        elif text != "":
            parts.append(text or part)
    return parts


def _does_nothing(node: Any) -> bool:
    """Whether a statement is `pass`, `...` or a docstring."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
