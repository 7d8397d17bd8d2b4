"""Where an attempt looks for habits of the user's code that would give one run two scores."""

from typing import Any

from runner.config import Job
from runner.distributed.context import Distributed
from runner.experiment.build import Components
from runner.hazards.data_caches import clear_if_data_has_changed
from runner.hazards.first_rows import digest_rows, warn_if_other_rows
from runner.hazards.unnamed_code import record_classes_of
from runner.objects.nodes import LOOKUP
from runner.rundir.provenance import read_attempts
from runner.rundir.version_recorder import VersionRecorder
from runner.train.rollback import modules_in


def clear_stale_caches(job: Job, recorder: VersionRecorder | None, distributed: Distributed) -> None:
    """Every rank calls this before the data is read."""
    if job.code and job.config.data.named_code():
        fingerprints = distributed.run_on_rank_zero(lambda: recorder.fingerprints.data if recorder else {})
        clear_if_data_has_changed(fingerprints, job.code)


def record_unnamed_code(job: Job, components: Components) -> None:
    """Objects that were passed to `runner.run` need none of this, since their content is hashed with its code."""
    if job.code and LOOKUP not in job.config.named_code():
        parts = [components.model.module, components.model.loss, components.task]
        record_classes_of([*parts, *modules_in(parts), components.data.train.rows], job.code)


def check_dataset(job: Job, components: Components, recorder: VersionRecorder) -> dict[str, Any]:
    """Returns what this attempt's provenance is to hold for the next one."""
    if not job.config.data.named_code():
        return {}
    rows, run = digest_rows(components.data, components.example), recorder.directory
    if run.has_checkpoint() and not recorder.fingerprints.changes:  # A change has had a warning of its own.
        warn_if_other_rows([{}, *read_attempts(run)][-1], components.numerics["hardware"], rows)
    return {"first_rows": rows}
