"""Which runs may share steps with which: a job's course, and its family of runs that differ in nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner import output_dir
from runner.config import TOP_LEVEL_KEYS, Job
from runner.overrides import override_key
from runner.progress import Progress
from runner.rundir.fingerprints import digest
from runner.rundir.identity import canonical, hashed_config, run_id
from runner.rundir.key_order import key_order
from runner.schedule.binding import find_curve, is_stateless
from runner.schedule.curves import CURVES
from runner.schedule.options import ScheduleOptions
from runner.schedule.scheduler import Scheduler
from runner.sharing.course import OPT_IN, Course, Track


def is_course_key(key: str) -> bool:
    """Whether an override's key can change nothing but a run's budget or schedules."""
    key = override_key(key)
    return key in ("train.epochs", "train.max_steps") or key.partition(".")[0] == "scheduler"


def family_of(job: Job) -> str:
    """A hash of the config without its budget and schedules, and of the code."""
    config = hashed_config(job.raw)
    budget = job.config.train.max_steps or job.config.train.epochs
    if not job.config.callbacks:  # A key of the user's may be where the budget comes from. Only a callback can read it.
        config = {key: value for key, value in config.items() if key in TOP_LEVEL_KEYS or value != budget}
    train = {key: value for key, value in config.get("train", {}).items() if key not in ("epochs", "max_steps")}
    code = job.with_code().code
    assert code is not None
    return digest([run_id(config | {"train": train, "scheduler": None}), key_order(job.raw), code.hashes])


def course_of(job: Job, progress: Progress, scheduler: Scheduler, callbacks: Sequence[Any]) -> Course:
    """`callbacks` are all that the run has, those of the config first."""
    config = job.config
    tracks = {name: _track(config.scheduler[name], schedule) for name, schedule in scheduler}
    eval_every = config.train.eval_every or progress.steps_per_epoch
    return Course(
        progress.steps, progress.steps_per_epoch, eval_every, tracks, bool(callbacks), _refusal(job, callbacks)
    )


def takes_up_to(job: Job) -> tuple[int | None, str]:
    """The last step that the job's execution options let it take from another run, if any, and the key that says so."""
    run, saves = job.config.run, job.config.run.checkpoint
    limits: Mapping[str, int | None] = {
        "run.pause_at": run.pause_at and run.pause_at - 1,
        "run.checkpoint.keep_every": saves.keep_every,
        "run.checkpoint.keep": (saves.every_steps or 0) if saves.keep == "all" else None,
        "run.checkpoint.keep_best": 0 if saves.keep_best else None,
    }
    return min(((limit, key) for key, limit in limits.items() if limit is not None), default=(None, ""))


def _track(options: ScheduleOptions, schedule: Any) -> Track:
    is_trusted = not options.curve_code or (
        options.type not in CURVES and options.curve_code == [options.type] and _opts_in(find_curve(options.type, ""))
    )
    curve = getattr(schedule, "curve", None)
    is_pure = is_trusted and curve is not None and is_stateless(curve)
    sets = canonical([options.target, options.event])
    return Track(sets, options.type, options.unit, schedule.arguments, is_pure, options.event != "before_step")


def _refusal(job: Job, callbacks: Sequence[Any]) -> str | None:
    config = job.config
    if config.run.share is False:
        return "run.share is false"
    if config.train.debug or config.run.profile:
        return "a debug or profiled run must take its steps itself"
    if len(callbacks) > len(config.callbacks):
        return "a callback from Python is no part of the id"
    for node, callback in zip(config.callbacks, callbacks, strict=True):
        if not _opts_in(getattr(callback, "func", callback)):
            return f"the callback {node['_target_']} is handed the run, and does not set {OPT_IN} = True"
    if output_dir.PLACEHOLDER in canonical(hashed_config(job.raw)):
        return f"the config hands {output_dir.PLACEHOLDER} to your code"
    return "run.resume is force" if config.run.resume == "force" else None


def _opts_in(code: object) -> bool:
    return getattr(code, OPT_IN, False) is True
