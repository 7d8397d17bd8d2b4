"""A run that goes on from steps of its `init.source` which its own code and data have not trained."""

import logging

from runner.errors import list_first_few
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.provenance import read_attempts
from runner.rundir.version import changed_in_both
from runner.user_code.discovery import module_of

log = logging.getLogger(__name__)

MIXED_SOURCE_KEY = "mixed_source"
"""In provenance.json, the changes that those steps were resumed across, in words."""
OTHER_CODE_KEY = "other_code"
"""In provenance.json, the files and definitions in which the run began with other code than trained its first step."""


def warn_if_source_was_mixed(source: object, changes: str | None) -> None:
    if changes:
        log.warning(
            "init.source: the steps that this run takes from %s belong to no single version of its code and data: %s.",
            *(source, changes),
        )


def code_differing_between_runs(one: Fingerprints, other: Fingerprints) -> list[str]:
    """The files and definitions that two runs have both used, in other versions, and constants that one has set."""
    if one.syntax is None or other.syntax is None:
        return sorted(changed_in_both(one.code, other.code))
    names = changed_in_both(one.syntax, other.syntax) | changed_in_both(one.extra_hashes, other.extra_hashes)
    return sorted(names | (one.settings.keys() ^ other.settings.keys()))


def in_modules_of(run: Fingerprints, names: list[str]) -> list[str]:
    """Those of these files, definitions and constants that belong to a module which the run has used."""
    prefixes = ("__main__.", *(f"{module_of(label)}." for label in run.code))
    return [name for name in names if name in run.code or name.startswith(prefixes)]


def other_code_at(run: RunDirectory, step: int) -> list[str]:
    """What the run has recorded under `OTHER_CODE_KEY`, if this is the step that it began at."""
    for attempt in reversed(read_attempts(run)):
        if isinstance(names := attempt.get(OTHER_CODE_KEY), list):
            return list(map(str, names)) if step and attempt.get("step") == step else []
    return []


def doubt_of_first_step(run: RunDirectory, step: int) -> str | None:
    """A clause, if the run began at this step with other code than had trained it."""
    names = list_first_few(in_modules_of(Fingerprints.read_or_empty(run), other_code_at(run, step)))
    return f"took step {step} from its init.source, and it was trained with other code in {names}" if names else None


def warn_if_step_had_other_code(run: RunDirectory, step: int) -> None:
    if doubt := doubt_of_first_step(run, step):
        log.warning("%s %s.", run, doubt)
