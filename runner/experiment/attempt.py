"""One attempt at a run: build it, restore it, train it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from runner.config import Config, Job
from runner.data.devices import choose_device
from runner.data.schema import Schema
from runner.distributed.context import Distributed
from runner.distributed.world import World
from runner.errors import Interrupted, RunError, UsageError
from runner.experiment.parts import Parts
from runner.experiment.summary import data_lines
from runner.experiment.warm_start import Parent, inherit, read_parent
from runner.experiment.wiring import Wiring
from runner.model.stored import describe
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import run_id
from runner.rundir.json_files import write_json
from runner.rundir.provenance import record_attempt
from runner.rundir.similar_runs import describe_similar_run
from runner.signals import deferring_stop_signals
from runner.state.checkpoints import Checkpoints
from runner.state.rng import fork_rng
from runner.train import backend
from runner.train.profiling import Profiler

log = logging.getLogger(__name__)


def attempt(
    job: Job, directory: RunDirectory, distributed: Distributed, callbacks: Sequence[Any], began: float, in_sweep: bool
) -> dict[str, Any]:
    """Every rank calls this, while rank 0 holds the lock."""
    config = job.config
    with distributed.run_on_all_ranks():
        device = choose_device(config.run.device, distributed.world.local_rank)
    with prepared(config, device) as threads, contextlib.ExitStack() as cleanup:
        if config.run.profile and distributed.is_rank_zero:
            callbacks = [*callbacks, cleanup.enter_context(contextlib.closing(Profiler(directory.path / "profile")))]
        stored, parent = distributed.run_on_rank_zero(lambda: _starting_point(job, directory))
        with distributed.run_on_all_ranks():
            parts = build_parts(config, device, distributed.world, stored, parent)
        with distributed.run_on_all_ranks():
            wiring = Wiring(parts, directory, distributed, callbacks, run_id(job.raw), began)
        runner = wiring.runner
        choices = _choose_speed(wiring, threads)
        with distributed.run_on_all_ranks():
            _restore(wiring, stored, parent)
        runner.policy.saving = runner.checkpointer.saver.busy
        cleanup.callback(runner.reporter.history.close)
        cleanup.callback(runner.checkpointer.saver.close)
        is_new = distributed.is_rank_zero and not in_sweep and not directory.result.exists()
        if is_new and (note := describe_similar_run(directory.path.parent, job.raw, job.overrides)):
            log.info("%s", note)
        distributed.run_on_rank_zero(lambda: _record(job, directory, wiring, stored, choices))
        with deferring_stop_signals(runner.policy.on_signal):
            if parent:
                runner.checkpointer.save()  # From here on, the run does not need its parent.
                runner.checkpointer.wait()
            stored = parent = None  # They can be as large as the model.
            result = runner.run()
            if signum := runner.policy.agree_on_signal():
                rest = "see its result" if result["status"] == "finished" else "continue"
                log.info("Saved at step %d in %s. Run the same command to %s.", runner.step, directory, rest)
                raise Interrupted(signum)
        return result


@contextlib.contextmanager
def prepared(config: Config, device: torch.device) -> Iterator[int]:
    """Set torch up for a run, and leave it and the RNGs as they were afterwards. Yields the threads available."""
    tf32 = config.train.precision != "fp32"
    with backend.configured(device, deterministic=config.run.deterministic, tf32=tf32), fork_rng(device):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # Initial weights must not depend on the machine's size.
        try:
            yield threads
        except (RuntimeError, MemoryError) as error:
            if not backend.out_of_memory(error):
                raise
            raise RunError(
                f"Out of memory on {device}. Raise train.accumulate (now {config.train.accumulate}) to work through "
                "each batch in smaller slices, or lower train.batch_size. run.placement=host keeps the data off the "
                f"device, and run.eval_batch_size makes validation smaller. {error}"
            ) from error


def build_parts(
    config: Config, device: torch.device, world: World, stored: dict[str, Any] | None, parent: Parent | None
) -> Parts:
    schema = Schema.from_dict(stored["schema"]) if stored else None
    if schema and (foreign := set(schema.named_code()) - set(config.named_code())):
        raise RunError(
            f"The checkpoint names code that the config does not: {', '.join(sorted(foreign))}. It was not imported. "
            "This run did not write that checkpoint, so remove it or start over with run.resume=restart."
        )
    return Parts(config, device, world, schema, parent.inherited_schema(config) if parent else None)


def _starting_point(job: Job, directory: RunDirectory) -> tuple[dict[str, Any] | None, Parent | None]:
    if found := Checkpoints(directory.checkpoints).load():
        return found[1], None
    if any(directory.weights.glob("*.safetensors")):
        raise RunError(
            f"{directory} has weights, but its checkpoints are gone, so it cannot go on. Nothing was changed. "
            "Restore them, or start over with run.resume=restart."
        )
    return None, read_parent(job)


def _choose_speed(wiring: Wiring, available: int) -> dict[str, Any]:
    """Settle every `auto`, and return what was chosen."""
    parts, run = wiring.parts, wiring.parts.config.run
    useful = backend.useful_threads(parts.module, parts.loader.batch_size, available, parts.dense)
    torch.set_num_threads(useful if run.threads == "auto" else run.threads)
    fast = wiring.speed_up()
    wiring.setting = {
        "hardware": backend.hardware(parts.device),
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "world size": wiring.distributed.world_size,
        "run.compile": fast["compile"],
        "run.channels_last": parts.channels_last,
        "run.deterministic": run.deterministic,
    }
    placement = {"device": str(parts.device), "placement": parts.loader.placement, "workers": parts.loader.workers}
    return (
        {key.removeprefix("run.").replace(" ", "_"): value for key, value in wiring.setting.items()} | fast | placement
    )


def _restore(wiring: Wiring, stored: dict[str, Any] | None, parent: Parent | None) -> None:
    config, runner = wiring.parts.config, wiring.runner
    start = stored or (parent.state if parent else {})
    wiring.rngs.start(start.get("progress", {}).get("step", 0))
    if parent:
        inherit(parent, config, runner.state, runner.model)
    elif stored:
        try:
            missing, unexpected = runner.state.load_state_dict(stored, strict=config.run.resume != "force")
        except RuntimeError as error:
            if backend.out_of_memory(error):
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


def _record(job: Job, directory: RunDirectory, wiring: Wiring, stored: Any, choices: dict[str, Any]) -> None:
    """Bring the directory to the restored state, and say what is about to happen."""
    parts, runner = wiring.parts, wiring.runner
    directory.write_config(job.raw)
    write_json(directory.model, describe(job.raw, parts.data.schema))
    record_attempt(directory, {"step": runner.step, "overrides": job.overrides, "choices": job.choices, **choices})
    runner.reporter.open(job.raw)
    if stored:
        runner.checkpointer.publish(runner.step, stored)
        log.info("Resuming %s at step %d of %d.", directory, runner.step, runner.progress.steps)
        before = stored["setting"]
        changes = [
            f"{key} {before[key]} -> {now}" for key, now in wiring.setting.items() if before.get(key, now) != now
        ]
        if changes:
            log.warning("The rows and the schedule go on as before, but the bits may differ: %s.", "; ".join(changes))
        return
    runner.reporter.committed(0, {"step": None, "metrics": {}})
    for note in parts.data.notes:
        log.info("%s", note)
    for warning in parts.data.warnings:
        log.warning("%s", warning)
    log.info("%s", "\n".join(data_lines(parts, most_columns=20)))
    log.info("Training in %s on %s.", directory, parts.device)
