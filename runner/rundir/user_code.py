"""Which of the user's source files a config depends on, found by reading them: nothing is imported."""

import ast
import importlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


def user_sources(names: Iterable[str]) -> dict[str, Path]:
    """The user's files behind some dotted names, and those that they import, each by its path as a module."""
    importlib.invalidate_caches()
    found: dict[str, Path] = {}
    pending, seen = list(names), set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        for parts, file in _module_files(name.split(".")):
            is_package = file.stem == "__init__"
            label = "/".join([*parts, "__init__"] if is_package else parts) + file.suffix
            if label not in found:
                found[label] = file
                pending.extend(_imported_names(file, parts if is_package else parts[:-1]))
    return dict(sorted(found.items()))


def _module_files(parts: list[str]) -> Iterator[tuple[list[str], Path]]:
    """The user's files that importing `a.b.c` would run: those of a, a.b and a.b.c, as far as they are modules."""
    if parts[0] == "__main__":
        script = getattr(sys.modules["__main__"], "__file__", None)
        if script and _is_user_file(script):
            yield parts[:1], Path(script)
        return
    if parts[0] in ("", "runner", *sys.builtin_module_names):
        return
    spec = _find_top_level_spec(parts[0])
    for depth in range(1, len(parts) + 1):
        if spec is None:
            return
        if spec.origin and spec.has_location:
            if not _is_user_file(spec.origin):
                return
            yield parts[:depth], Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(parts[depth], folders) if depth < len(parts) else None


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    # Not importlib.util.find_spec, which answers from the modules already imported.
    if spec := PathFinder.find_spec(name, [os.getcwd(), *sys.path]):
        return spec
    editable = (finder for finder in sys.meta_path if "editable" in getattr(finder, "__module__", ""))
    return next(filter(None, (finder.find_spec(name, None) for finder in editable)), None)


def _is_user_file(file: str) -> bool:
    path = Path(file)
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), str(Path(__file__).parents[1]))
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, libraries))
    return not installed and path.is_file()


def _imported_names(file: Path, package: list[str]) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # Importing the file will report this better.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
