"""Building what a config names. Nothing here touches the run's directory, so it also serves to check a config."""

import logging
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from runner import imports
from runner.config import Config
from runner.data.loader import Loader
from runner.data.order import BatchPartition
from runner.data.schema import Data, Schema
from runner.datasets.cache import cached_data
from runner.distributed.world import World
from runner.errors import UsageError, suggest
from runner.model.dry_run import dry_run_mode
from runner.model.model import Model, build_model
from runner.model.supervised import Supervised
from runner.progress import Progress
from runner.rundir.metric_mode import metric_mode
from runner.schedule.options import build_scheduler
from runner.seeds import derive_seed
from runner.spec.optimizers import OptimizerSpec, matches
from runner.state.rng import seed_all
from runner.task import Phase, Task
from runner.train.callbacks import Callbacks
from runner.train.optimizers import build_optimizer

log = logging.getLogger(__name__)

MAIN = "main"
"""The name of the one phase of a task that has no `phases`."""


class Parts:
    """With `schema`, the run has begun before: nothing is fitted, and initializers are skipped.

    With `inherit`, a parent's schema, only what the parent lacks is fitted.
    """

    def __init__(
        self, config: Config, device: torch.device, world: World, schema: Schema | None, inherit: Schema | None
    ) -> None:
        self.config, self.device, self.world = config, device, world
        self.data: Data = cached_data(config.data, schema, inherit)
        self.example = self.data.example()
        seed_all(derive_seed(config.seed, "init"))
        self.model = build_model(config.model, config.loss, self.data.schema, self.example, initialize=schema is None)
        self.task = build_task(config.task, self.model)
        self.module: nn.Module = self.model.module
        self.aux_modules = aux_modules(self.model, self.task)
        self._prepare_module()
        self.loader = self._training_loader()
        self.progress = self._budget()
        self.monitor, self.mode = self._goal()
        self.phases = self._phases()
        self.optimizers = {phase.name: self._optimizer(phase) for phase in self.phases}
        self.scheduler = build_scheduler(
            config.scheduler,
            optimizers=self.optimizers,
            base=config.optimizer,
            roots={"model": self.module, "loss": self.model.loss, "task": self.task},
            steps=self.progress.steps,
            steps_per_epoch=self.progress.steps_per_epoch,
            monitor=self.monitor or "val/loss",
            mode=self.mode,
        )
        self.events = Callbacks()
        self.callbacks = [self._callback(node, f"callbacks[{index}]") for index, node in enumerate(config.callbacks)]

    @property
    def builtin(self) -> bool:
        """Whether a step runs none of the user's code."""
        return self.model.builtin and isinstance(self.task, Supervised)

    @cached_property
    def channels_last(self) -> bool:
        wanted = self.config.run.channels_last
        convolves = any(isinstance(each, nn.Conv2d) for each in self.module.modules())
        # A user's forward pass may call `view`, which such tensors refuse.
        return convolves and (self.builtin and self.device.type != "mps" if wanted == "auto" else wanted)

    def evaluation_loader(self, part: Literal["val", "test"]) -> Loader | None:
        split, run = getattr(self.data, part), self.config.run
        if split is None:
            return None
        rows = run.eval_batch_size
        if rows == "auto":  # Without gradients, twice the rows of a training slice fit, and far more if they are small.
            rows = 2 * -(-self.loader.batch_size // (self.config.train.accumulate * self.world.size))
            rows = max(rows, 1024) if self.dense else rows
        sharing = BatchPartition(self.world.rank, self.world.size)
        options = {"workers": run.workers, "placement": run.placement, "sharing": sharing}
        return Loader(split, rows, device=self.device, shuffle=False, **options)  # type: ignore[arg-type]

    @cached_property
    def dense(self) -> bool:
        """Whether the model is one of ours that uses each parameter once for a row, as an MLP does."""
        spread = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention)
        long = any(each.kind in ("sequence", "text") for each in self.data.schema.inputs)
        return self.model.builtin and not long and not any(isinstance(each, spread) for each in self.module.modules())

    def _prepare_module(self) -> None:
        everything = nn.ModuleList([self.module, self.aux_modules])
        if any(map(nn.parameter.is_lazy, (*everything.parameters(), *everything.buffers()))):
            with dry_run_mode(everything, self.model.device):  # Lazy layers learn their sizes from a first batch.
                for loss in evaluation_losses(self.task, self.module).values():
                    loss(self.module, self.model.example())
        self.model.to(self.device)
        self.aux_modules.to(self.device)
        if self.channels_last:
            for each in self.module.modules():
                if isinstance(each, nn.Conv2d):
                    each.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        fixed = [each for each in self.module.modules() if not each.training and _frozen(each)]
        self.module.train()  # A pretrained model comes in eval mode, but a frozen part is in it on purpose.
        for each in fixed:
            each.eval()
        freeze(self.module, [str(pattern) for pattern in self.config.init.freeze])

    def _training_loader(self) -> Loader:
        train, run, rows = self.config.train, self.config.run, self.data.counts["train"]
        if train.batch_size == -1 and rows is None:
            raise UsageError("train.batch_size: -1 is the whole set, but this stream does not tell its length.")
        normalises = any(isinstance(each, _BatchNorm) and each.training for each in self.module.modules())
        if normalises and train.batch_size == 1:
            for path, kind, shape, _ in self.model.summary():
                if kind == "BatchNorm1d" and shape.count(",") == 1:
                    raise UsageError(f"train.batch_size: {path} ({kind}) cannot normalise a single row. Use 2 or more.")
        return Loader(
            self.data.train,
            rows or 1 if train.batch_size == -1 else train.batch_size,
            device=self.device,
            seed=self.config.seed,
            workers=run.workers,
            placement=run.placement,
            sharing=BatchPartition(self.world.rank, self.world.size, train.accumulate, min_rows=2 if normalises else 1),
        )

    def _budget(self) -> Progress:
        train, per_epoch = self.config.train, self.loader.steps_per_epoch
        if per_epoch is None:
            if train.max_steps is None:
                raise UsageError("train.max_steps: this stream does not tell its length, so give the budget in steps.")
            per_epoch = train.eval_every or train.max_steps
        return Progress(train.max_steps or (train.epochs or 1) * per_epoch, per_epoch)

    def _goal(self) -> tuple[str | None, Literal["min", "max"]]:
        train = self.config.train
        monitor = train.monitor
        if self.data.val is None:
            listening = [f"scheduler.{name}" for name, _ in self._plateaus()]
            if key := "train.patience" if train.patience else next(iter(listening), None):
                raise UsageError(f"{key}: this needs validation rows, and there are none. Raise data.split.val.")
            monitor = None
        elif isinstance(self.task, Supervised):
            names = [f"val/{name}" for name in self.task.names]
            watched = {f"scheduler.{name}.metric": each.arguments.get("metric") for name, each in self._plateaus()}
            for key, metric in {"train.monitor": monitor, **watched}.items():
                if metric and metric not in names:
                    raise UsageError(f"{key}: validation does not report {metric!r}. {suggest(metric, names)}")
        return monitor, metric_mode(monitor or "val/loss") if train.monitor_mode == "auto" else train.monitor_mode

    def _plateaus(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in self.config.scheduler.items() if each.type == "plateau"]

    def _phases(self) -> list[Phase]:
        if not hasattr(self.task, "phases"):
            return [Phase(MAIN, self.task, [*self.module.parameters(), *self.aux_modules.parameters()])]
        phases = list(self.task.phases(self.module))
        if not phases or not all(isinstance(each, Phase) for each in phases):
            raise UsageError("task: phases(model) must return a list of runner.Phase.")
        if len({each.name for each in phases}) < len(phases):
            raise UsageError(f"task: each phase needs a name of its own, but they are {[p.name for p in phases]}.")
        return phases

    def _optimizer(self, phase: Phase) -> torch.optim.Optimizer:
        names = {each: name for name, each in self.module.named_parameters()}
        named = [(names.get(each, f"#{index}"), each) for index, each in enumerate(dict.fromkeys(phase.parameters))]
        if not any(each.requires_grad for _, each in named):
            log.warning("The %s has no parameters to train.", "model" if phase.name == MAIN else f"phase {phase.name}")
        same_class = phase.optimizer.get("_target_") in (None, self.config.optimizer.get("_target_"))
        spec = OptimizerSpec.from_dict({**(self.config.optimizer if same_class else {}), **phase.optimizer})
        if phase.name != MAIN:  # A group may lie wholly in another phase.
            others = set(names.values()) - {name for name, _ in named}
            spec.groups = [each for each in spec.groups if _matches(each, dict(named)) or not _matches(each, others)]
        sparse = any(getattr(each, "sparse", False) is True for each in self.module.modules())
        return build_optimizer(spec, named, sparse=sparse)

    def _callback(self, node: dict[str, Any], where: str) -> Any:
        callback = imports.bind({key: value for key, value in node.items() if key != "event"}, where, 1)
        self.events.attach(callback, node.get("event"))
        return callback


def _matches(group: dict[str, Any], names: Iterable[str]) -> bool:
    patterns = [group["match"]] if isinstance(group["match"], str) else group["match"]
    return any(matches(name, pattern) for name in names for pattern in patterns)


def _frozen(module: nn.Module) -> bool:
    return {each.requires_grad for each in module.parameters()} == {False}


def aux_modules(model: Model, task: Any) -> nn.ModuleDict:
    """The loss and the task, if they are modules: they may have parameters and modes, as the model has."""
    return nn.ModuleDict({k: v for k, v in {"loss": model.loss, "task": task}.items() if isinstance(v, nn.Module)})


def build_task(node: dict[str, Any], model: Model) -> Any:
    if "_target_" not in node:
        return Supervised(model, node.get("metrics"))
    task = imports.bind(node, "task", 2, loss=model.loss, schema=model.schema)
    if not callable(task) and not hasattr(task, "phases"):
        raise UsageError(
            f"task._target_: {node['_target_']} is neither callable as task(model, batch), nor has phases."
        )
    return task


def evaluation_losses(task: Any, module: nn.Module) -> dict[str, Task]:
    """What evaluation calls on each batch, by the prefix of its metrics."""
    if hasattr(task, "evaluate"):
        return {"": task.evaluate}
    return {f"{phase.name}/": phase.loss for phase in task.phases(module)} if hasattr(task, "phases") else {"": task}


def freeze(module: nn.Module, patterns: list[str]) -> None:
    """Freeze the parameters that match a pattern, or lie in a layer that does. Their batch statistics freeze too."""
    parameters = dict(module.named_parameters(remove_duplicate=False))

    for pattern in patterns:
        chosen = [each for name, each in parameters.items() if matches(name, pattern)]
        if not chosen:
            raise UsageError(f"init.freeze: no parameter matches {pattern!r}. {suggest(pattern, parameters)}")
        for each in chosen:
            each.requires_grad_(False)
    for name, layer in module.named_modules():
        if isinstance(layer, _NormBase) and any(matches(f"{name}.running_mean", pattern) for pattern in patterns):
            layer.eval()
