"""Bringing a run that was just built to where it starts: a checkpoint, a warm start or its seed."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from runner.config import Config
from runner.data.schema import Schema
from runner.errors import RunError, UsageError
from runner.seeds import derive_seed
from runner.state.rng import seed_all
from runner.train.device_errors import is_out_of_memory
from runner.train.parallel import ParallelStrategy
from runner.train.runner import Runner

if TYPE_CHECKING:
    from runner.finetune.warm_start import WarmStart

log = logging.getLogger(__name__)


def stored_schema(config: Config, stored: dict[str, Any] | None) -> Schema | None:
    """The schema in a checkpoint or in model.json. Encoding rows imports its fields, so the config must name them."""
    schema = Schema.from_dict(stored["schema"]) if stored else None
    if schema and (unknown := set(schema.named_code()) - set(config.named_code())):
        raise RunError(
            f"The checkpoint names code that the config does not: {', '.join(sorted(unknown))}. It was not imported. "
            "This run did not write that checkpoint, so remove it or start over with run.resume=restart."
        )
    return schema


def starting_schemas(
    config: Config, checkpoint: dict[str, Any] | None, warm_start: WarmStart | None
) -> tuple[Schema | None, Schema | None]:
    """The run's own schema if it has begun, and that of its `init.source`."""
    return stored_schema(config, checkpoint), warm_start.schema if warm_start else None


def first_step(checkpoint: dict[str, Any] | None, warm_start: WarmStart | None) -> int:
    state = checkpoint or (warm_start.state if warm_start else {})
    return int(state.get("progress", {}).get("step", 0))


def load_from_rank_zero(
    runner: Runner,
    config: Config,
    parallel: ParallelStrategy,
    checkpoint: dict[str, Any] | None,
    warm_start: WarmStart | None,
) -> None:
    """Load what rank 0 has read. Every rank calls this."""
    states = [warm_start.state, {"model": warm_start.weights}] if warm_start else [checkpoint or {}]
    checkpoint, warm_start = parallel.distribute((checkpoint, warm_start), states)
    with runner.distributed.run_on_all_ranks():
        _load_state(runner, config, checkpoint, warm_start)
    if warm_start:
        warm_start.check_best(runner.validation)
    runner.checkpointer.checkpoints.add_restored_best(runner.step)


def _load_state(
    runner: Runner, config: Config, checkpoint: dict[str, Any] | None, warm_start: WarmStart | None
) -> None:
    # This seed holds for a new run, and for a rank whose generators the loaded state lacks.
    seed_all(derive_seed(config.seed, "train", runner.rank, first_step(checkpoint, warm_start)))
    if warm_start:
        warm_start.load(config, runner.state, runner.model, runner.loader)
    elif checkpoint:
        try:
            missing, unexpected = runner.state.load_state_dict(checkpoint, strict=config.run.resume != "force")
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise UsageError(
                f"The checkpoint does not fit this run's code: {error}\n"
                "Undo the change; or, if a whole callback's or task's state came or went, run.resume=force leaves it "
                "out; or run.resume=restart moves the run aside and trains afresh."
            ) from error
        if left_out := ", ".join(missing + unexpected):
            log.warning("run.resume=force: only the checkpoint or the code has %s, so that is left out.", left_out)
    runner.checkpointer.after_restore(checkpoint)
