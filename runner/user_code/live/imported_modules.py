"""The code of the user's modules that this process has already imported, whose files may have been edited since."""

import logging
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from runner.user_code.live import bytecode
from runner.user_code.live.assignments import Assignments
from runner.user_code.live.main_source import MainSource
from runner.user_code.live.module_constants import ModuleConstants
from runner.user_code.live.outline import Outline, differences, is_scalar, uses_autoreload
from runner.user_code.source_file import SourceFile, SourceLoader
from runner.user_code.syntax import hash_bytes

log = logging.getLogger(__name__)

ReadOutline: TypeAlias = Callable[[bytes], Outline]

_known: dict[str, tuple[ModuleSpec, SourceFile, str]] = {}
"""The version that each module was last found to have, and the hash of its file then. A reload changes the spec."""


class RuntimeChange(NamedTuple):
    module: str
    place: str
    hash: str
    is_extra: bool = True
    """False for a literal that was set to another literal, and for a definition from before a reload.

    `CodeSnapshot.extra_hashes` says why the others are kept apart.
    """

    @property
    def name(self) -> str:
        return f"{self.module}.{self.place}"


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
    if known and not uses_autoreload():
        return known
    differing = differences(module, on_disk.source, outline(on_disk.source)) if on_disk.source else {}
    still_known = known and known.source and not differences(module, known.source, outline(known.source))
    if differing and known and still_known:
        return known
    if not differing and not still_known:
        return on_disk
    # Neither source fits, or both do. This version then equals no other, and there is no source to copy.
    parts = [on_disk.syntax_hash, known and known.syntax_hash, sorted(differing.items())]
    digest = _hash_value(parts)
    return replace(on_disk, source=None, byte_hash=digest, syntax_hash=digest)


def runtime_changes(files: Iterable[SourceFile], wanted: Collection[str], outline: ReadOutline) -> list[RuntimeChange]:
    """The constants that the program has set to other values, and the definitions from before a reload.

    These are looked for in the `wanted` modules. The other `files` may write to those as they are imported.
    """
    if not any(name in sys.modules for name in wanted):
        return []
    by_module = {file.module: file for file in files}
    imported = {name: module for name in by_module if (module := sys.modules.get(name)) is not None}
    sources = {name: source for name in imported if (source := by_module[name].source)}
    assignments = {name: Assignments(*outline(source).assignments) for name, source in sources.items()}
    written_at_import = set[str]().union(*(assigned.written_at_import for assigned in assignments.values()))
    script, found = MainSource(), []
    modules = {
        name: ModuleConstants(name, imported[name], assignments[name], written_at_import) for name in assignments
    }
    searched = {name: constants for name, constants in modules.items() if name in wanted}
    for name, constants in searched.items():
        for place, value, in_file in constants.changed():
            is_scalar_override = place in constants.assigned.literals and is_scalar(value)
            if is_scalar_override or not script.volatile.sets_from_the_clock(place.rpartition(".")[2]):
                label = by_module[name].label
                log.info("%s.%s is %r in this process, and %r in %s.", name, place, value, in_file, label)
                found.append(RuntimeChange(name, place, _hash_value(value), is_extra=not is_scalar_override))
        for place, value in constants.patched(outline(sources[name]).methods):
            found.append(RuntimeChange(name, place, _hash_value(value)))
    for name, constants in searched.items():
        for place, value, original, dotted in constants.differing_copies(modules):
            if not script.volatile.sets_from_the_clock(place):
                found.append(RuntimeChange(name, place, _hash_value(value)))
                if any(change.name == dotted for change in found):
                    log.warning(
                        "%s is %r, but %s imported it with `from` when it was %r, and still uses that. Write %s there.",
                        *(dotted, original, by_module[name].label, value, dotted),
                    )
    for name, module in imported.items():
        for key, value in list(vars(module).items()) if name in wanted else ():
            is_code = issubclass(type(value), type | FunctionType)  # `isinstance` would wake a lazy proxy.
            if is_code and value.__module__ in by_module and (old := stale_code_hashes(value)):
                found.append(RuntimeChange(name, key, hash_bytes(old.encode()), is_extra=False))
    return found


def _hash_value(value: Any) -> str:
    return hash_bytes(ascii(value).encode())


def stale_code_hashes(definition: Any) -> str | None:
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
