"""The code that trained a run up to some step, which is not its latest if it was resumed across an edit since."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import CODE_KINDS, Fingerprints
from runner.rundir.provenance import read_attempts


@dataclass(frozen=True)
class CodeAtStep:
    fingerprints: Fingerprints
    """The run's, with that code and without the `later_edits`."""
    later_edits: list[dict[str, Any]] = field(default_factory=list)
    folder: Path | None = None
    """The copy of that code, unless the run's latest is the same or differs only in constants that were set."""


def code_at_step(run: RunDirectory, latest: Fingerprints, step: int) -> CodeAtStep:
    """If the code of that step is not known for sure, the latest stays, with the changes that cast doubt on it."""
    later = [change for change in latest.changes if change["step"] >= step and change["kind"] in CODE_KINDS]
    if not later or _may_have_gone_back(run, later[0]["step"], step):
        return CodeAtStep(latest)
    folder = run.code_until(later[0]["step"])
    if (then := Fingerprints.read(RunDirectory(folder))) is None:
        return CodeAtStep(latest)
    earlier = replace(
        latest,
        code=then.code,
        syntax=then.syntax,
        extra_hashes=then.extra_hashes,
        late_files=then.late_files,
        changes=[change for change in latest.changes if change not in later],
    )
    was_edited = then.code_version != latest.code_version and any(change["kind"] == "code" for change in later)
    return CodeAtStep(earlier, later, folder if was_edited else None)


def _may_have_gone_back(run: RunDirectory, edit: int, step: int) -> bool:
    """Whether the run, having resumed at the step of an edit, later lost checkpoints and trained this step again."""
    starts = [attempt.get("step") for attempt in read_attempts(run)]
    return edit not in starts or any(isinstance(start, int) and start < step for start in starts[starts.index(edit) :])
