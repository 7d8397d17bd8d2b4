"""Warning that a new run may be scored on rows that its source trained on, or may repeat or skip rows."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.config import Config, Job
from runner.data.loader import Loader
from runner.data.order import count_batches
from runner.datasets.parts.files import fingerprint_paths
from runner.errors import list_first_few
from runner.finetune.differences import changed_files, stored_groups
from runner.hazards.moved_rows import MOVED_ROWS_KEY
from runner.model.origin import Origin
from runner.model.split_changes import draws_split, split_changes, with_named_target
from runner.overrides import as_override
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import single_hash
from runner.rundir.provenance import last_recorded, read_attempts
from runner.samplers.options import has_token_budget, parse_sampler

log = logging.getLogger(__name__)


def warn_if_splits_mix(job: Job, run: RunDirectory) -> str | None:
    """A split is drawn from all the rows, so a few more rows move many others. Returns the cause that it warned of."""
    data = stored_groups(run).get("data")
    cause = _changed_split(job, data, run.read_description()) or changed_files(job, run)
    return _warn_of_moved_rows(job, run, cause or _inherited_doubt(job, data, run.path))


def warn_if_export_had_other_data(job: Job, export: Path, description: Mapping[str, Any]) -> str | None:
    origin, now = Origin.read(export), fingerprint_paths(job.config.data)
    then = origin.fingerprints.data if origin else {}
    changed = [path for path, value in now.items() if value and path in then and then[path] != single_hash(value)]
    data = description.get("data")
    cause = _changed_split(job, data, description) or list_first_few([f"{path} has changed" for path in changed])
    return _warn_of_moved_rows(job, export, cause or _inherited_doubt(job, data, export))


def _inherited_doubt(job: Job, data: Any, source: Path) -> str | None:
    """A run with its source's data and split has the same doubt about its scores as that."""
    if split_changes(data, job.raw["data"]) is None:
        return None
    is_in_doubt = last_recorded(read_attempts(source), MOVED_ROWS_KEY) or (
        (origin := Origin.read(source)) and origin.other_data
    )
    return "its weights may also come from another version or split of this data" if is_in_doubt else None


def _changed_split(job: Job, data: Any, description: Mapping[str, Any] | None) -> str | None:
    """Whether the source divided the same data in another way, such as another fold."""
    keys = split_changes(with_named_target(data, description), job.raw["data"])
    return f"{'.'.join(keys[0].split('.')[:2])} differs" if keys else None


def _warn_of_moved_rows(job: Job, source: object, cause: str | None) -> str | None:
    if not cause or not any(draws_split(job.raw["data"], name) for name in ("val", "test")):
        return None
    log.warning(
        "init.source: %s, so rows that %s trained on may have moved into the validation or test split, and this "
        "run's scores may be too good. Score it on rows that neither run has seen: runner evaluate RUN FILE.",
        *(cause, source),
    )
    return cause


def warn_if_rows_shift(old: Mapping[str, Any], config: Config, step: int, loader: Loader, parts: Sequence[str]) -> None:
    """The place in the data follows from the step, so under another batch size the same step is another place.

    `parts` are those that the run loads.
    """
    afresh = shlex.quote(as_override("init.parts", [part for part in parts if part not in ("progress", "best")]))
    rows, sizes = loader.rows, (old["train"]["batch_size"], config.train.batch_size)
    if not rows or loader.placement == "stream":
        return  # A stream's place is part of its state.
    samplers = parse_sampler(old.get("sampler")), config.sampler
    if any(sampler.kind == "custom" or has_token_budget(sampler) for sampler in samplers):
        if samplers[0] != samplers[1] or (config.sampler.kind == "custom" and sizes[0] != sizes[1]):
            log.warning(
                "init.source: its batches were cut in another way, so this run may repeat or skip rows: it starts "
                "%.1f epochs into its own order. To start a new count, use %s.",
                *(step / loader.sampler.steps_per_epoch, afresh),
            )
        return

    def rows_before_step(batch_size: int) -> int:
        size = rows if batch_size == -1 else batch_size
        epoch, position = divmod(step, count_batches(rows, size))
        return epoch * rows + position * size

    seen, counted = map(rows_before_step, sizes)
    if seen != counted:
        log.warning(
            "init.source: its %d steps at train.batch_size=%d took %d rows, but %d steps at %d count as %d. So this "
            "run %s %d rows. To start a new count, use %s.",
            *(step, sizes[0], seen, step, sizes[1], counted),
            *("repeats the last" if counted < seen else "skips the next", abs(seen - counted), afresh),
        )
