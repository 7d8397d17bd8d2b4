"""How to get a run's state at any step: where a replay starts, what it is checked against, and whether it can work."""

import copy
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.config import Job
from runner.data.devices import named_tensors
from runner.data.schema import Schema
from runner.errors import UsageError, list_first_few
from runner.finetune.parent import ParentState, is_checkpoint, read_first_intact, read_history
from runner.finetune.warm_start import WarmStart, from_state, from_stored, inherited_schema, source_path
from runner.hazards.mixed_source import code_differing_between_runs
from runner.model.description import describe_model, named_code
from runner.model.step_code import code_at_step
from runner.overrides import as_override
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.json_files import read_json
from runner.rundir.provenance import read_attempts
from runner.rundir.trust import require_trust
from runner.rundir.version import list_with_steps
from runner.state.checkpoints import Checkpoints
from runner.user_code.snapshot import CodeReader, CodeSnapshot

log = logging.getLogger(__name__)

_MAX_CACHED_BYTES = 2**30
_replayed: dict[tuple[str, int], dict[str, Any]] = {}
"""The states that this process has replayed, by `_cache_key` and step, for the next trials of a sweep."""


@dataclass(frozen=True)
class Replay:
    """The steps to train again, and all that is known of how the run took them."""

    job: Job
    start: int
    until: int
    """The wanted step, or the next one of which the run has left a line or a checkpoint to compare with."""
    lines: dict[int, dict[str, Any]]
    """The lines of metrics that the replay must log, by step."""
    weights: dict[str, Any] | None
    """The weights that it must have at `until`, if that step has no line."""
    attempts: list[dict[str, Any]]
    cache_key: str

    def attempt_of(self, step: int) -> dict[str, Any]:
        """The provenance of the attempt that trained this step last."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.get("step", 0) < step), {})

    @property
    def world_sizes(self) -> set[int]:
        firsts = [self.start + 1, *(attempt.get("step", 0) + 1 for attempt in self.attempts)]
        trained = [step for step in firsts if self.start < step <= max(self.until, self.start + 1)]
        return {self.attempt_of(step).get("world_size", 1) for step in trained}


@dataclass(frozen=True)
class ReplayPlan:
    run: RunDirectory
    step: int
    base: dict[str, Any] | None = field(repr=False)
    """The newest state at or before the step, or None if there is none."""
    replay: Replay | None = None

    def __str__(self) -> str:
        if self.replay is None:
            return f"{self.run} has a checkpoint at step {self.step}."
        start, extra = self.replay.start, self.replay.until - self.step
        origin = f"step {start}" if self.base else "its start"
        check = f", and {extra} more to check the result" if extra else ""
        steps = f"{self.step - start} step{'s' * (self.step - start != 1)} from {origin}{check}"
        return f"{self.run} has no checkpoint at step {self.step}, so it takes a replay of {steps}."

    def without_tensors(self) -> "ReplayPlan":
        """For the other ranks, which get their part of `base` only when they load it."""
        replay = self.replay and replace(self.replay, weights=None if self.replay.weights is None else {})
        return replace(self, base=self.base and {"progress": self.base["progress"]}, replay=replay)

    def how_to_save_step(self) -> str:
        branch = f"{as_override('init.source', str(self.run))} init.parts=all init.step={self.step}"
        options = f"run.pause_at={self.step + 1} run.checkpoint.keep=all"
        return f"Its command with {branch} {options} gives a run that has a checkpoint at this step."

    def refusal(self, cause: str, advice: str = "") -> UsageError:
        saved = ", ".join(map(str, list(Checkpoints(self.run.checkpoints).committed())[-12:]))
        others = f" These steps have checkpoints, and need no replay: {saved}." if saved else ""
        return UsageError(f"Step {self.step} of {self.run} cannot be replayed: {cause}. {advice}".rstrip() + others)


def needs_plan(job: Job) -> bool:
    """Whether `init.step` names a step of a run. A checkpoint's directory has only its own."""
    return job.config.init.step is not None and not is_checkpoint(source_path(job))


def preview_warm_start(job: Job) -> WarmStart | None:
    """A warm start with the schema and shapes of the real one, for a dry run. Nothing is replayed."""
    if job.config.init.step is None or not needs_plan(job):
        return None if job.config.init.source is None else from_stored(job)
    plan = plan_replay(RunDirectory(source_path(job)), job.config.init.step, job.code)
    if state := plan.base or read_first_intact(Checkpoints(plan.run.checkpoints).committed()):
        # What is left out, and the warnings, depend on the step.
        return from_state(job, ParentState(plan.run, state | {"progress": state["progress"] | {"step": plan.step}}))
    return WarmStart({}, {}, inherited_schema(job, read_json(plan.run.model)))


def plan_replay(run: RunDirectory, step: int, code: CodeSnapshot | None = None, lazy: bool = False) -> ReplayPlan:
    """Raise if the step cannot be had. Nothing is imported or trained. `code` is what the caller's own run imports.

    With `lazy`, the plan's tensors stay in their files.
    """
    if not run.path.is_dir() or not (run.has_checkpoint() or run.config.exists() or run.result.exists()):
        raise UsageError(
            f"{run} is not a run's directory, so it has no step {step}. Name a run, or leave the step out."
        )
    history, saved = read_history(run), Checkpoints(run.checkpoints).committed()
    base = read_first_intact({at: path for at, path in reversed(saved.items()) if at <= step}, lazy)
    plan = ReplayPlan(run, step, base)
    if base and base["progress"]["step"] == step:
        return plan
    last = _last_step(run, [*saved, *(line["step"] for line in history)])
    if not 0 <= step <= last:
        raise UsageError(f"{run} has no step {step}. Choose one from 0 to {last}, the last that it has trained.")

    job, attempts = _stored_job(plan, code), read_attempts(run)
    start = base["progress"]["step"] if base else _first_step(job, attempts)
    if step < start and job.config.init.step is not None:  # Up to its branch, this run is its source.
        return _plan_of_source(plan, job, code, lazy)
    _check_version(plan, job, start)
    if step < start:
        raise _began_later(plan, start, job.config.init.source or "")

    keys = {at: _cache_key(run, job, history, at) for at in {step, *(at for _, at in _replayed)} if start <= at <= step}
    if cached := [at for at, key in keys.items() if (key, at) in _replayed]:
        start = max(cached)
        plan = replace(plan, base=copy.deepcopy(_replayed[keys[start], start]))
        if start == step:
            return plan

    # What the run trained after its next edit is nothing to compare with.
    edits = Fingerprints.read_or_empty(run).changes
    next_edit = min((edit["step"] for edit in edits if edit["step"] > start), default=math.inf)
    later = {line["step"]: line for line in history if start < line["step"] <= next_edit}
    next_line = min((at for at in later if at >= step), default=None)
    until, weights = step if next_line is None else next_line, None
    following = {at: path for at, path in saved.items() if step < at <= next_edit}
    if next_line is None and (witness := read_first_intact(following, lazy)):
        until, weights = witness["progress"]["step"], witness["model"]
    if attempts:  # Release 1 recorded this only in the config, which is that of the last attempt.
        attempts[-1].setdefault("log_every", job.config.run.log_every)
    replay = Replay(job, start, until, _up_to(later, until), weights, attempts, keys[step])
    shorter = replace(replay, until=step, lines=_up_to(later, step), weights=None)
    # One process can shrug off an error in the further steps, and several cannot. So they take them only if they must.
    return replace(plan, replay=shorter if shorter.lines and replay.world_sizes != {1} else replay)


def _up_to(lines: dict[int, dict[str, Any]], step: int) -> dict[int, dict[str, Any]]:
    return {at: line for at, line in lines.items() if at <= step}


def _began_later(plan: ReplayPlan, start: int, source: str) -> UsageError:
    run_of_source = re.sub(r"/checkpoints/step-\d+/?$", "", source)  # As text, since it may be a URL.
    return plan.refusal(f"it began at step {start}, from {source}", f"Name {run_of_source} instead.")


def _plan_of_source(plan: ReplayPlan, job: Job, code: CodeSnapshot | None, lazy: bool) -> ReplayPlan:
    run, source = plan.run, job.config.init.source
    try:
        path = source_path(job, plan.step)
    except UsageError as error:
        cause = f"that step belongs to {source}, from which it branched at step {job.config.init.step}"
        advice = "Start from the directory that the branch was started from, put that run back, or name it instead."
        raise plan.refusal(f"{cause}, and which cannot be found", advice) from error
    if is_checkpoint(path):  # It has only its own step.
        raise _began_later(plan, job.config.init.step or 0, source or "")
    parent = RunDirectory(path)
    own = Fingerprints.read(run)
    if own is None:
        _check_version(plan, job, plan.step)
    # The run's own code and data do not matter for this step, but its source must still be the same run.
    changes = job.version().changes_since(run, own) if own else []
    if replaced := [change for change in changes if change.key == "init.source"]:
        raise plan.refusal(f"{replaced[0]} since it was trained", "Put that run back, or name it instead.")
    if own and (inherited := Fingerprints.read(parent)):
        then = code_at_step(parent, inherited, plan.step).fingerprints
        if differing := code_differing_between_runs(then, own):
            log.warning(
                "Step %d of %s was trained by %s, which had other code in %s.",
                *(plan.step, run, parent, list_first_few(differing)),
            )
    return plan_replay(parent, plan.step, code, lazy)


def remember(plan: ReplayPlan, state: dict[str, Any]) -> None:
    """Keep a copy of a replayed state. The oldest ones make room, but the newest stays whatever its size."""
    assert plan.replay
    _replayed[plan.replay.cache_key, plan.step] = copy.deepcopy(state)
    while len(_replayed) > 1 and _dense_bytes(list(_replayed.values())) > _MAX_CACHED_BYTES:
        del _replayed[next(iter(_replayed))]


def _dense_bytes(states: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for _, tensor in named_tensors(states))


def _cache_key(run: RunDirectory, job: Job, history: Sequence[dict[str, Any]], step: int) -> str:
    """It covers all that a replay to this step was checked against, so a source that has been replaced has another."""
    checked = history[: sum(line["step"] <= step for line in history) + 1]
    return digest([str(Path(run).resolve()), repr(job.raw), repr(Fingerprints.read(run)), checked])


def _last_step(run: RunDirectory, seen: Sequence[int]) -> int:
    result = run.read_result() or {}
    step = result["step"] if isinstance(result.get("step"), int) else 0
    return step - 1 if result.get("reason") == "diverged" else max([step, *seen])


def _first_step(job: Job, attempts: Sequence[dict[str, Any]]) -> int:
    init = job.config.init
    if init.parts != "all" and "progress" not in init.parts:
        return 0
    return init.step if init.step is not None else int(attempts[0].get("step", 0)) if attempts else 0


def _stored_job(plan: ReplayPlan, own: CodeSnapshot | None) -> Job:
    """The run's config, with the project's present code. The copy of the code in the run is never executed."""
    if not (raw := plan.run.read_any_config()):
        raise plan.refusal("its config.yaml is missing or damaged")
    try:
        job = Job.parse(raw, [], {})
    except UsageError as error:
        raise plan.refusal(f"its config.yaml is not valid ({error})") from error
    require_trust(plan.run, [*job.config.named_code(), *named_code(describe_model(raw, Schema((), None)))])
    # A process imports each module once, so both runs get the version that the caller's run has recorded.
    code = CodeReader(own.files.values() if own else ()).snapshot(job.config.named_code())
    if own:
        code = replace(code, late_files=own.late_files if own.hashes else {}, late_changes=own.late_changes)
    return replace(job, code=code)


def _check_version(plan: ReplayPlan, job: Job, start: int) -> None:
    version = job.version()
    if (stored := Fingerprints.read(plan.run)) is None:
        if version.code.hashes or version.data:
            raise plan.refusal("its fingerprints.json is missing or damaged, so its code and data cannot be checked")
        return
    then = code_at_step(plan.run, stored, max(plan.step, start + 1))
    if crossed := [change for change in then.fingerprints.changes if change["step"] > start]:
        cause = (
            f"it was resumed across a change ({list_with_steps(crossed)}), and the replay would start at step {start}"
        )
        raise plan.refusal(cause)
    # Only a replay from the start reads what the first weights came from.
    found = version.changes_since(plan.run, then.fingerprints)
    if changes := [change for change in found if change.kind != "input" or not plan.base]:
        if not version.code.main_hashes and any(change.name.startswith("__main__.") for change in changes):
            cause = "a script or notebook has trained it, and this process lacks that one's definitions"
            raise plan.refusal(cause, f"Branch from there. {plan.how_to_save_step()}")
        where = ", and start from the directory that the run was started from" * any(c.is_missing for c in changes)
        folder = f" The code of that step is in {then.folder}." if then.folder else ""
        raise plan.refusal(f"{list_first_few(changes)} since it was trained", f"Undo the change{where}.{folder}")
