"""The code of the user's modules that this process has already imported, whose files may have been edited since."""

import contextlib
import hashlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from runner.user_code import bytecode
from runner.user_code.outline import Outline, differences, is_scalar
from runner.user_code.source_file import SourceFile, SourceLoader

log = logging.getLogger(__name__)

ReadOutline: TypeAlias = Callable[[bytes], Outline]

_known: dict[str, tuple[ModuleSpec, SourceFile, str]] = {}
"""The version that each module was last found to have, and the hash of its file then. A reload changes the spec."""
_set_by_runs: dict[tuple[str, str], tuple[Any, Any]] = {}
"""By module and name, the value that a run left in a global, and the one before (None if it was not yet imported)."""


def imported_version(name: str, on_disk: SourceFile | None, outline: ReadOutline) -> SourceFile | None:
    module = sys.modules.get(name)
    if module is None or (spec := getattr(module, "__spec__", None)) is None:
        return None
    known = spec.loader.file if isinstance(spec.loader, SourceLoader) else None
    compared_with = known.syntax_hash if known else None
    if name in _known and _known[name][0] is spec:
        _, known, compared_with = _known[name]
    if on_disk is None or on_disk.syntax_hash == compared_with:
        return known
    is_plain_source = type(spec.loader) in (SourceFileLoader, SourceLoader)
    file = _best_match(module, known, on_disk, outline) if is_plain_source else on_disk
    _known[name] = spec, file, on_disk.syntax_hash
    return file


def _best_match(module: ModuleType, known: SourceFile | None, on_disk: SourceFile, outline: ReadOutline) -> SourceFile:
    """Which source the live module runs: `known`, from its import, or the one on disk.

    Where its import was not seen, or IPython's autoreload may have patched it, its functions are compared with each.
    """
    if known and "IPython.extensions.autoreload" not in sys.modules:
        return known
    differing = differences(module, outline(on_disk.source)) if on_disk.source else {}
    still_known = known and known.source and not differences(module, outline(known.source))
    if differing and still_known:
        return known or on_disk
    if not differing and not still_known:
        return on_disk
    # Neither source fits, or both do. This version then equals no other, and there is no source to copy.
    parts = [on_disk.syntax_hash, known and known.syntax_hash, sorted(differing.items())]
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()
    return replace(on_disk, source=None, byte_hash=digest, syntax_hash=digest)


def runtime_changes(files: Iterable[SourceFile], outline: ReadOutline) -> dict[str, str]:
    """By dotted name, the constants that the program has set to other values, and definitions from before a reload."""
    found, by_module = {}, {file.module: file for file in files}
    for name, file in by_module.items():
        if (module := sys.modules.get(name)) is None:
            continue
        for key, written in outline(file.source).constants.items() if file.source else ():
            value = vars(module).get(key)
            left, before = _set_by_runs.get((name, key), (None, None))
            value = before if is_scalar(value) and value == left else value
            if is_scalar(value) and value != written:
                log.info("%s.%s is %r in this process, and %r in %s.", name, key, value, written, file.label)
                found[f"{name}.{key}"] = ascii(value)
        for key, value in list(vars(module).items()):
            if isinstance(value, type | FunctionType) and value.__module__ in by_module and (old := outdated(value)):
                found[f"{name}.{key}"] = old
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in found.items()}


def outdated(definition: Any) -> str | None:
    """The hashes of a class's or a function's code, if reloading its module has replaced it with other code."""

    def hashes(value: Any) -> str:
        functions = bytecode.functions_in({definition.__name__: value})
        return " ".join(bytecode.hash_code(function.__code__) for function in functions)

    current = vars(sys.modules[definition.__module__]).get(definition.__qualname__, definition)
    if current is definition or hashes(current) == hashes(definition):
        return None
    name = f"{definition.__module__}.{definition.__qualname__}"
    log.warning("The run uses a %s from before its module was reloaded. To use the new one, import it again.", name)
    return hashes(definition)


@contextlib.contextmanager
def ignoring_writes_to_modules(files: Iterable[SourceFile]) -> Iterator[None]:
    """What a run itself stores in a module, such as a count of its steps, is no change to its code."""

    def scalars() -> dict[tuple[str, str], Any]:
        members = ((name, list(getattr(sys.modules.get(name), "__dict__", {}).items())) for name in modules)
        return {(name, key): value for name, items in members for key, value in items if is_scalar(value)}

    modules = [file.module for file in files]
    before = scalars()
    try:
        yield
    finally:
        for place, value in scalars().items():
            if (earlier := before.get(place)) != value:
                left, first = _set_by_runs.get(place, (None, None))
                _set_by_runs[place] = value, (first if earlier is not None and earlier == left else earlier)
