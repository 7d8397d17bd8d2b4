"""How a new run's config, code and data differ from its source's, and which state is left out for that."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.config import Job
from runner.custom_schedules.torch_scheduler import drop_plateau_state
from runner.datasets.parts.files import fingerprint_paths
from runner.errors import list_first_few
from runner.finetune.parent import ParentState
from runner.hazards.history import changed_opened_files, doubts_of_steps
from runner.hazards.mixed_source import MIXED_SOURCE_KEY, code_differing_between_runs, in_modules_of
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import CODE_KINDS, Fingerprints
from runner.rundir.identity import canonical, config_diff
from runner.rundir.other_inputs import fingerprint_arguments
from runner.rundir.provenance import last_recorded, read_attempts
from runner.rundir.version import (
    code_edited_since,
    differences,
    image_change,
    list_with_steps,
    with_late_files,
)
from runner.rundir.version_recorder import code_fingerprints
from runner.schedule.scheduler import drop_curve_state
from runner.task import MAIN_PHASE

log = logging.getLogger(__name__)

_DATA_KINDS = ("data", "images")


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
    run, old = parent.run, stored_groups(parent.run)

    def differs(key: str) -> str | None:
        if key not in old:
            return f"{run} has no readable config.yaml, so its {key} cannot be compared with this run's"
        return f"the {key} differs" if config_diff({key: old[key]}, {key: job.raw.get(key)}) else None

    data = differs("data") or changed_files(job, run) or inputs.get("data")
    if data := data or _changed_later(parent, _DATA_KINDS, parent.step):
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
        or _changed_later(parent, CODE_KINDS, parent.step)
    ):
        leave_out(state, ["best"], f"scores may not compare: {scores}")
        for name, schedule in state.get("scheduler", {}).items():
            if drop_curve_state(schedule) or drop_plateau_state(schedule):  # A plateau's state holds such a score.
                log.info(
                    "init.source: its state of scheduler.%s is left out, so a plateau there starts again from its "
                    "initial value. Its scores may not compare: %s.",
                    *(name, scores),
                )
    elif change := _changed_later(parent, _DATA_KINDS + CODE_KINDS, parent.state["best"]["step"] or parent.step):
        leave_out(state, ["best"], f"{change} after its best step")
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
    attempts = read_attempts(parent.run)
    found = list_with_steps(earlier) or last_recorded(attempts, MIXED_SOURCE_KEY)
    return found or "; ".join(doubts_of_steps(attempts, parent.step)) or None


def _scored_rows(train: Mapping[str, Any]) -> Any:
    """What decides which of the validation rows are scored."""
    limit, debug = train.get("limit_val_batches"), train.get("debug")
    return (limit, debug, train.get("batch_size")) if limit or debug else None


def stored_groups(run: RunDirectory) -> dict[str, Any]:
    """The run's config. If that is lost, model.json still has its data, loss and task."""
    return run.read_config_fast() or run.read_description() or {}


def changed_files(job: Job, run: RunDirectory) -> str | None:
    """How the data that both runs name has changed since the source read it."""
    if (stored := Fingerprints.read(run)) is None:
        return f"{run.fingerprints} is lost and the data may have changed" if _shares_files(job, run) else None
    now = fingerprint_paths(job.config.data)
    then = {path: value for path, value in stored.data.items() if path in now and value is not None}
    if changes := list(differences("data", then, {path: now[path] for path in then})):
        return list_first_few(changes)
    return str(images) if then and (images := image_change(run, stored)) else None


def changed_inputs_by_group(job: Job, run: RunDirectory) -> dict[str, str]:
    """By config group, how a file that is an argument of its code has changed since the source read it."""
    stored = Fingerprints.read(run)
    then = {key: entry for key, entry in stored.inputs.items() if not entry.get("rewritten")} if stored else {}
    now = fingerprint_arguments(job.raw, then)
    changed = (key for key in sorted(now) if then[key]["hash"] != now[key]["hash"])
    return {key.partition(".")[0]: f"{then[key]['path']} has changed" for key in changed}


def _shares_files(job: Job, run: RunDirectory) -> bool:
    old = stored_groups(run).get("data")
    return bool(job.config.data.paths()) and canonical(old, "data") == canonical(job.raw["data"], "data")


def _changed_code(job: Job, parent: ParentState) -> str | None:
    """How the user's code that both runs use has changed."""
    edited = code_edited_since(parent.trained_with, job.code) if job.code else ()
    return list_first_few([f"{label} has changed" for label in sorted(edited)]) or None


def other_code(job: Job, parent: ParentState) -> list[str]:
    """Where the new run's code differs from that of the source's step. This includes constants and late imports."""
    then = parent.trained_with
    if job.code is None or then.extra_hashes is None:  # An older run has no record of constants.
        return sorted(code_edited_since(then, job.code)) if job.code else []
    now = code_fingerprints(then, with_late_files(then, job.code))
    return in_modules_of(then, code_differing_between_runs(then, now))


def _changed_later(parent: ParentState, kinds: tuple[str, ...], step: int) -> str | None:
    """A state may belong to an earlier version than the hashes that the run has kept for it."""
    changes = parent.trained_with.changes
    later = [change["what"] for change in changes if change["kind"] in kinds and change["step"] >= step]
    return list_first_few(later) or None
