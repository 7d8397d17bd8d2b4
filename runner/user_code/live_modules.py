"""The code of the user's modules that this process has already imported, whose files may have been edited since."""

import hashlib
import logging
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from runner.user_code import bytecode
from runner.user_code.assignments import Assignments
from runner.user_code.outline import Outline, differences, is_scalar
from runner.user_code.settings import changed_settings
from runner.user_code.source_file import SourceFile, SourceLoader
from runner.user_code.syntax import hash_bytes

log = logging.getLogger(__name__)

ReadOutline: TypeAlias = Callable[[bytes], Outline]

_known: dict[str, tuple[ModuleSpec, SourceFile, str]] = {}
"""The version that each module was last found to have, and the hash of its file then. A reload changes the spec."""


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


def runtime_changes(files: Iterable[SourceFile], outline: ReadOutline) -> tuple[dict[str, str], dict[str, str]]:
    """Hashes by dotted name, for a snapshot's `runtime_changes` and its `values`.

    The first are of definitions from before a reload, and of literals that the program has set to other literals.
    The second are of all the other constants that it has set.
    """
    found: dict[str, str] = {}
    values: dict[str, str] = {}
    by_module = {file.module: file for file in files}
    for name, file in by_module.items():
        if (module := sys.modules.get(name)) is None:
            continue
        if file.source:
            assigned = Assignments(*outline(file.source).assignments)
            for key, value in changed_settings(module, file, assigned):
                is_literal = key in assigned.literals and is_scalar(value)
                (found if is_literal else values)[f"{name}.{key}"] = hash_bytes(ascii(value).encode())
        for key, value in list(vars(module).items()):
            if isinstance(value, type | FunctionType) and value.__module__ in by_module and (old := outdated(value)):
                found[f"{name}.{key}"] = hash_bytes(old.encode())
    return found, values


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
