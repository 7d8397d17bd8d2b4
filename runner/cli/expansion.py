"""Refusing a config that would grow without bound. Ten lines that each repeat the last ten times are 10^10 values."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import yaml

from runner.errors import UsageError

MAX_COPIES = 10_000
"""The most values that a file's aliases may add. OmegaConf makes each a node, and Hydra copies those many times."""
MAX_REFERENCED = 100_000
"""The most values that a config's interpolations may add."""

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")


def check_aliases(text: str, where: str) -> None:
    """Composing YAML gives a graph in which an alias is its anchor's node, so nothing is copied here."""

    def children(node: yaml.Node) -> Iterable[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return (part for pair in node.value for part in pair)
        return node.value if isinstance(node, yaml.SequenceNode) else ()

    if "&" not in text or "*" not in text:
        return
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return  # Hydra's own reading reports it, with the file's name.
    if (copies := _count_copies(root, children)) > MAX_COPIES:
        raise UsageError(
            f"{where}: its YAML aliases (*name) add {copies:,} values, and the limit is {MAX_COPIES:,}. "
            "Nest fewer aliases in each other."
        )


def check_references(unresolved: dict[str, Any]) -> None:
    """The same for `${key}`. A node is named by its path."""
    nodes = dict(_walk(unresolved, ()))

    def children(path: tuple[str, ...]) -> Iterable[tuple[str, ...]]:
        if not isinstance(node := nodes[path], str):
            return ((*path, name) for name, _ in _items(node))
        targets = (
            (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))
            for dots, key in _REFERENCE.findall(node)
        )
        return (target for target in targets if target in nodes)

    if (copies := _count_copies((), children)) > MAX_REFERENCED:
        raise UsageError(
            f"The config's interpolations (${{key}}) add {copies:,} values, and the limit is {MAX_REFERENCED:,}. "
            "Nest fewer of them in each other."
        )


def _count_copies(root: Any, children: Callable[[Any], Iterable[Any]]) -> int:
    """How many more nodes a graph has once it is written out as a tree. A cycle is left for OmegaConf to report."""
    sizes: dict[Any, int] = {}

    def size(node: Any) -> int:
        if node not in sizes:
            sizes[node] = 1
            sizes[node] += sum(map(size, children(node)))
        return sizes[node]

    return size(root) - len(sizes)


def _items(node: Any) -> Iterator[tuple[str, Any]]:
    pairs = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return ((str(name), item) for name, item in pairs)


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, node
    for name, item in _items(node):
        yield from _walk(item, (*path, name))
