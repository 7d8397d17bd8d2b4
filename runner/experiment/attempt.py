"""One attempt at a run: build it, restore it and train it."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.config import Config, Job
from runner.data.devices import choose_device
from runner.distributed.context import Distributed
from runner.errors import Diverged, Interrupted, UsageError
from runner.experiment import hazard_checks
from runner.experiment.build import Components, build_components, build_runner
from runner.experiment.checkpoint_setup import hint_at_storing_once
from runner.experiment.isolation import isolated_torch
from runner.experiment.restoring import load_from_rank_zero, starting_schemas
from runner.experiment.starting_point import StartingPoint, read_starting_point
from runner.hazards.history import warn_of_history
from runner.hazards.open_watch import OpenWatch
from runner.loggers.logger import Logger
from runner.model.description import describe_model
from runner.rundir.directory import RunDirectory, same_command
from runner.rundir.forks import announce_if_fork
from runner.rundir.identity import run_id
from runner.rundir.provenance import record_attempt
from runner.rundir.tags import with_stored_tags_and_notes
from runner.rundir.version_recorder import VersionRecorder
from runner.sharing.shared_steps import Sharing
from runner.signals import deferring_stop_signals
from runner.train.runner import Runner
from runner.train.step import TrainStep

log = logging.getLogger(__name__)


def attempt(
    job: Job,
    directory: RunDirectory,
    recorder: VersionRecorder | None,
    distributed: Distributed,
    callbacks: Sequence[Any],
    began: float,
    on_new_run: Callable[[Job], None] | None,
    extra_loggers: Sequence[Logger] = (),
) -> dict[str, Any]:
    """Every rank calls this, while rank 0 holds the lock and has the recorder."""
    config, run = job.config, job.config.run
    with distributed.run_on_all_ranks():
        device = choose_device(run.device, distributed.world.local_rank)
    node_differences = hazard_checks.compare_nodes_before_build(job, recorder, distributed)
    if run.parallel == "fsdp" and distributed.world_size == 1:
        log.info("run.parallel=fsdp: one process holds the whole model. To shard it, start several with torchrun.")
    with isolated_torch(config, device, job.code), contextlib.ExitStack() as cleanup:
        if run.profile and distributed.is_rank_zero:
            from runner.performance.profiling import Profiler

            callbacks = [*callbacks, cleanup.enter_context(contextlib.closing(Profiler(directory.path / "profile")))]
        start = read_starting_point(job, directory, device, distributed)
        components, open_watch = _build_components(job, start, recorder, device, distributed, callbacks)
        components.parallel.check_directory(directory.path)
        with distributed.run_on_all_ranks():
            loggers = [*extra_loggers, *hazard_checks.watch_files_of_task(job, directory, open_watch)]
            runner = build_runner(job, components, directory, recorder, distributed, began, loggers)
            hazards = hazard_checks.record_hazards(job, components, recorder, open_watch) if recorder else {}
            sharing = _build_sharing(job, directory, runner, components, start, hazards)
        cleanup.callback(runner.checkpointer.saver.close)
        if node_differences := node_differences + hazard_checks.compare_nodes_after_build(job, components, runner):
            hazards["node_differences"] = node_differences

        start.shared = distributed.keep_on_rank_zero(lambda: sharing.find(start.own_step, start.checkpoint))
        starts_from_other_run = distributed.run_on_rank_zero(lambda: start.other_run is not None)
        _restore(runner, config, components, start)

        with distributed.run_on_all_ranks():
            if recorder:  # Only rank 0 has one.
                _record_version(recorder, runner, components, start)
                _record_config(job, directory, components, None if start.shared else on_new_run)
                _record_attempt(job, directory, components, runner, start, sharing.record(start.shared) | hazards)
                warn_of_history(directory, has_read_source=bool(start.warm_start))
                runner.reporter.open(start.own_step, start.other_run.history if start.other_run else [], cleanup)
                hint_at_storing_once(run.checkpoint, components.best)
                _update_outputs(runner, start.checkpoint)
                _announce(directory, components, runner, start.checkpoint)
        start = StartingPoint()  # This frees the states, which can be as large as the model.
        return _train_deferring_signals(runner, directory, run.resume, save_first=starts_from_other_run)


def _build_components(
    job: Job,
    start: StartingPoint,
    recorder: VersionRecorder | None,
    device: torch.device,
    distributed: Distributed,
    callbacks: Sequence[Any],
) -> tuple[Components, OpenWatch | None]:
    """Rank 0 also gets the watch that has seen which files the user's code read meanwhile."""
    schema, inherited_schema = distributed.run_on_rank_zero(
        lambda: starting_schemas(job.config, start.checkpoint, start.warm_start)
    )
    hazard_checks.clear_function_caches(job, recorder, distributed)
    open_watch = hazard_checks.build_open_watch(recorder) if recorder else None
    with open_watch.watching() if open_watch else contextlib.nullcontext():
        return build_components(job.config, device, distributed, schema, inherited_schema, callbacks), open_watch


def _build_sharing(
    job: Job,
    directory: RunDirectory,
    runner: Runner,
    components: Components,
    start: StartingPoint,
    hazards: dict[str, Any],
) -> Sharing:
    data, example, numerics, parallel = components.data, components.example, components.numerics, components.parallel
    source_monitor = start.warm_start.other_monitor(components.best) if start.warm_start else None
    return Sharing(
        job, directory, runner, data, example, numerics, parallel, hazards.get("unnamed_code"), source_monitor
    )


def _train_deferring_signals(runner: Runner, directory: RunDirectory, resume: str, save_first: bool) -> dict[str, Any]:
    """Train until the run ends or pauses. A stop signal waits for the end of its step, and for a checkpoint."""
    with deferring_stop_signals(runner.policy.on_signal):
        if save_first:
            runner.checkpointer.save()  # From here on, the run does not need the one that it started from.
            runner.checkpointer.wait()
        try:
            result = runner.run()
        except Diverged:
            runner.reporter.loggers.sync()  # A rerun reports this outcome, so it needs its version on record.
            raise
        if signum := runner.policy.agree_on_signal():
            advice = "see its result" if result["status"] == "finished" else "continue"
            log.info("Saved at step %d in %s. Run %s to %s.", runner.step, directory, same_command(resume), advice)
            raise Interrupted(signum)
    return result


def _restore(runner: Runner, config: Config, components: Components, start: StartingPoint) -> None:
    load_from_rank_zero(runner, config, components.parallel, *start.to_load())
    if runner.step >= runner.progress.steps and not runner.progress.ended:
        error = UsageError(
            f"train.epochs: the run starts at step {runner.step}, but its budget is {runner.progress.steps} steps. "
            "The budget counts the steps already done, so raise train.epochs or train.max_steps."
        )
        raise runner.distributed.raised_on_all_ranks(error)


def _record_version(recorder: VersionRecorder, runner: Runner, components: Components, start: StartingPoint) -> None:
    if start.warm_start and start.warm_start.fingerprint:
        recorder.note_source(start.warm_start.fingerprint)
    runner.reporter.result.note_changes(recorder.begin(runner.step, components.data.files))


def _record_config(
    job: Job, directory: RunDirectory, components: Components, on_new_run: Callable[[Job], None] | None
) -> None:
    """Write config.yaml and model.json. A new run is announced first."""
    if not directory.result.exists() and not directory.has_checkpoint():
        announce_if_fork(directory, job.config.name, run_id(job.raw))
        if on_new_run:
            on_new_run(job)
    directory.write_config(with_stored_tags_and_notes(job.raw, directory))
    directory.write_description(describe_model(job.raw, components.data.schema))


def _record_attempt(
    job: Job,
    directory: RunDirectory,
    components: Components,
    runner: Runner,
    start: StartingPoint,
    from_features: dict[str, Any],
) -> None:
    """Add this attempt to provenance.json."""
    test_loader = runner.validation.test_loader
    provenance = {
        "step": start.own_step,
        "overrides": job.overrides,
        **({"config_flags": job.config_flags} if job.config_flags else {}),
        "choices": job.choices,
        "composed_at": job.composed_at,
        **{key.removeprefix("run.").replace(" ", "_"): value for key, value in components.numerics.items()},
        "graph": not isinstance(components.train_step, TrainStep) and job.config.run.graph,
        "device": str(components.loader.device),
        "placement": components.loader.placement,
        "workers": components.loader.workers,
        "log_every": job.config.run.log_every,
        "eval_batch_size": test_loader and test_loader.batch_size,
        **from_features,
    }
    if start.warm_start:
        provenance |= start.warm_start.record(directory, components.best.monitor)
        if not start.shared:  # A replay could not work out later whether the source's best weights were kept.
            provenance["inherits_best"] = components.best.weights is not None
    record_attempt(directory, provenance)


def _update_outputs(runner: Runner, checkpoint: dict[str, Any] | None) -> None:
    """Bring result.json and weights/ to the restored state."""
    if checkpoint:
        runner.checkpointer.finish_restored_commit(checkpoint)
    else:
        runner.reporter.result.write_progress(0, None, {})


def _announce(
    directory: RunDirectory, components: Components, runner: Runner, checkpoint: dict[str, Any] | None
) -> None:
    """Say what is about to happen."""
    if checkpoint:
        log.info("Resuming %s at step %d of %d.", directory, runner.step, runner.progress.steps)
        before, numerics = ({"run.parallel": "ddp"} | side for side in (checkpoint["setting"], components.numerics))
        if changes := [f"{key} {before[key]} -> {now}" for key, now in numerics.items() if before.get(key, now) != now]:
            if before.get("sampler order") != numerics.get("sampler order"):
                lead = "The sampler does not draw the order that it drew before, so the rows and the bits differ"
            else:
                lead = "The rows and the schedule go on as before, but the bits may differ"
            log.warning("%s: %s.", lead, "; ".join(changes))
        return
    for note in components.data.notes:
        log.info("%s", note)
    for warning in components.data.warnings:
        log.warning("%s", warning)
    log.info("%s", "\n".join(components.data.describe(max_columns=20)))
    log.info("Training in %s on %s.", directory, components.loader.device)
