"""What follows when a new run's config, code or data is not its source's: state is left out, or the user is warned."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config import Config, Job
from runner.custom_schedules.torch_scheduler import drop_plateau_state
from runner.data.loader import Loader
from runner.data.order import count_batches
from runner.datasets.parts.files import fingerprint_paths
from runner.errors import list_first_few
from runner.finetune.parent import ParentState
from runner.hazards.history import changed_opened_files
from runner.hazards.mixed_source import MIXED_SOURCE_KEY
from runner.hazards.moved_rows import MOVED_ROWS_KEY
from runner.model.origin import Origin
from runner.model.split_changes import draws_split, split_changes, with_named_target
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import single_hash
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.identity import canonical, config_diff
from runner.rundir.other_inputs import fingerprint_arguments
from runner.rundir.provenance import last_recorded, read_attempts
from runner.rundir.version import (
    code_differing_between_runs,
    code_edited_since,
    differences,
    images_now,
    late_files_now,
    list_with_steps,
)
from runner.rundir.version_recorder import code_fingerprints
from runner.samplers.options import has_token_budget, parse_sampler
from runner.schedule.scheduler import drop_curve_state
from runner.task import MAIN_PHASE

log = logging.getLogger(__name__)

_DATA, _CODE = ("data", "images"), ("code", "setting")


def leave_out(state: dict[str, Any], names: list[str], reason: str) -> None:
    if dropped := [name for name in names if state.pop(name, None)]:
        log.info("init.source: its state of %s is left out, because %s.", " and ".join(dropped), reason)


def without_hyperparameters(optimizers: Mapping[str, Any], job: Job, parent: ParentState) -> dict[str, Any]:
    """The source's optimizer states, as `OptimizerState` loads them under the new config's hyperparameters."""
    old, new = parent.run.read_config_fast() or {}, job.raw

    def differs(key: str) -> bool:
        return key in old and bool(config_diff({key: old[key]}, {key: new.get(key)}))

    # A phase may give its optimizer arguments, which then come from the task's config and code.
    has_phases = any(name.partition("/")[0] != MAIN_PHASE for name in optimizers)
    phases_differ = has_phases and (differs("task") or bool(_changed_code(job, parent)))
    is_reconfigured = differs("optimizer") or differs("scheduler") or phases_differ
    then, now = (canonical((config.get("optimizer") or {}) | {"lr": None}) for config in (old, new))
    return {
        name: saved
        | {
            "groups": [],
            "source_groups": saved["groups"],
            # If so, all that is no hyperparameter is taken from the groups. Otherwise only their known counters are.
            "has_same_arguments": then == now and not (phases_differ and "counter_keys" in saved),
            # If so, a wrapper's inner optimizers get their hyperparameters from this run too.
            "is_reconfigured": is_reconfigured,
            # Without a schedule, a learning rate that is not the config's has probably been set by a callback.
            "expects_same_lr": bool(old and not is_reconfigured and job.config.callbacks and not job.config.scheduler),
        }
        for name, saved in optimizers.items()
    }


def leave_out_stale(state: dict[str, Any], job: Job, parent: ParentState, inputs: Mapping[str, str]) -> None:
    """Drop the parts that only have a meaning under the source's config, code and data.

    `inputs` is what `changed_inputs_by_group` gives.
    """
    run, old = parent.run, _stored_groups(parent.run)

    def differs(key: str) -> str | None:
        if key not in old:
            return f"{run} has no readable config.yaml, so its {key} cannot be compared with this run's"
        return f"the {key} differs" if config_diff({key: old[key]}, {key: job.raw.get(key)}) else None

    data = differs("data") or _changed_files(job, run) or inputs.get("data")
    if data := data or _changed_later(parent, _DATA, parent.step):
        leave_out(state, ["loader"], data)
    if loss := data or differs("loss") or inputs.get("loss"):  # Class weights, say, are part of a loss's state.
        leave_out(state, ["loss"], loss)
    rows = _scored_rows(old.get("train") or {}) != _scored_rows(job.raw["train"])
    monitor = "" if (job.config.train.monitor or "val/").startswith("val/") else "callbacks"
    measure = "other rows were validated" if rows else monitor and differs(monitor)
    if (
        scores := loss
        or measure
        or differs("task")
        or inputs.get("task")
        or _changed_code(job, parent)
        or list_first_few([f"{path} has changed" for path in changed_opened_files(run)])
        or _changed_later(parent, _CODE, parent.step)
    ):
        leave_out(state, ["best"], f"scores may not compare: {scores}")
        for name, schedule in state.get("scheduler", {}).items():
            if drop_curve_state(schedule) or drop_plateau_state(schedule):  # A plateau's state holds such a score.
                log.info(
                    "init.source: its state of scheduler.%s is left out, so a plateau there starts again from its "
                    "initial value. Its scores may not compare: %s.",
                    *(name, scores),
                )
    elif change := _changed_later(parent, _DATA + _CODE, parent.state["best"]["step"] or parent.step):
        leave_out(state, ["best"], f"{change} after its best step")
    elif names := other_code(job, parent):
        # A plateau's state stays, since stored branches were trained with it and must replay to the same bits.
        leave_out(state, ["best"], f"scores may not compare: the code differs in {list_first_few(names)}")
    target = str(job.config.optimizer.get("_target_"))
    classes = {saved["class"] for saved in state.get("optimizer", {}).values()}
    old_target = str(old["optimizer"].get("_target_")) if "optimizer" in old else None
    is_same_class = old_target == target if old_target else target.split(".")[-1] in classes
    if not is_same_class:
        leave_out(state, ["optimizer"], "the optimizer is of another class")
    if not set(old.get("init", {}).get("freeze", ())) <= set(job.config.init.freeze):
        leave_out(state, ["optimizer", "ema"], "parameters that were frozen may now train")


def changes_within(parent: ParentState) -> str | None:
    """What the steps up to this state were resumed across, in the source or in a run that it went on from."""
    earlier = [change for change in parent.trained_with.changes if change["step"] < parent.step]
    return list_with_steps(earlier) or last_recorded(read_attempts(parent.run), MIXED_SOURCE_KEY)


def _scored_rows(train: Mapping[str, Any]) -> Any:
    """What decides which of the validation rows are scored."""
    limit, debug = train.get("limit_val_batches"), train.get("debug")
    return (limit, debug, train.get("batch_size")) if limit or debug else None


def warn_if_splits_mix(job: Job, run: RunDirectory) -> str | None:
    """A split is drawn from all the rows, so a few more rows move many others. Returns the cause that it warned of."""
    data = _stored_groups(run).get("data")
    cause = _changed_split(job, data, run.read_description()) or _changed_files(job, run)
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


def warn_if_rows_shift(old: Mapping[str, Any], config: Config, step: int, loader: Loader) -> None:
    """The place in the data follows from the step, so under another batch size the same step is another place."""
    rows, sizes = loader.rows, (old["train"]["batch_size"], config.train.batch_size)
    if not rows or loader.placement == "stream":
        return  # A stream's place is part of its state.
    samplers = parse_sampler(old.get("sampler")), config.sampler
    if any(sampler.kind == "custom" or has_token_budget(sampler) for sampler in samplers):
        if samplers[0] != samplers[1] or (config.sampler.kind == "custom" and sizes[0] != sizes[1]):
            log.warning(
                "init.source: its batches were cut in another way, so this run may repeat or skip rows: it starts "
                "%.1f epochs into its own order. To start a new count, leave `progress` out of init.parts.",
                step / loader.sampler.steps_per_epoch,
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
            "run %s %d rows. To start a new count, leave `progress` out of init.parts.",
            *(step, sizes[0], seen, step, sizes[1], counted),
            *("repeats the last" if counted < seen else "skips the next", abs(seen - counted)),
        )


def _stored_groups(run: RunDirectory) -> dict[str, Any]:
    """The run's config. If that is lost, model.json still has its data, loss and task."""
    return run.read_config_fast() or run.read_description() or {}


def _changed_files(job: Job, run: RunDirectory) -> str | None:
    """How the data that both runs name has changed since the source read it."""
    if (stored := Fingerprints.read(run)) is None:
        return f"{run.fingerprints} is lost and the data may have changed" if _shares_files(job, run) else None
    now = fingerprint_paths(job.config.data)
    then = {path: value for path, value in stored.data.items() if path in now and value is not None}
    if changes := list(differences("data", then, {path: now[path] for path in then})):
        return list_first_few(changes)
    has_other_images = then and stored.images and images_now(run) not in (stored.images, None)
    return "an image that the table names has changed" if has_other_images else None


def changed_inputs_by_group(job: Job, run: RunDirectory) -> dict[str, str]:
    """By config group, how a file that is an argument of its code has changed since the source read it."""
    stored = Fingerprints.read(run)
    then = {key: entry for key, entry in stored.inputs.items() if not entry.get("rewritten")} if stored else {}
    now = fingerprint_arguments(job.raw, then)
    changed = (key for key in sorted(now) if then[key]["hash"] != now[key]["hash"])
    return {key.partition(".")[0]: f"{then[key]['path']} has changed" for key in changed}


def _shares_files(job: Job, run: RunDirectory) -> bool:
    old = _stored_groups(run).get("data")
    return bool(job.config.data.paths()) and canonical(old, "data") == canonical(job.raw["data"], "data")


def _changed_code(job: Job, parent: ParentState) -> str | None:
    """How the user's code that both runs use has changed."""
    edited = code_edited_since(parent.trained_with, job.code) if job.code else ()
    return list_first_few([f"{label} has changed" for label in sorted(edited)]) or None


def other_code(job: Job, parent: ParentState) -> list[str]:
    """All in which the new run's code is not that of the source's step, with constants and late imports too."""
    then = parent.trained_with
    if job.code is None or then.extra_hashes is None:  # An older run has no record of constants.
        return sorted(code_edited_since(then, job.code)) if job.code else []
    with_late_files = replace(job.code, files=job.code.files | late_files_now(then, job.code))
    return code_differing_between_runs(then, code_fingerprints(then, with_late_files))


def _changed_later(parent: ParentState, kinds: tuple[str, ...], step: int) -> str | None:
    """A state may belong to an earlier version than the hashes that the run has kept for it."""
    changes = parent.trained_with.changes
    later = [change["what"] for change in changes if change["kind"] in kinds and change["step"] >= step]
    return list_first_few(later) or None
