"""Building a run from its config, top to bottom. Each part is made from those above it."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from runner import imports
from runner.config import Config, Job
from runner.config_nodes import read_only
from runner.data.devices import move_to_device
from runner.data.loader import Loader, StepBatch
from runner.data.schema import FittedData, Schema
from runner.datasets.cache import cached_data
from runner.datasets.options import DataOptions
from runner.distributed.context import Distributed
from runner.experiment import checkpoint_setup, loader_setup, parallel_setup, validation_setup
from runner.experiment.logger_setup import build_loggers, histogram_options
from runner.experiment.optimizer_setup import (
    PhasePlan,
    build_optimizer,
    build_optimizers,
    optimizer_states,
    plan_phases,
)
from runner.experiment.schedule_setup import build_scheduler, scheduled_attributes
from runner.hazards.import_draws import warning_of_import_draws
from runner.hazards.open_watch import note_dataset_files, noting_callback_files
from runner.hazards.overwritten_values import watching_scheduled_values
from runner.loggers.logger import Logger
from runner.model import preparation
from runner.model.loss import loss_kind
from runner.model.model import Model, build_model
from runner.progress import Progress
from runner.rundir.directory import RunDirectory
from runner.rundir.result import ResultFile
from runner.rundir.version_recorder import VersionRecorder
from runner.schedule.scheduler import Scheduler
from runner.seeds import derive_seed
from runner.spec.initializers import Initialize
from runner.state.device_loading import with_device_loading
from runner.state.manager import AttributeWrapper, StateDictSource, StateManager, WriteOnlyWrapper
from runner.state.rng import fork_rng, seed_all
from runner.task import MAIN_PHASE, Batch
from runner.train import torch_settings
from runner.train.best import BestTracker
from runner.train.callbacks import Callbacks
from runner.train.determinism import DeterminismFallback, avoid_cudnn_dropout
from runner.train.device_errors import explaining_full_device
from runner.train.ema import EMA
from runner.train.gradients import PhaseLoss
from runner.train.meter import Meter, WeightedMetric
from runner.train.parallel import ParallelStrategy
from runner.train.per_rank_state import PerRankRandomState, PerRankState
from runner.train.policy import SaveAndPausePolicy
from runner.train.reporter import Reporter
from runner.train.runner import Runner
from runner.train.step import PhaseStep, TrainStep
from runner.train.undo import StepUndo, modules_in, restoring_state


@dataclass(frozen=True)
class Components:
    """All that it takes to train, apart from a run directory. That is enough for `inspect` and to check a config."""

    data: FittedData
    example: Batch
    model: Model
    task: Any
    parallel: ParallelStrategy
    loader: Loader
    progress: Progress
    best: BestTracker
    phases: dict[str, PhaseStep]
    scheduler: Scheduler
    callbacks: Callbacks
    ema: EMA | None
    train_step: Callable[[StepBatch], list[WeightedMetric]]
    """A `TrainStep`, or a CUDA graph around one."""
    numerics: dict[str, Any]
    """What decides the last bits of the arithmetic, although it is no part of the run's id. A resume compares it."""


def build_components(
    config: Config,
    device: torch.device,
    distributed: Distributed,
    schema: Schema | None = None,
    inherited_schema: Schema | None = None,
    extra_callbacks: Sequence[Any] = (),
) -> Components:
    """Build the data, the model, its wrappers, the optimizers, the schedules and the step.

    With `schema`, the run has begun before: nothing is fitted, and no initializer reads a file.
    With `inherited_schema`, that of `init.source`, only the columns that it lacks are fitted.
    This seeds the generators and sets torch's threads, so call it within `isolated_torch`.
    """
    train, available_threads = config.train, torch.get_num_threads()
    # A resume loads its weights, so it needs no initializer. It still makes their random draws if the user has code,
    # so that a constructor which draws after them gets the same numbers as in the first attempt.
    initialize: Initialize = True if schema is None else "draws" if config.named_code() else False
    torch.set_num_threads(1)  # Initial weights must not depend on the machine's size.

    # The data and the model. The user's constructors draw from the generators seeded here, so their order is fixed.
    with distributed.run_on_all_ranks(), explaining_full_device(device):
        parallel, store = parallel_setup.build_parallel(config, device, distributed)
        data = cached_data(_data_options(config), schema, inherited_schema, sampler=config.sampler.kind)
        example = data.example()
        note_dataset_files()
        seed_all(derive_seed(config.seed, "init"))
        with warning_of_import_draws():
            model = build_model(config.model, config.loss, data.schema, example, initialize=initialize, store=store)
            task = preparation.build_task(config.task, model)
        module, aux_modules = model.module, preparation.find_aux_modules(model, task)
        wanted = not parallel.sharded and config.run.channels_last  # FSDP takes only contiguous parameters.
        channels_last = preparation.use_channels_last(wanted, model, task, device)
        preparation.prepare_model(model, task, aux_modules, parallel.build_device, channels_last)
        _freeze(module, config.init.freeze)
        blocks = parallel_setup.prepare_blocks(config.run, module, parallel)
    with explaining_full_device(device):
        parallel.place(module, aux_modules, blocks)
    with distributed.run_on_all_ranks(), explaining_full_device(device):
        model.note_device(device)
        loader = loader_setup.build_train_loader(config, data, model, device, distributed.world)
        order = loader_setup.order_fingerprint(config, loader)
        progress = loader_setup.build_progress(config, loader)
        monitor, monitor_mode = validation_setup.choose_monitor(config, data, task, bool(extra_callbacks))
        tracker_class = checkpoint_setup.best_tracker_class(config.run.checkpoint)
        attributes = scheduled_attributes(config.scheduler, module)
        best = tracker_class(module, aux_modules, monitor, monitor_mode, train.patience, attributes)
        plans = plan_phases(config.optimizer, task, module, aux_modules)
    loader_setup.refuse_unequal_orders(order, distributed)

    # The wrappers around the model: torch.compile, and the parallel strategy around that.
    step_undo, fallback = StepUndo([module, task, model.loss], device), None
    if config.run.deterministic and device.type == "cuda":
        fallback = DeterminismFallback(step_undo)
        avoid_cudnn_dropout(modules_in([module, task, model.loss]))
    autocast = torch_settings.autocast_factory(device, train.precision)
    accumulator = parallel.accumulator_class(
        autocast, train.accumulate, distributed.world_size, len(plans) > 1, fallback
    )
    compiler = _compiler(config, parallel, deterministic=fallback is not None)
    losses = [_phase_loss(plan, module, compiler) for plan in plans]
    if distributed.world_size > 1:
        user_code = [] if preparation.runs_only_builtin_code(model, task) else [module, task, model.loss]
        moved = move_to_device(example, device)
        with restoring_state([module, task, model.loss]), fork_rng(device):  # Wrapping does dry runs.
            pairs = zip(plans, losses, strict=True)
            losses = [parallel.wrap(loss, plan.trainable, accumulator, moved, user_code) for plan, loss in pairs]

    # The optimizers.
    with distributed.run_on_all_ranks(), explaining_full_device(device):
        sparse = any(getattr(layer, "sparse", False) is True for layer in module.modules())
        optimizers, learning_rates = build_optimizers(plans, sparse=sparse)
    for plan in plans:
        build = functools.partial(build_optimizer, plan.optimizer, sparse=sparse)
        parallel.adopt_optimizer(optimizers[plan.name], plan.named_params, build)

    # The schedules, the callbacks and the step.
    with distributed.run_on_all_ranks(), explaining_full_device(device):
        phases = {
            name: PhaseStep(loss, optimizer, torch.amp.GradScaler(device.type) if train.precision == "fp16" else None)
            for (name, optimizer), loss in zip(optimizers.items(), losses, strict=True)
        }
        scheduler = build_scheduler(
            config.scheduler,
            optimizers=optimizers,
            base=config.optimizer,
            roots={"model": module, "loss": model.loss, "task": task},
            steps=progress.steps,
            steps_per_epoch=progress.steps_per_epoch,
            monitor=monitor or "val/loss",
            mode=monitor_mode,
            on_gpu=learning_rates.optimizers if learning_rates else (),
        )
        with noting_callback_files():
            hooks = [*_configured_callbacks(config), *((callback, None) for callback in extra_callbacks)]
        context = watching_scheduled_values(scheduler, progress, hooks, parallel.callback_context)
        callbacks = Callbacks(hooks, module, context)
        ema = EMA(module, train.ema) if train.ema else None
        eager_step = TrainStep(list(phases.values()), loader.finish, accumulator, train.clip_norm, ema, learning_rates)
        graph_step = None
        suits_graph = device.type == "cuda" and preparation.runs_only_builtin_code(model, task)
        if suits_graph if config.run.graph == "auto" else config.run.graph:
            from runner.performance.fast_paths import cuda_graph_step

            graph_step = cuda_graph_step(config, eager_step, module, scheduler, callbacks, step_undo)

    torch_settings.reapply(device, deterministic=config.run.deterministic, tf32=train.precision != "fp32")
    threads = torch_settings.auto_threads(module, loader.batch_size, available_threads, preparation.is_mlp(model))
    torch.set_num_threads(threads if config.run.threads == "auto" else config.run.threads)
    return Components(
        data=data,
        example=example,
        model=model,
        task=task,
        parallel=parallel,
        loader=loader,
        progress=progress,
        best=best,
        phases=phases,
        scheduler=scheduler,
        callbacks=callbacks,
        ema=ema,
        train_step=graph_step or eager_step,
        numerics={
            "hardware": torch_settings.hardware_name(device),
            "torch": str(torch.__version__),
            "threads": torch.get_num_threads(),
            "world size": distributed.world_size,
            "run.compile": compiler is not None,
            "run.channels_last": channels_last,
            "run.deterministic": config.run.deterministic,
            **({"run.parallel": "fsdp", "run.blocks": config.run.blocks} if parallel.sharded else {}),
            **({"sampler order": order} if order else {}),
        },
    )


def build_runner(
    job: Job,
    components: Components,
    directory: RunDirectory,
    recorder: VersionRecorder | None,
    distributed: Distributed,
    began: float,
    extra_loggers: Sequence[Logger] = (),
    is_logged: Callable[[int], bool] | None = None,
) -> Runner:
    """Add validation, logging and checkpoints to the components.

    `run.max_time` counts from `began`. `is_logged` chooses the steps that get a line, in place of `run.log_every`.
    """
    config, data, model, task = job.config, components.data, components.model, components.task
    module, loader, progress, phases = model.module, components.loader, components.progress, components.phases
    train, run, best = config.train, config.run, components.best
    optimizers = {name: phase.optimizer for name, phase in phases.items()}

    validation = validation_setup.build_validation(config, components, distributed)
    meter = Meter(distributed, skip_overflows=train.precision == "fp16")
    loggers = build_loggers(job, directory, recorder, progress, best.monitor, extra_loggers)
    is_logged = is_logged or (lambda step: step % run.log_every == 0)
    constants = {"id": directory.id, "name": config.name, "steps": progress.steps, "rows": data.counts}
    constants |= {"monitor": best.monitor, "monitor_mode": best.mode}
    result = ResultFile(directory, progress.steps_per_epoch, data.schema.format, constants)
    # The runner and the state manager share these objects, and the dicts among them are restored in place.
    plain_state = SimpleNamespace(
        metrics={}, callback_metrics={}, schema=data.schema.to_dict(), numerics=components.numerics
    )

    # Everything that has state. These names are part of the checkpoint format, so some differ from the code's.
    stateful = [callback for callback in components.callbacks.objects if isinstance(callback, StateDictSource)]
    callbacks = {f"{index}-{type(callback).__name__}": callback for index, callback in enumerate(stateful)}
    task_differs_by_rank = isinstance(task, StateDictSource) and not isinstance(task, nn.Module)  # DDP syncs a module.
    sources = {
        "model": module,
        "optimizer": _state_manager(optimizer_states(optimizers, module, best.aux_modules)),
        "scaler": _state_manager({name: phase.scaler for name, phase in phases.items()}),
        "ema": components.ema,
        "loss": model.loss,
        "task": PerRankState(task, distributed) if task_differs_by_rank else task,
        "callbacks": _state_manager(
            {name: with_device_loading(source, loader.device) for name, source in callbacks.items()}
        ),
        "scheduler": components.scheduler,
        "loader": loader if isinstance(data.train.rows, StateDictSource) else None,
        "progress": progress,
        "meter": meter,
        "best": best,
        "metrics": AttributeWrapper(plain_state, "metrics"),
        "notes": AttributeWrapper(plain_state, "callback_metrics"),  # What callbacks have logged since the last line.
        "history": loggers,  # How long the logs are.
        "rng": PerRankRandomState(loader.device, distributed),
        "schema": WriteOnlyWrapper(AttributeWrapper(plain_state, "schema")),
        "setting": WriteOnlyWrapper(AttributeWrapper(plain_state, "numerics")),
    }
    for name in ("model", "loss", "task", "scheduler", "loader"):  # These may hold the user's own tensors.
        sources[name] = with_device_loading(sources[name], loader.device)
    state = _state_manager(sources) or StateManager()
    saves = run.checkpoint
    checkpointer = checkpoint_setup.build_checkpointer(job, components, state, directory, loggers, result, distributed)
    policy = SaveAndPausePolicy(
        distributed,
        every_steps=saves.every_steps,
        every_seconds=saves.every_seconds,
        pause_at=run.pause_at,
        deadline=None if run.max_seconds is None else began + run.max_seconds,
        is_saving=checkpointer.saver.busy,
        keep_every=saves.keep_every,
        save_steps=checkpoint_setup.branch_points(job),
    )

    return Runner(
        dir=Path(os.path.abspath(directory)),
        id=directory.id,
        config=read_only(job.raw),
        model=module,
        optimizers=optimizers,
        state=state,
        scheduler=components.scheduler,
        loader=loader,
        train_step=components.train_step,
        validation=validation,
        checkpointer=checkpointer,
        policy=policy,
        progress=progress,
        meter=meter,
        reporter=Reporter(loggers, result, is_logged, progress, loader, distributed, histogram_options(run)),
        callbacks=components.callbacks,
        distributed=distributed,
        metrics=plain_state.metrics,
        callback_metrics=plain_state.callback_metrics,
    )


def _data_options(config: Config) -> DataOptions:
    """The data group, with what the loss and the model say about the target."""
    kind = "other" if "_target_" in config.task else loss_kind(config.loss)
    return replace(config.data, loss_kind=kind, infers_output_size=config.model.infers_output_size)


def _freeze(module: nn.Module, patterns: Sequence[str | int]) -> None:
    if patterns:
        from runner.finetune.freeze import freeze

        freeze(module, list(map(str, patterns)))


def _compiler(config: Config, parallel: ParallelStrategy, deterministic: bool) -> Callable[[Any], Any] | None:
    if not config.run.compile:
        return None
    from runner.performance.fast_paths import loss_compiler

    return loss_compiler(config, parallel.sharded, deterministic)


def _phase_loss(plan: PhasePlan, module: nn.Module, compiler: Callable[[Any], Any] | None) -> PhaseLoss:
    compute = functools.partial(plan.loss, module)
    prefix = "" if plan.name == MAIN_PHASE else f"{plan.name}/"
    return PhaseLoss(compiler(compute) if compiler else compute, prefix)


def _configured_callbacks(config: Config) -> Iterator[tuple[Any, Any]]:
    for index, node in enumerate(config.callbacks):
        arguments = {key: value for key, value in node.items() if key != "event"}
        yield imports.bind(arguments, f"callbacks[{index}]", 1), node.get("event")


def _state_manager(candidates: Mapping[str, Any]) -> StateManager | None:
    """A manager of those candidates that have state, or None if none has."""
    manager = StateManager()
    for name, candidate in candidates.items():
        if isinstance(candidate, StateDictSource):
            manager.register(name, candidate)
    return manager if manager.names else None
