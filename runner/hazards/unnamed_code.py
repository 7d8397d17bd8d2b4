"""Code that a run is made of although its config does not lead to it, as when a script has filled a registry.

It is no part of the run's version, because only the built run shows it. But a later edit to it gets a warning.
"""

import inspect
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.errors import list_first_few
from runner.rundir.fingerprints import digest
from runner.rundir.version import changed_in_both
from runner.user_code.live.main_source import MainSource
from runner.user_code.snapshot import CodeReader, CodeSnapshot

log = logging.getLogger(__name__)

_IN_MAIN = "__main__."
_NEVER_THE_USERS = ("builtins", "abc", "typing", "torch", "runner")
"""Most runs have classes from these alone, and so need not look for any file."""


def find_unnamed_code(objects: Iterable[object], code: CodeSnapshot) -> dict[str, str]:
    """The hash of each module of the user's that defines a class of these objects, and of each such class in a script.

    Those that `code` covers are left out.
    """
    covered = {*code.hashes, *(file.module for file in (code.files | code.late_files).values())}
    return _hashes(name for name in _defining(objects) - covered if name.partition(".")[0] not in _NEVER_THE_USERS)


def edited_code_of(objects: Iterable[object], recorded: Mapping[str, str]) -> set[str]:
    """The names in a record of `find_unnamed_code` that these objects use, and that have another hash now."""
    return changed_in_both(recorded, _hashes(_defining(objects) & recorded.keys())) if recorded else set()


def warn_if_edited(run: object, attempts: Sequence[Mapping[str, Any]]) -> None:
    """`attempts` are those that have trained the run, from its provenance."""
    records = [record for attempt in attempts if isinstance(record := attempt.get("unnamed_code"), dict)]
    now = _hashes({name for record in records for name in record})
    if edited := sorted({name for record in records for name in changed_in_both(record, now)}):
        is_in_main = edited[0].startswith(_IN_MAIN)
        log.warning(
            "%s has changed since %s was trained with it, so the run's scores may not be those of the present code. "
            "The config does not lead to that code. %s, which starts a new run that notices every edit.",
            *(list_first_few(edited), run),
            "Name it in a _target_" if is_in_main else f"Add ++model.imports=[{edited[0]}]",
        )


def _defining(objects: Iterable[object]) -> set[str]:
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    return {_IN_MAIN + kind.__qualname__ if kind.__module__ == "__main__" else str(kind.__module__) for kind in classes}


def _hashes(names: Iterable[str]) -> dict[str, str]:
    reader, found = CodeReader(), {}
    for name in sorted(names):
        if name.startswith(_IN_MAIN):
            if inspect.isclass(kind := vars(sys.modules["__main__"]).get(name.removeprefix(_IN_MAIN))):
                found[name] = _hash_methods(kind)
        elif (spec := reader.locator.find(name)) and spec.origin and (file := reader.read(name, spec.origin)):
            found[name] = file.syntax_hash
    return found


def _hash_methods(kind: type) -> str:
    """The globals that they read do not count, since the run itself may change those."""
    source, hashes = MainSource(), {}
    for name, member in sorted(vars(kind).items()):
        if inspect.isroutine(member) and inspect.isfunction(function := inspect.unwrap(member)):
            hashes[name] = source.function_hashes(function.__code__)
    return digest(hashes)
