"""A run's state at any step. Runs are exact, so a step that has no checkpoint can be trained again."""

import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner import output_dir
from runner.config import CheckpointOptions, Job
from runner.data.devices import choose_device, named_tensors
from runner.distributed.context import Distributed
from runner.errors import Diverged, Interrupted, UsageError, explain_write_errors
from runner.experiment.build import build_components, build_runner
from runner.experiment.isolation import isolated_torch
from runner.experiment.parallel_setup import is_sharded
from runner.experiment.restoring import load_from_rank_zero, starting_schemas
from runner.finetune.parent import ParentState
from runner.finetune.warm_start import MONITOR_KEY, WarmStart, from_state, from_stored, source_path
from runner.hazards.mixed_source import warn_if_step_had_other_code
from runner.hazards.source_paths import warn_of_paths_in_source
from runner.loggers.console import ConsoleLogger
from runner.model.lost_keys import warn_of_lost_keys
from runner.model.stored import ModelAtStep
from runner.replay.history_check import HistoryCheck
from runner.replay.plan import ReplayPlan, needs_plan, plan_replay, remember
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import AnyPath
from runner.rundir.provenance import last_recorded
from runner.signals import deferring_stop_signals
from runner.state.broadcast import read_all
from runner.state.checkpoints import Checkpoints, LazyCheckpoints
from runner.state.tensor_file import checksum
from runner.train.ema import copy_average
from runner.train.runner import Runner
from runner.user_code.import_hook import importing_from
from runner.user_code.snapshot import CodeSnapshot

log = logging.getLogger(__name__)

_SCRATCH_PREFIX = ".replay-"
_RECORDED_OPTIONS = ("threads", "compile", "channels_last", "deterministic", "graph", "blocks")


def read_warm_start(job: Job, device: torch.device, distributed: Distributed, scratch: Path) -> WarmStart | None:
    """What the `init` keys give a new run. Every rank calls this, and rank 0 gets it.

    A replay works in a folder inside `scratch`.
    """
    step, lazy = job.config.init.step, is_sharded(job.config.run, distributed)
    if job.config.init.source is None:
        return None
    if step is None or not distributed.run_on_rank_zero(lambda: needs_plan(job)):
        return distributed.keep_on_rank_zero(lambda: from_stored(job, lazy))
    whole = distributed.keep_on_rank_zero(lambda: plan_replay(RunDirectory(source_path(job)), step, job.code, lazy))
    outline = distributed.run_on_rank_zero(lambda: whole and whole.without_tensors())
    plan = whole or outline
    assert plan
    state = _state_of(plan, device, distributed, scratch, lazy)
    return distributed.keep_on_rank_zero(lambda: from_state(job, ParentState(plan.run, state)))


def state_at_step(
    run_directory: AnyPath, step: int, device: str = "auto", code: CodeSnapshot | None = None
) -> dict[str, Any]:
    """A run's whole state at this step, by a replay in this process alone if need be."""
    return _state_in_this_process(plan_replay(RunDirectory(os.path.expanduser(run_directory)), step, code), device)


def model_at_step(run_directory: AnyPath, step: int, device: str = "auto") -> ModelAtStep:
    """The model at the end of this step, with the EMA's weights if the run has one. They are on the CPU."""
    plan = plan_replay(RunDirectory(os.path.expanduser(run_directory)), step)
    warn_if_step_had_other_code(plan.run, step)
    state = _state_in_this_process(plan, device)
    weights, best = state["model"], state["best"]
    if ema := state.get("ema"):
        copy_average(ema, weights)
    scheduled = best.get("scheduled" if best["step"] == step else "scheduled_last")
    # A callback may have changed the weights after the step's validation.
    is_best = best["step"] == step and _checksums(weights) == _checksums(best["weights"])
    return ModelAtStep(weights, scheduled, plan.run, step, is_best, was_replayed=plan.replay is not None)


def _checksums(weights: Any) -> dict[str, str]:
    return {name: checksum(tensor) for name, tensor in named_tensors(weights)}


def _state_in_this_process(plan: ReplayPlan, device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return _state_of(plan, choose_device(device), Distributed(), Path(scratch))


def _state_of(
    plan: ReplayPlan, device: torch.device, distributed: Distributed, scratch: Path, lazy: bool = False
) -> dict[str, Any]:
    """Only rank 0 can rely on the value."""
    if plan.replay is None:
        assert plan.base is not None
        return plan.base
    if plan.replay.world_sizes == {distributed.world_size}:
        return _replay(plan, device, distributed, scratch, lazy)
    if plan.replay.world_sizes == {1}:
        whole = replace(plan, base=read_all(plan.base)) if lazy else plan  # One process had room for it before.
        return distributed.keep_on_rank_zero(lambda: _replay(whole, device, Distributed(), scratch, lazy)) or {}
    sizes = " and ".join(map(str, sorted(plan.replay.world_sizes)))
    advice = (
        f"Branch under torchrun with as many. {plan.how_to_save_step()}" if len(plan.replay.world_sizes) == 1 else ""
    )
    refusal = plan.refusal(f"its bits depend on the number of processes that trained it, which was {sizes}", advice)
    raise distributed.raised_on_all_ranks(refusal)


def _replay(
    plan: ReplayPlan, device: torch.device, distributed: Distributed, scratch: Path, lazy: bool
) -> dict[str, Any]:
    assert plan.replay
    replay, recorded = plan.replay, plan.replay.attempt_of(plan.replay.start + 1)
    job = replay.job.with_run_options(
        **{key: recorded[key] for key in _RECORDED_OPTIONS if key in recorded},
        parallel=recorded.get("parallel", "ddp"),
        checkpoint=CheckpointOptions(
            every_seconds=None, frozen="always" if "parallel" in recorded else replay.job.config.run.checkpoint.frozen
        ),
        max_time=None,
        resume="force",  # Callbacks that were passed to `runner.run` have state in the checkpoint, but no config.
    )
    device = torch.device("cpu") if recorded.get("device") == "cpu" else device
    log.info("%s", plan)
    warn_of_lost_keys(plan.run, job.raw, groups=job.raw)
    warn_of_paths_in_source(plan.base or {}, plan.run, "the replay")
    if callbacks := ", ".join(str(node.get("_target_")) for node in job.config.callbacks):
        log.info("The replay calls %s again. What that writes outside run.dir is written again.", callbacks)
    if not replay.lines and replay.weights is None:
        log.warning("%s has no line of metrics and no checkpoint that the replay can be checked against.", plan.run)
    with contextlib.ExitStack() as cleanup:
        folder = Path(distributed.run_on_rank_zero(lambda: cleanup.enter_context(_temporary_folder(plan.run, scratch))))
        cleanup.enter_context(importing_from(job.code or CodeSnapshot()))
        cleanup.enter_context(output_dir.set_to(folder))
        cleanup.enter_context(isolated_torch(job.config, device, job.code))
        cleanup.enter_context(_naming_the_replay(plan, replay.start))
        check = HistoryCheck(plan, device)
        try:
            runner = _restored_runner(job, plan.base, check, device, distributed, folder)
        except UsageError as error:
            raise plan.refusal(f"its own config fails now ({error})") from error
        cleanup.callback(runner.checkpointer.saver.close)
        state = _train_and_check(plan, runner, check, lazy)
    # A lazy state would keep its deleted files open, and a doubtful one needs its warning each time.
    if distributed.is_rank_zero and not lazy and not check.is_in_doubt:
        remember(plan, state)
    return state


@contextlib.contextmanager
def _naming_the_replay(plan: ReplayPlan, start: int) -> Iterator[None]:
    """An error in the user's code keeps its traceback, and gets a last line that says where that code was running."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This was a replay of {plan.run}. It began at step {start}, in an empty, temporary run.dir.")
        raise


def _temporary_folder(run: RunDirectory, scratch: Path) -> tempfile.TemporaryDirectory[str]:
    """Its name ends with the run's id, so that the replay has that id. A callback may seed a generator with it."""
    for leftover in scratch.glob(f"{_SCRATCH_PREFIX}*"):  # A replay that was killed could not remove its own.
        shutil.rmtree(leftover, ignore_errors=True)
    recorded = str((run.read_result() or {}).get("id", ""))  # The run's own directory may have been renamed.
    suffix = f"-{recorded if recorded.isalnum() else run.id}"
    with explain_write_errors(scratch):
        return tempfile.TemporaryDirectory(suffix, _SCRATCH_PREFIX, scratch, ignore_cleanup_errors=True)


def _restored_runner(
    job: Job,
    base: dict[str, Any] | None,
    check: HistoryCheck,
    device: torch.device,
    distributed: Distributed,
    folder: Path,
) -> Runner:
    warm_start = None if base else read_warm_start(job, device, distributed, folder)
    if warm_start:  # It must treat its source's best weights as the run did.
        monitor = last_recorded(check.replay.attempts, MONITOR_KEY)
        warm_start = replace(warm_start, monitor=monitor, best_was_kept=_kept_sources_best(check.plan))
    schemas = distributed.run_on_rank_zero(
        lambda: starting_schemas(job.config, base or _fitted(job, check.plan), warm_start)
    )
    components = build_components(job.config, device, distributed, *schemas, [check.callback])
    components.parallel.check_directory(folder)
    with distributed.run_on_all_ranks():
        loggers = [check, ConsoleLogger(components.progress, check.replay.until)] if distributed.is_rank_zero else []
        directory, began = RunDirectory(folder), time.monotonic()
        runner = build_runner(job, components, directory, None, distributed, began, loggers, check.is_logged)
    load_from_rank_zero(runner, job.config, components.parallel, base, warm_start)
    return runner


def _fitted(job: Job, plan: ReplayPlan) -> dict[str, Any] | None:
    """A table's schema holds the rules by which it was read, and a later release might fit another.

    Other data is fitted again, since that reads examples, which may advance a dataset's own generator.
    """
    description = plan.run.read_description() if job.config.data.kind == "table" else None
    return description if description and description.get("schema") else None


def _kept_sources_best(plan: ReplayPlan) -> bool:
    """An older run has no record of this. It kept them if its best step is not after its start.

    Otherwise they are taken as dropped, which can only delay early stopping, and so cannot cut the replay short.
    """
    assert plan.replay
    if recorded := [attempt["inherits_best"] for attempt in plan.replay.attempts if "inherits_best" in attempt]:
        return bool(recorded[-1])
    best_step = (plan.run.read_result() or {}).get("best_step")
    return isinstance(best_step, int) and best_step <= plan.replay.start


def _train_and_check(plan: ReplayPlan, runner: Runner, check: HistoryCheck, lazy: bool) -> dict[str, Any]:
    distributed, replay = runner.distributed, check.replay

    def saved_state() -> dict[str, Any]:
        found = (
            (LazyCheckpoints if lazy else Checkpoints)(runner.checkpointer.checkpoints.directory).load()
            if distributed.is_rank_zero
            else None
        )
        return found[1] if found else {}

    try:
        _train_until(plan.step, runner)
    except Diverged as error:
        cause = f"at step {error.step}, {error.cause}"
        raise distributed.raised_on_all_ranks(plan.refusal(cause, "Choose an earlier step.")) from error
    if runner.step != plan.step:
        departure = check.departure(runner.step, f"it is at step {runner.step} in place of {plan.step}")
        raise distributed.raised_on_all_ranks(departure)
    state = saved_state()
    if replay.until > plan.step:
        try:
            _train_until(replay.until, runner)
        except Diverged:
            pass  # The run itself may have diverged there. If not, a line is missed.
        except Exception as error:
            if check.last_line is None:
                raise
            check.report(replay.until, f"it fails at step {runner.step} with {error!r}")
    distributed.run_on_rank_zero(lambda: check.finish(saved_state()["model"] if replay.weights else None))
    return state


def _train_until(step: int, runner: Runner) -> None:
    """Train to this step and commit it. A signal ends the replay, and the next start repeats it."""
    if runner.step == step:
        runner.checkpointer.save()
        runner.checkpointer.wait()
    while runner.step < step and not runner.progress.ended:  # One of the run's callbacks may pause it on the way.
        runner.policy.continue_until(step)
        with deferring_stop_signals(runner.policy.on_signal):
            runner.train()
            if signum := runner.policy.agree_on_signal():
                log.info("The replay was stopped at step %d. The same command starts it again.", runner.step)
                raise Interrupted(signum)
