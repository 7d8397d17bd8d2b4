"""What a source file assigns to its constants, and which of them its code goes on to change."""

import ast
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_MUTATORS = frozenset({"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear", "sort"})
_READERS = frozenset({"get", "items", "keys", "values", "copy"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Assignments(NamedTuple):
    """A *place* is a dotted path such as `CFG.lr`, also for `CFG["lr"]`. `CFG.*` stands for any of its members."""

    expressions: dict[str, str]
    """The source of what each place is given, if that happens once, at the top level or in a class there."""
    literals: set[str]
    """Those at the top level that are given a single literal, and whose name no function has for a variable."""
    written: set[str]
    """The places that the file's code writes to, anywhere."""
    written_at_import: set[str]
    """The places that its top level writes to, or hands to a call that might. They may be another module's."""
    imported: dict[str, str]
    """The dotted name that each global is a copy of, by a `from` import at the top level. It may start with dots."""
    later_stars: dict[str, list[str]]
    """For each place, the modules of the `import *` lines after its assignment, which may bind it again."""


def read_assignments(tree: ast.Module) -> Assignments:
    found = dict(_assigned_once(tree.body))
    top_level = set(found)
    for cls in tree.body:
        if isinstance(cls, ast.ClassDef):
            found |= {f"{cls.name}.{name}": value for name, value in _assigned_once(cls.body)}
    own_nodes = _own_nodes(tree.body)
    bound = _count_bindings(tree.body, own_nodes)
    found |= _unpacked_once(tree.body, bound)
    expressions, imported = {}, dict(_imported_once(tree.body, bound))
    for name, value in found.items():
        with contextlib.suppress(RecursionError, ValueError):  # A sum can be too long to print, and so can a number.
            expressions[name] = ast.unparse(value)
    nodes = {line: list(ast.walk(line)) for line in tree.body} if found or imported else {}
    stores = _count_stores([node for within in nodes.values() for node in within])
    return Assignments(
        expressions,
        literals={name for name in top_level if isinstance(found[name], ast.Constant) and stores[name] == 1},
        written={_in_class(place, line) for line in nodes for node in nodes[line] for place in _written(node)},
        written_at_import={place for node in own_nodes for place in (*_written(node), *_handed_over(node))},
        imported=imported,
        later_stars=_later_stars(found, own_nodes),
    )


def _later_stars(assigned: dict[str, ast.expr], own_nodes: list[ast.AST]) -> dict[str, list[str]]:
    stars = [node for node in own_nodes if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"]
    modules = {star.lineno: "." * star.level + (star.module or "") for star in stars}
    later = {name: sorted(line for line in modules if line > value.lineno) for name, value in assigned.items()}
    return {name: [modules[line] for line in lines] for name, lines in later.items() if lines}


def _assigned_once(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    stores = _count_stores(_own_nodes(body))
    for line in body:
        match line:
            case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                if stores[name] == 1 and not (isinstance(value, ast.Call) and value.args):
                    yield name, value


def _unpacked_once(body: list[ast.stmt], bound: Counter[str]) -> Iterator[tuple[str, ast.expr]]:
    """As in `WIDTH, DEPTH = 8, 2`."""
    for line in body:
        match line:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, value in zip(targets, values, strict=True):
                    if isinstance(target, ast.Name) and bound[target.id] == 1 and isinstance(value, ast.Constant):
                        yield target.id, value


def _imported_once(body: list[ast.stmt], bound: Counter[str]) -> Iterator[tuple[str, str]]:
    """An `import *` could bind any name again."""
    lines = [] if bound["*"] else [line for line in body if isinstance(line, ast.ImportFrom)]
    for line in lines:
        for alias in line.names:
            if bound[name := alias.asname or alias.name] == 1:
                yield name, "." * line.level + ".".join(filter(None, [line.module, alias.name]))


def _count_bindings(body: list[ast.stmt], own_nodes: list[ast.AST]) -> Counter[str]:
    imports = (node.asname or node.name for node in own_nodes if isinstance(node, ast.alias))
    definitions = (line.name for line in body if isinstance(line, (*_FUNCTIONS, ast.ClassDef)))
    return _count_stores(own_nodes) + Counter([*imports, *definitions])


def _own_nodes(body: list[ast.stmt]) -> list[ast.AST]:
    """Those of a module or a class, with only the decorators of its functions and classes."""
    parts = (line.decorator_list if isinstance(line, (*_FUNCTIONS, ast.ClassDef)) else [line] for line in body)
    return [node for roots in parts for root in roots for node in ast.walk(root)]


def _count_stores(nodes: list[ast.AST]) -> Counter[str]:
    return Counter(node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store)


def _written(node: ast.AST) -> list[str]:
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return [place_of(node)]
        case ast.Attribute(owner, method) if method in _MUTATORS:
            return [f"{place_of(owner)}.*"]
        case ast.Call(ast.Name("setattr"), [owner, *_]):
            return [f"{place_of(owner)}.*"]
        case ast.Global(names):
            return names
    return []


def _in_class(place: str, line: ast.stmt) -> str:
    """A method reaches its class's members through `cls`, and what they contain also through `self`."""
    head, _, rest = place.partition(".")
    is_member = head == "cls" or (head == "self" and "." in rest)
    return f"{line.name}.{rest}" if is_member and isinstance(line, ast.ClassDef) else place


def _handed_over(node: ast.AST) -> list[str]:
    if not isinstance(node, ast.Call):
        return []
    owners = [node.func.value] if isinstance(node.func, ast.Attribute) and node.func.attr not in _READERS else []
    return [f"{place_of(value)}.*" for value in (*owners, *node.args, *(keyword.value for keyword in node.keywords))]


def place_of(node: ast.expr) -> str:
    """It starts with a dot if the expression does not start with a name."""
    parts = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        key = node.attr if isinstance(node, ast.Attribute) else getattr(node.slice, "value", None)
        parts.append(key if isinstance(key, str) else "*")
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])
