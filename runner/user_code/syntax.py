"""A hash of what Python source means. Comments, docstrings, formatting and the version of Python do not change it."""

import ast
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
    for node in ast.walk(tree):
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


def _tokens(tree: ast.AST) -> Iterator[str]:
    """The tree in prefix order. Empty fields are left out, since newer Pythons add some, such as `type_params`."""
    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Constant):
            yield hex(node.value) if type(node.value) is int else f"={node.value!a}"
        elif isinstance(node, ast.AST):
            fields = {name: _normalized(node, name) for name in sorted(node._fields) if name not in _IGNORED_FIELDS}
            fields = {name: value for name, value in fields.items() if value is not None and value != []}
            yield f"{type(node).__name__}({','.join(fields)})"
            pending += reversed(fields.values())
        elif isinstance(node, list):
            yield f"[{len(node)}]"
            pending += reversed(node)
        else:
            yield ascii(node)


def _normalized(node: ast.AST, field: str) -> Any:
    value = getattr(node, field, None)
    if isinstance(node, ast.JoinedStr):  # Pythons differ in where they split an f-string's text, and in empty parts.
        parts: list[ast.expr | str] = []
        for part in node.values:
            text = part.value if isinstance(part, ast.Constant) and isinstance(part.value, str) else None
            if text is not None and parts and isinstance(parts[-1], str):
                parts[-1] += text
            elif text != "":
                parts.append(text or part)
        return parts
    return [item for item in value if not _does_nothing(item)] if isinstance(value, list) else value


def _does_nothing(node: Any) -> bool:
    """Whether a statement is `pass`, `...` or a docstring."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
