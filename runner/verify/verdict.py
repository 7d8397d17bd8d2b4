"""The runs that `verify` makes, and what follows from them."""

import logging
import shutil
from dataclasses import dataclass, field, replace
from typing import Literal

from runner.config import CheckpointOptions, Job
from runner.errors import RunError, UsageError
from runner.verify.causes import CANNOT_SAVE, HASH_ORDER, lost_state, rerun_causes, resume_causes
from runner.verify.plan import MAX_PAUSES, Plan, choose_pauses
from runner.verify.processes import Processes
from runner.verify.trace import Difference, Trace, first_difference

log = logging.getLogger(__name__)

_UNBROKEN_HASH_SEED = 1
_ATTEMPTS = MAX_PAUSES + 1


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["exact", "does not resume", "differs from itself"]
    unbroken: Trace
    pauses: list[int]
    """Those that were made before the outcome was known."""
    evidence: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    unrestored: list[str] = field(default_factory=list)
    """Values that a resume lost, although nothing came of it in these steps."""


def judge(job: Job, processes: Processes) -> Verdict:
    """Train unbroken, and then with pauses. If they differ, a second unbroken run tells whether a pause is why."""
    runs = _Runs(job.with_code(), processes)
    hash_seeds = range(_UNBROKEN_HASH_SEED + 1, _UNBROKEN_HASH_SEED + 1 + _ATTEMPTS)
    processes.prestart([_UNBROKEN_HASH_SEED, *hash_seeds[: job.config.train.max_steps]])  # An attempt takes a step.
    unbroken = _first_run(runs)
    pauses = choose_pauses(unbroken.first_step, unbroken.last_step, unbroken.validations, unbroken.epoch_ends)

    log.info("Training them again, with a new process after each pause.")
    attempts: list[Trace] = []
    for pause, hash_seed in zip([*pauses, None], hash_seeds, strict=False):
        attempts.append(
            trace := runs.attempt(unbroken.plan, hash_seed, pause, attempts[-1].last_step if attempts else 0)
        )
        if (difference := first_difference(unbroken, trace)) or trace.failure:
            break
    else:
        return Verdict("exact", unbroken, pauses, unrestored=[path for path, _, _ in lost_state(attempts)])

    made = pauses[: len(attempts) - 1]
    if not made and not difference:
        if trace.failure and trace.failure.kind != "machine" and trace.last_step == pause:
            evidence = [f"It fails as it is saved there:\n{trace.failure.message}"]
            return Verdict("does not resume", unbroken, [trace.last_step], evidence, [CANNOT_SAVE])
        _raise_failure(trace)
    log.info("The runs differ. Training unbroken once more, to find out why.")
    # With the hash seed of the attempt that differed, a set has the same order again, and no pause is blamed for it.
    control = runs.unbroken(unbroken.plan, hash_seed) if made else trace
    if rerun_difference := first_difference(unbroken, control):
        return _differs_from_itself(runs, unbroken, control, rerun_difference)
    evidence = difference.lines if difference else []
    if trace.failure:
        evidence = [*evidence, f"The resumed run fails:\n{trace.failure.message}"]
    causes = resume_causes(runs.job, unbroken, attempts, difference)
    return Verdict("does not resume", unbroken, made, evidence, causes)


def _first_run(runs: "_Runs") -> Trace:
    """The unbroken run that makes the plan. Code that compares with references of its own needs a whole validation."""
    log.info("Training a few steps unbroken.")
    trace = runs.attempt(Plan(), _UNBROKEN_HASH_SEED)
    if trace.failure and any(trace.plan.eval_batches.values()):
        error = trace.failure.message.splitlines()[-1]
        log.info("It fails when only the first batches are scored (%s). Training again, and scoring all.", error)
        trace = runs.attempt(Plan(scores_all_batches=True), _UNBROKEN_HASH_SEED)
    _raise_failure(trace)
    return trace


def _differs_from_itself(runs: "_Runs", unbroken: Trace, control: Trace, difference: Difference) -> Verdict:
    causes = rerun_causes(runs.job, unbroken, control, difference)
    same_hashes = None if runs.processes.fixed_hash_seed else runs.unbroken(unbroken.plan, _UNBROKEN_HASH_SEED)
    if same_hashes and not first_difference(unbroken, same_hashes):
        causes = [HASH_ORDER]
    return Verdict("differs from itself", unbroken, [], difference.lines, causes)


@dataclass(frozen=True)
class _Runs:
    """Every run has the same temporary directory in its turn, so not even its path tells it from the others."""

    job: Job
    processes: Processes

    def unbroken(self, plan: Plan, hash_seed: int) -> Trace:
        trace = self.attempt(plan, hash_seed)
        _raise_failure(trace)
        return trace

    def attempt(self, plan: Plan, hash_seed: int, pause_at: int | None = None, resume_from: int = 0) -> Trace:
        root, train, run = self.processes.scratch / "runs", self.job.config.train, self.job.config.run
        if not resume_from and root.exists():
            shutil.rmtree(root)
        job = self.job.with_run_options(
            share=False,
            mirror=None,
            root=str(root),
            resume="auto",
            pause_at=pause_at,
            max_time=None,
            profile=False,
            log_every=1,
        )
        job = job.with_run_options(loggers={})  # No tracker is to hear of these runs.
        if run.eval_batch_size == "auto" and train.batch_size > 0:  # A single batch must not take long.
            job = job.with_run_options(eval_batch_size=-(-train.batch_size // train.accumulate))
        checkpoint = CheckpointOptions(every_seconds=None, keep_best=run.checkpoint.keep_best)
        config = job.with_run_options(checkpoint=checkpoint).config
        if plan.shortened_from and resume_from >= plan.shortened_from:
            # This goes before the user's callbacks, whose on_start may read run.epoch.
            intervals = {"steps_per_epoch": plan.steps_per_epoch, "eval_every": plan.eval_every}
            shorten = {"_target_": "runner.verify.probe.shorten_intervals", "event": "start", **intervals}
            config = replace(config, callbacks=[shorten, *config.callbacks])
        return self.processes.record(replace(job, config=config), plan, hash_seed)


def _raise_failure(trace: Trace) -> None:
    """A run that fails without any pause says nothing about resuming."""
    if trace.failure is None:
        return
    kind, message = trace.failure
    if kind == "machine":
        raise RunError(message)
    cuts = trace.plan.describe_cuts(trace.has_val_rows)
    if trace.last_step == trace.plan.last_step and trace.last_step < trace.budget:
        cuts.append(f"The run was ended after step {trace.last_step:,} of {trace.budget:,}.")
    if kind == "code":
        advice = "" if cuts else " Fix that first."
        message = f"This config fails even without a pause, so it cannot be verified.{advice}\n{message}"
    if cuts:
        message += "\n  ".join(["\nIf the real run does not fail, the cause is how verify has shortened it:", *cuts])
    raise UsageError(message)
