"""The runs that a job could take its first steps from. It imports no torch.

A run that may give steps has `.course-<family>.json`, by which it is found with one look into each directory. Whether
it can be trusted is in its provenance, since every release adds to that at each attempt.
"""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runner import typed
from runner.config import Job
from runner.errors import UsageError
from runner.hazards.history import (
    changed_opened_files,
    read_changed_model_files,
    read_node_differences,
    read_stale_caches,
)
from runner.rundir.directory import RUN_NAME, RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.json_files import read_json, write_json
from runner.rundir.provenance import read_attempts
from runner.rundir.version import Version
from runner.sharing.branches import saved_steps
from runner.sharing.course import Course
from runner.sharing.eligibility import family_of, takes_up_to

RECORD = "sharing"
"""The key in an attempt's provenance. Only a run that nothing outside its id has touched has it in its last attempt."""


@dataclass(frozen=True)
class Offer:
    """A step of another run, up to which that run agrees with the job."""

    run: RunDirectory
    step: int
    path: Path | None
    """Its checkpoint. None stands for the last step that they have in common, which was not kept."""


def register(run: RunDirectory, family: str, course: Course) -> None:
    write_json(run.path / f".course-{family}.json", asdict(course))


def record_of(run: RunDirectory) -> dict[str, Any]:
    record = (read_attempts(run) or [{}])[-1].get(RECORD)
    return record if isinstance(record, dict) else {}


def offers(job: Job, course: Course, own: RunDirectory) -> list[Offer]:
    """The latest first. Nothing but their courses has been checked."""
    limit, found = takes_up_to(job)[0], []
    for run, other in _courses(own, family_of(job)):
        if saved := saved_steps(run):
            common = course.common_steps(other, saved[0][0] if limit is None else min(limit, saved[0][0]))
            found += [Offer(run, step, path) for step, path in saved if 0 < step <= common]
            found += [Offer(run, common, None)] if common >= course.min_saving and common not in dict(saved) else []
    return sorted(found, key=lambda offer: -offer.step)


def objection(run: RunDirectory, version: Version) -> str | None:
    """Why a run's steps are not those that `version` would train, as far as its records tell."""
    stored = Fingerprints.read(run)
    if not record_of(run) or stored is None or stored.changes or stored.accepted or stored.rewritten:
        return "it was forced, or resumed with other code, files, callbacks or settings"
    if stored.extra_hashes is None and (version.code.extra_hashes or version.task_and_data_files):
        return "it is of an earlier release, which recorded less of its code and its inputs"
    if files := changed_opened_files(run) or read_changed_model_files(run):
        return f"{files[0]} has changed"
    if caches := read_stale_caches(run):
        return f"it has read {caches[0]}, which may be a cache of earlier data"
    if differing := read_node_differences(run):
        return f"its nodes differed in {differing[0]}"
    changes = version.changes_since(run, stored)
    return str(changes[0]) if changes else None


def _courses(own: RunDirectory, family: str) -> Iterator[tuple[RunDirectory, Course]]:
    root = own.path.parent
    for name in sorted(os.listdir(root)) if root.is_dir() else ():
        file = os.path.join(root, name, f".course-{family}.json")
        if name != own.path.name and os.path.exists(file) and RUN_NAME.fullmatch(name):
            try:
                yield RunDirectory(root / name), typed.parse(Course, read_json(file), "")
            except UsageError:
                continue
