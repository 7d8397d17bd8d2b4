"""What a rerun does when the code, the data or another input is not what the run recorded: refuse, or warn."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from runner.errors import RunError, UsageError, list_first_few
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Change, Fingerprints, digest
from runner.rundir.stored_code import store_code
from runner.rundir.version import Version, list_with_steps
from runner.rundir.version_recorder import code_fingerprints, sources_of

log = logging.getLogger(__name__)

_KIND_NAMES = {"images": "data", "setting": "code", "file": "input", "argument": "config"}
_FORK = "run.resume=fork trains a run for the present version beside it"
_RESTART = "run.resume=restart moves the run aside and trains afresh"


def check_finished(directory: RunDirectory, version: Version, resume: str) -> None:
    """Raise if the result must not be printed for this version, and warn if it is not this version's alone."""
    if (stored := _read(directory)) is None:
        return
    changes = version.changes_since(directory, stored) + version.missing_files(stored)
    serious = [change for change in changes if change.kind in ("code", "data", "config")]
    key = digest([version.code.hashes, version.data, list(map(str, serious))])
    updated = stored
    if not changes:
        updated = stored if stored.syntax is not None else code_fingerprints(stored, version.code)
    elif all(change.is_missing for change in changes):
        log.warning("%s The result is from when it was there.", _summary(directory, changes))
    elif all(change.is_missing for change in serious):
        log.warning("%s The result is from before that. %s.", _summary(directory, changes), _FORK)
    elif resume == "force" or key in stored.accepted:
        log.warning(
            "%s The result is from before that, and run.resume=force has kept it.", _summary(directory, changes)
        )
        updated = replace(stored, accepted=sorted({*stored.accepted, key}))
    elif (result := directory.read_result() or {}).get("reason") == "diverged":
        ending = f"It diverged at step {result.get('step')} before that."
        raise UsageError(f"{_summary(directory, changes)} {ending} Choose: {_FORK}; {_RESTART}.")
    else:
        raise _refusal(directory, changes, "keeps the result")
    _warn_if_mixed(directory, stored)
    _warn_if_unrecorded(directory, stored, version)
    with contextlib.suppress(RunError):  # A finished run prints its result even from a directory that is read-only.
        store_code(directory, sources_of(version.code), updated.code)
        if updated != stored and (updated.syntax or updated.accepted):
            updated.write(directory)


def check_resume(
    directory: RunDirectory, version: Version, resume: str, may_have_finished: bool = False
) -> list[Change]:
    """Raise if the run must not go on under this version. Returns the changes that will affect its further steps.

    A run that `may_have_finished` has lost its result, which other code must not write again.
    """
    if (stored := _read(directory)) is None:
        return [Change("data", "fingerprints.json", "was lost")] if version.code.hashes or version.data else []
    changes = version.changes_since(directory, stored)
    # A resume does not read again what the first weights came from. A changed file is marked as rewritten instead.
    effective = [change for change in changes if change.kind not in ("input", "file")]
    if changes and resume == "force":
        log.warning("%s Going on, because of run.resume=force.", _summary(directory, changes))
    elif any(
        change.kind in ("data", "config") or (change.kind == "images" and change.is_missing) for change in changes
    ):
        raise _refusal(directory, changes, "resumes")
    elif may_have_finished and any(change.kind == "code" for change in changes):
        raise _refusal(directory, changes, "tests its weights with the present code")
    elif effective:
        advice = f"{_FORK}; {_RESTART}"
        log.warning("%s Resuming with the change, as run.resume=force would; %s.", _summary(directory, changes), advice)
    elif any(change.kind == "file" for change in changes):
        log.warning(
            "%s Resuming, since the run may have written that itself; %s.", _summary(directory, changes), _RESTART
        )
    elif changes:
        log.warning("%s The run goes on from its checkpoint. %s.", _summary(directory, changes), _FORK)
    _warn_if_mixed(directory, stored)
    _warn_if_unrecorded(directory, stored, version)
    return effective


def _read(directory: RunDirectory) -> Fingerprints | None:
    if (stored := Fingerprints.read(directory)) is None:
        log.warning("%s is missing or damaged, so changes to the data or code cannot be seen.", directory.fingerprints)
    return stored


def _summary(directory: RunDirectory, changes: Sequence[Change]) -> str:
    kinds = list(dict.fromkeys(_KIND_NAMES.get(change.kind, change.kind) for change in changes))
    verb = "is not what it was" if len(kinds) == 1 else "are not what they were"
    return f"The {' and '.join(kinds)} of {directory} {verb}: {list_first_few(changes)}."


def _refusal(directory: RunDirectory, changes: Sequence[Change], forced: str) -> UsageError:
    order = " That order decides the first weights, but is no part of the id." * (changes[0].kind == "config")
    fork = "" if all(change.is_missing for change in changes) else f"{_FORK}; "  # It would find this very run.
    return UsageError(
        f"{_summary(directory, changes)}{order} Undo the change, or choose: "
        f"{fork}run.resume=force {forced} all the same; {_RESTART}."
    )


def _warn_if_mixed(directory: RunDirectory, stored: Fingerprints) -> None:
    if stored.rewritten:
        log.warning(
            "%s changed before %s had finished. Unless the run only writes to it, "
            "its scores belong to no single version of it; %s.",
            list_first_few(stored.rewritten),
            directory,
            _RESTART,
        )
    if stored.changes:
        history = list_with_steps(stored.changes)
        log.warning(
            "The scores of %s belong to no single version of its code and data: %s. %s.", directory, history, _FORK
        )


def _warn_if_unrecorded(directory: RunDirectory, stored: Fingerprints, version: Version) -> None:
    settings = [name for name in version.code.extra_hashes if not name.startswith("__main__.")]
    if settings and stored.extra_hashes is None:
        log.warning(
            "This program sets %s. %s is of an earlier release, which did not record whether it was trained so. %s.",
            *(list_first_few(settings), directory, _RESTART),
        )
