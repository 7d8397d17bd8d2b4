"""The config's types. Checking a config against them imports neither torch nor the user's code."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from runner import imports, typed
from runner.datasets.options import DataOptions, parse_data
from runner.datasets.parts.files import parts_finder, split_glob
from runner.errors import UsageError
from runner.loggers.options import parse_loggers
from runner.model.options import ModelOptions, parse_model
from runner.rundir.version import Version
from runner.samplers import options as samplers
from runner.schedule.options import ScheduleOptions, parse_schedules
from runner.task import Event
from runner.typed import Count, Natural, NonNegative, ParsedBy, Positive, Rule
from runner.urls import is_url, refuse_url
from runner.user_code.snapshot import CodeReader, CodeSnapshot

Auto: TypeAlias = Literal["auto"]
StatePart: TypeAlias = Literal[
    "model", "optimizer", "scaler", "ema", "scheduler", "progress", "best", "rng", "loader", "task", "loss", "callbacks"
]

_DURATION = r"(?:(\d+(?:\.\d+)?)d)?(?:(\d+(?:\.\d+)?)h)?(?:(\d+(?:\.\d+)?)m)?(?:(\d+(?:\.\d+)?)s)?"
Duration = Annotated[str, Rule("seconds, or a time such as 90m or 3h30m", lambda t: t and re.fullmatch(_DURATION, t))]
_MONITORABLE = Rule(
    "a validation metric, such as val/loss, or one that a callback logs",
    lambda name: name and not name.startswith(("train/", "test/", "time/", "schedule/")),
)


def _check_limit(value: Any) -> Any:
    if isinstance(value, float):  # To Lightning, 1.0 is all of them.
        raise UsageError(f"train.limit_val_batches: is a number of batches, not a share such as {value}. null is all.")
    return typed.check(Count | None, value, "train.limit_val_batches")


def _check_url(value: Any, where: str = "run.mirror") -> str | None:
    if value is None:
        return None
    from runner.mirror.address import check_url

    return check_url(typed.check(str, value, where), where)


def _fingerprint_source(init: Mapping[str, Any]) -> dict[str, Any]:
    from runner.model.source_fingerprint import fingerprint_source  # Most runs have no source, and skip this.

    return fingerprint_source(init)


@dataclass(frozen=True)
class DebugOptions:
    """What the options of the group `debug` set. A run that has these stays out of leaderboards."""

    steps: Count | None = None
    eval_batches: Count | None = None
    overfit: bool = False


@dataclass(frozen=True)
class TrainOptions:
    epochs: Count | None = 30
    max_steps: Count | None = None
    batch_size: Annotated[int, Rule("at least 1, or -1 for the whole set", lambda n: n >= 1 or n == -1)] = 32
    accumulate: Count = 1
    clip_norm: Positive | None = None
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    ema: Annotated[float, Rule("above 0 and below 1", lambda decay: 0 < decay < 1)] | None = None
    eval_every: Count | None = None
    limit_val_batches: Annotated[int | None, ParsedBy(_check_limit)] = None
    monitor: Annotated[str, _MONITORABLE] | None = "val/loss"
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    patience: Count | None = None
    debug: DebugOptions | None = None

    def __post_init__(self) -> None:
        if self.epochs is None and self.max_steps is None:
            raise UsageError("train.epochs: a run needs a budget. Set this key, or train.max_steps.")
        if self.patience and not self.monitor:
            raise UsageError("train.patience: early stopping needs a metric to watch. Set train.monitor.")


@dataclass(frozen=True)
class InitOptions:
    source: str | None = None
    step: Natural | None = None
    weights: Literal["best", "last"] = "best"
    parts: Literal["all"] | list[StatePart] = field(default_factory=lambda: ["model"])
    strict: bool = True
    freeze: list[str | int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.source and is_url(self.source):
            _check_url(self.source, "init.source")
        if self.source is None and self.parts != ["model"]:
            raise UsageError("init.parts: there is nothing to take them from. Set init.source to a run's directory.")
        if self.source is None and self.step is not None:
            raise UsageError("init.step: there is no run to take that step from. Set init.source to a run's directory.")


@dataclass(frozen=True)
class CheckpointOptions:
    every_steps: Count | None = None
    every_seconds: NonNegative | Auto | None = "auto"
    keep: Count | Literal["all"] = 2
    keep_every: Count | None = None
    keep_best: Count | None = None
    frozen: Literal["always", "once"] = "always"


@dataclass(frozen=True)
class RunOptions:
    root: str = "outputs"
    mirror: Annotated[str | None, ParsedBy(_check_url)] = None
    lease: Positive = 60
    trust_code: bool = False
    device: str = "auto"
    threads: Count | Auto = "auto"
    workers: Natural | Auto = "auto"
    placement: Literal["auto", "device", "host"] = "auto"
    eval_batch_size: Count | Auto = "auto"
    deterministic: bool = True
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    blocks: list[str] | str = "auto"
    activation_checkpointing: bool = False
    graph: bool | Auto = "auto"
    compile: bool = False
    channels_last: bool | Auto = "auto"
    profile: bool = False
    resume: Literal["auto", "fork", "force", "restart"] = "auto"
    share: bool | Auto = "auto"
    pause_at: Count | None = None
    max_time: Positive | Duration | None = None
    log_every: Count = 100
    checkpoint: CheckpointOptions = CheckpointOptions()
    loggers: Annotated[dict[str, dict[str, Any]], ParsedBy(parse_loggers)] = field(default_factory=dict)

    def __post_init__(self) -> None:
        refuse_url(self.root, "run.root", "Leave it a local folder, and give the URL as run.mirror.")
        if self.mirror and self.mirror.startswith("file://"):
            folder = os.path.realpath(self.mirror.removeprefix("file://"))
            if folder == os.path.realpath(os.path.expanduser(self.root)):
                raise UsageError("run.mirror: this is the folder run.root itself. Name another, or leave it out.")

    @property
    def max_seconds(self) -> float | None:
        if not isinstance(self.max_time, str):
            return self.max_time
        parts = re.findall(f"^{_DURATION}$", self.max_time)[0]
        return sum(float(part or 0) * seconds for part, seconds in zip(parts, (86400, 3600, 60, 1), strict=True))


@dataclass(frozen=True)
class SupervisedOptions:
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)


def _check_optimizer(raw: Any) -> dict[str, Any]:
    node: dict[str, Any] = typed.check(dict[str, Any], raw, "optimizer")
    typed.check(NonNegative | None, node.get("lr"), "optimizer.lr")
    return node


@dataclass(frozen=True)
class Config:
    """The parsed config. What can be checked only with torch or the user's code stays a mapping until it is built."""

    data: Annotated[DataOptions, ParsedBy(parse_data)]
    model: Annotated[ModelOptions, ParsedBy(parse_model)]
    # Fields are parsed in this order. A wrong optimizer.lr must not be blamed on the schedule that starts from it.
    optimizer: Annotated[dict[str, Any], ParsedBy(_check_optimizer)]
    scheduler: Annotated[dict[str, ScheduleOptions], ParsedBy(parse_schedules)] = field(default_factory=dict)
    sampler: Annotated[samplers.SamplerOptions, ParsedBy(samplers.parse_sampler)] = samplers.PlainOptions()  # noqa: RUF009
    name: str | int | float | None = None
    tags: list[str | int | float] | str = field(default_factory=list)
    notes: str | int | float | None = None
    seed: int = 0
    task: dict[str, Any] = field(default_factory=dict)
    loss: str | dict[str, Any] | None = None
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    train: TrainOptions = TrainOptions()
    init: InitOptions = field(default_factory=InitOptions)
    run: RunOptions = RunOptions()

    def __post_init__(self) -> None:
        batch_size, accumulate = self.train.batch_size, self.train.accumulate
        if 0 < batch_size < accumulate and not samplers.has_token_budget(self.sampler):
            raise UsageError(
                f"train.accumulate: {batch_size} rows cannot be cut into {accumulate} micro-batches. "
                "train.batch_size is the rows of a whole step, so raise it."
            )
        if "_target_" not in self.task:
            typed.parse(SupervisedOptions, self.task, "task")
        for index, callback in enumerate(self.callbacks):
            typed.check(str, callback.get("_target_"), f"callbacks[{index}]._target_")
            typed.check(Event | None, callback.get("event"), f"callbacks[{index}].event")

    def named_code(self) -> list[str]:
        """The dotted names of all code that the config brings in."""
        targets = imports.named_code([self.optimizer, self.task, self.loss, self.callbacks])
        curves = [name for schedule in self.scheduler.values() for name in schedule.code]
        return [*self.model.code, *targets, *self.data.named_code(), *curves, *samplers.named_code(self.sampler)]


TOP_LEVEL_KEYS = tuple(field.name for field in fields(Config))
"""Any other is a value of the user's. It is part of the id, and other keys and callbacks can read it."""

NEEDS_PACKAGE_LINE = "its file needs the first line `# @package _global_`, above any `---`."


def _callback_list(node: Any) -> Any:
    """A mapping of callbacks as the list of those that are not null. Their order counts in the id; names do not."""
    if not isinstance(node, dict):
        return [] if node is None else node
    if "_target_" in node:
        return [node]
    named = {name: callback for name, callback in node.items() if callback is not None}
    for name, callback in named.items():
        if not isinstance(callback, dict) or "_target_" not in callback:
            raise UsageError(f"callbacks.{name}: expected a mapping with a _target_, or null, but got {callback!r}.")
    return list(named.values())


@dataclass(frozen=True)
class BranchPlan:
    """A trial's part in a sweep whose trials branch off each other's checkpoints, to train common steps only once."""

    id: str
    """Identifies this start of the sweep. A rerun of the sweep has another."""
    points: tuple[int, ...]
    """The steps at which other trials branch off this one, so it must keep their checkpoints."""
    restarts: bool
    """Under `run.resume=restart`, it may branch only off trials that have begun under this `id`."""
    has_donor: bool
    """Whether the plan has it start from another trial's checkpoint."""


@dataclass(frozen=True)
class Job:
    """A request for a run: its config, and how the user asked for it."""

    config: Config
    raw: dict[str, Any]
    """The same config as plain resolved values, which are hashed into the run's id and stored with the run."""
    overrides: list[str]
    choices: dict[str, str | None]
    """The option chosen in each config group."""
    code: CodeSnapshot | None = None
    """The user's code as it was submitted. Without it, the code is read when the job is launched."""
    verbose: tuple[str, ...] = ()
    """The loggers whose debug messages are shown. The empty name stands for all of the user's."""
    config_flags: tuple[str, ...] = ()
    """The arguments that chose other config files than the usual ones, such as `--config-dir alt`."""
    branch_plan: BranchPlan | None = None
    composed_at: float = field(default_factory=time.time, compare=False)
    """When its config files were read. A trial may begin long after that."""

    @classmethod
    def parse(cls, raw: dict[str, Any], overrides: list[str], choices: dict[str, str | None]) -> Self:
        if "experiment" in raw and (experiment := choices.get("experiment")):
            raise UsageError(f"experiment={experiment}: {NEEDS_PACKAGE_LINE}")
        if "logger" not in raw:  # Runs are compared by their choices, and runner's loggers change nothing.
            choices = {group: option for group, option in choices.items() if group != "logger"}
        if "callbacks" in raw:
            raw = raw | {"callbacks": _callback_list(raw["callbacks"])}
        config = typed.parse(Config, {key: value for key, value in raw.items() if key in TOP_LEVEL_KEYS}, "")
        if config.name is None:
            paths = config.data.paths()
            if paths and config.data.kind == "table" and (split := split_glob(paths[0])) and split[1]:
                paths = [str(split[0])]  # A glob is named after its folder.
            data = Path(paths[0]).name.partition(".")[0] if paths else choices.get("data")
            name = choices.get("experiment") or "-".join(filter(None, [data, choices.get("model")]))
            name = f"debug-{name}" if config.train.debug else name
            config, raw = replace(config, name=name), raw | {"name": name}
        return cls(config, raw, overrides, choices)

    def with_code(self, reader: CodeReader | None = None) -> Self:
        """A copy that runs the user's code as it is now, or as `reader` first saw it, whatever is edited later."""
        if self.code:
            return self
        code = (reader or CodeReader()).snapshot(self.config.named_code(), imports.indirectly_named_code(self.raw))
        return replace(self, code=code)

    def version(self) -> Version:
        """The code and data that this job would train with. Without a snapshot of the code, it is read now."""
        code, data = self.with_code().code, self.config.data
        assert code is not None
        return Version(self.raw, code, data.paths(), _fingerprint_source, parts_finder(data))

    def with_run_options(self, **changes: Any) -> Self:
        """A copy with other values under `run`, which has the same id."""
        config = replace(self.config, run=replace(self.config.run, **changes))
        return replace(self, config=config, raw=self.raw | {"run": self.raw.get("run", {}) | changes})
