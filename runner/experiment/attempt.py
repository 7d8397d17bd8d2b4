"""One attempt at a run: build it, restore it and train it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from runner.config import Config, Job
from runner.data.devices import choose_device
from runner.data.schema import Schema
from runner.distributed.context import Distributed
from runner.errors import Diverged, Interrupted, RunError, UsageError
from runner.experiment.build import Components, build_components, build_runner
from runner.finetune.warm_start import WarmStart, load_warm_start, read_warm_start
from runner.model.stored import describe_model
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import write_json
from runner.rundir.provenance import record_attempt
from runner.rundir.recorder import Recorder
from runner.seeds import derive_seed
from runner.signals import deferring_stop_signals
from runner.state.checkpoints import Checkpoints
from runner.state.rng import fork_rng, seed_all
from runner.train import backend
from runner.train.cuda_graph import CudaGraphStep
from runner.train.profiling import Profiler
from runner.train.runner import Runner

log = logging.getLogger(__name__)


def attempt(
    job: Job,
    directory: RunDirectory,
    recorder: Recorder | None,
    distributed: Distributed,
    callbacks: Sequence[Any],
    began: float,
    on_new_run: Callable[[Job], None] | None,
) -> dict[str, Any]:
    """Every rank calls this, while rank 0 holds the lock and has the recorder."""
    config, run = job.config, job.config.run
    with distributed.run_on_all_ranks():
        device = choose_device(run.device, distributed.world.local_rank)
    with isolated_torch(config, device), contextlib.ExitStack() as cleanup:
        if run.profile and distributed.is_rank_zero:
            callbacks = [*callbacks, cleanup.enter_context(contextlib.closing(Profiler(directory.path / "profile")))]
        checkpoint, warm_start = distributed.run_on_rank_zero(lambda: _read_starting_point(job, directory))
        schema, inherited = stored_schema(config, checkpoint), warm_start.schema if warm_start else None
        components = build_components(config, device, distributed, schema, inherited, callbacks)
        with distributed.run_on_all_ranks():
            runner = build_runner(job, components, directory, recorder, distributed, began)
            _restore(runner, config, checkpoint, warm_start)
        cleanup.callback(runner.checkpointer.saver.close)
        with distributed.run_on_all_ranks():
            if recorder:
                runner.reporter.result.note_changes(recorder.begin(runner.step, components.data.files))
                if on_new_run and not directory.result.exists():
                    on_new_run(job)
                _record_attempt(job, directory, components, runner.step)
                runner.reporter.loggers.open(runner.step, cleanup)
                _announce(directory, components, runner, checkpoint)
        with deferring_stop_signals(runner.policy.on_signal):
            if warm_start:
                runner.checkpointer.save()  # From here on, the run does not need its init.source.
                runner.checkpointer.wait()
            checkpoint = warm_start = None  # This frees them, and they can be as large as the model.
            try:
                result = runner.run()
            except Diverged:
                runner.reporter.loggers.sync()  # A rerun reports this outcome, so it needs its version on record.
                raise
            if signum := runner.policy.agree_on_signal():
                advice = "see its result" if result["status"] == "finished" else "continue"
                log.info("Saved at step %d in %s. Run the same command to %s.", runner.step, directory, advice)
                raise Interrupted(signum)
        return result


@contextlib.contextmanager
def isolated_torch(config: Config, device: torch.device) -> Iterator[None]:
    """Set torch up for a run, and restore it and the generators afterwards."""
    tf32 = config.train.precision != "fp32"
    with backend.torch_settings(device, deterministic=config.run.deterministic, tf32=tf32), fork_rng(device):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not backend.is_out_of_memory(error):
                raise
            raise RunError(
                f"Out of memory on {device}. Raise train.accumulate (now {config.train.accumulate}) to work through "
                "each batch in smaller micro-batches, or lower train.batch_size. run.placement=host keeps the data "
                f"off the device, and run.eval_batch_size makes validation smaller. {error}"
            ) from error


def stored_schema(config: Config, stored: dict[str, Any] | None) -> Schema | None:
    """The schema in a checkpoint or in model.json. Encoding rows imports its fields, so the config must name them."""
    schema = Schema.from_dict(stored["schema"]) if stored else None
    if schema and (unknown := set(schema.named_code()) - set(config.named_code())):
        raise RunError(
            f"The checkpoint names code that the config does not: {', '.join(sorted(unknown))}. It was not imported. "
            "This run did not write that checkpoint, so remove it or start over with run.resume=restart."
        )
    return schema


def _read_starting_point(job: Job, directory: RunDirectory) -> tuple[dict[str, Any] | None, WarmStart | None]:
    """The state in the newest checkpoint, or else what `init.source` gives, or neither."""
    if found := Checkpoints(directory.checkpoints).load():
        return found[1], None
    if any(directory.weights.glob("*.safetensors")):
        raise RunError(
            f"{directory} has weights, but its checkpoints are gone, so it cannot go on. Nothing was changed. "
            "Restore them, or start over with run.resume=restart."
        )
    return None, read_warm_start(job)


def _restore(runner: Runner, config: Config, checkpoint: dict[str, Any] | None, warm_start: WarmStart | None) -> None:
    state = checkpoint or (warm_start.state if warm_start else {})
    # This seed holds for a new run, and for a rank whose generators the loaded state lacks.
    seed_all(derive_seed(config.seed, "train", runner.rank, state.get("progress", {}).get("step", 0)))
    if warm_start:
        load_warm_start(warm_start, config, runner.state, runner.model)
    elif checkpoint:
        try:
            missing, unexpected = runner.state.load_state_dict(checkpoint, strict=config.run.resume != "force")
        except RuntimeError as error:
            if backend.is_out_of_memory(error):
                raise
            raise UsageError(
                f"The checkpoint does not fit this run's code: {error}\n"
                "Undo the change; or, if a whole callback's or task's state came or went, run.resume=force leaves it "
                "out; or run.resume=restart moves the run aside and trains afresh."
            ) from error
        if left_out := ", ".join(missing + unexpected):
            log.warning("run.resume=force: only the checkpoint or the code has %s, so that is left out.", left_out)
    if runner.step >= runner.progress.steps and not runner.progress.ended:
        raise UsageError(
            f"train.epochs: the run starts at step {runner.step}, but its budget is {runner.progress.steps} steps. "
            "The budget counts the steps already done, so raise train.epochs or train.max_steps."
        )


def _record_attempt(job: Job, directory: RunDirectory, components: Components, step: int) -> None:
    directory.write_config(job.raw)
    write_json(directory.model, describe_model(job.raw, components.data.schema))
    details = {
        "step": step,
        "overrides": job.overrides,
        "choices": job.choices,
        **{key.removeprefix("run.").replace(" ", "_"): value for key, value in components.numerics.items()},
        "graph": isinstance(components.train_step, CudaGraphStep),
        "device": str(components.loader.device),
        "placement": components.loader.placement,
        "workers": components.loader.workers,
    }
    record_attempt(directory, details)


def _announce(
    directory: RunDirectory, components: Components, runner: Runner, checkpoint: dict[str, Any] | None
) -> None:
    """Bring result.json and weights/ to the restored state, and say what is about to happen."""
    if checkpoint:
        runner.checkpointer.publish(runner.step, checkpoint)
        log.info("Resuming %s at step %d of %d.", directory, runner.step, runner.progress.steps)
        before, numerics = checkpoint["setting"], components.numerics
        if changes := [f"{key} {before[key]} -> {now}" for key, now in numerics.items() if before.get(key, now) != now]:
            log.warning("The rows and the schedule go on as before, but the bits may differ: %s.", "; ".join(changes))
        return
    runner.reporter.result.write_progress(0, None, {})
    for note in components.data.notes:
        log.info("%s", note)
    for warning in components.data.warnings:
        log.warning("%s", warning)
    log.info("%s", "\n".join(components.data.describe(max_columns=20)))
    log.info("Training in %s on %s.", directory, components.loader.device)
