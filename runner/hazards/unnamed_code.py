"""Code that a run is made of although its config does not lead to it, as when a script has filled a registry.

It is no part of the run's version, because only the built run shows it. But a later edit to it gets a warning.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.imports import is_dotted_name
from runner.rundir.version import changed_in_both, describe
from runner.user_code.snapshot import CodeReader, CodeSnapshot

log = logging.getLogger(__name__)

_LIBRARIES = ("builtins", "abc", "typing", "torch", "runner")


def find_unnamed_code(objects: Iterable[object], code: CodeSnapshot) -> dict[str, Any] | None:
    """The `names` of these objects' classes that `code` lacks, and the `hashes` of the user's code behind them."""
    known = {file.module for file in (code.files | code.late_files).values()}
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__ if base.__module__ not in known}
    found = {f"{kind.__module__}.{kind.__qualname__}" for kind in classes} - code.hashes.keys()
    names = sorted(name for name in found if is_dotted_name(name) and name.partition(".")[0] not in _LIBRARIES)
    covered = {*code.hashes, *code.late_files}
    hashes = {label: value for label, value in _hashes(names).items() if label not in covered}
    return {"names": names, "hashes": hashes} if hashes else None


def warn_if_edited(run: object, attempts: Sequence[Mapping[str, Any]]) -> None:
    """`attempts` are those that have trained the run, from its provenance."""
    records = [record for attempt in attempts if isinstance(record := attempt.get("unnamed_code"), dict)]
    records = [one for one in records if isinstance(one.get("names"), list) and isinstance(one.get("hashes"), dict)]
    now = _hashes([name for record in records for name in record["names"] if is_dotted_name(name)])
    if edited := sorted({label for record in records for label in changed_in_both(record["hashes"], now)}):
        log.warning(
            "%s has changed since %s was trained with it, so the run's scores are not those of the present code. The "
            "config does not lead to that code: list its module in model.imports, or name it in a _target_. "
            "run.resume=restart trains afresh.",
            *(describe(edited), run),
        )


def _hashes(names: Sequence[str]) -> dict[str, str]:
    if not names:
        return {}
    code = CodeReader().snapshot(names)
    return {label: value for label, value in code.hashes.items() if label not in code.runtime_changes}
