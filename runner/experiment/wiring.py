"""Composing the Runner from its parts, and registering all that has state."""

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.data.devices import move_to_device
from runner.data.loader import StepBatch
from runner.distributed.collectives import broadcast_tensors
from runner.distributed.context import Distributed
from runner.experiment.parts import MAIN, Parts, evaluation_losses
from runner.rundir.directory import RunDirectory
from runner.state.manager import AttributeWrapper, StateDictSource, StateManager
from runner.train import backend, cuda_graph
from runner.train.checkpointer import Checkpointer, PerRankRandomState
from runner.train.ddp import PerRankState, distribute
from runner.train.ema import EMA
from runner.train.evaluation import Evaluator
from runner.train.meter import Meter, WeightedMetric
from runner.train.optimizers import OptimizerState
from runner.train.policy import SaveAndStopPolicy
from runner.train.reporter import Reporter
from runner.train.runner import Runner
from runner.train.step import PhaseStep, TrainStep
from runner.train.validation import Best, Validation

log = logging.getLogger(__name__)


class Wiring:
    """`runner` steps eagerly and alone until `speed_up` is called."""

    def __init__(
        self,
        parts: Parts,
        directory: RunDirectory,
        distributed: Distributed,
        callbacks: Sequence[Any],
        id: str,
        began: float,
    ) -> None:
        self.parts, self.distributed = parts, distributed
        config, module, progress = parts.config, parts.module, parts.progress
        train, run = config.train, config.run
        for callback in callbacks:
            parts.events.attach(callback)
        self.callbacks = [*parts.callbacks, *callbacks]
        self.train_step = self._train_step()
        self.rngs = PerRankRandomState(distributed, parts.device, config.seed)
        facts = {"id": id, "name": config.name, "steps": progress.steps, "rows": parts.data.counts}
        facts |= {"monitor": parts.monitor, "monitor_mode": parts.mode}
        state, reporter = StateManager(), Reporter(directory, distributed, progress, parts.loader, run.log_every, facts)
        losses = evaluation_losses(parts.task, module)
        learners = parts.aux_modules if list(parts.aux_modules.parameters()) else None
        self.runner = Runner(
            model=module,
            optimizers=parts.optimizers,
            state=state,
            scheduler=parts.scheduler,
            loader=parts.loader,
            train_step=self.train_step,
            validation=Validation(
                Evaluator(module, parts.task, losses, parts.device, distributed, parts.aux_modules),
                parts.evaluation_loader("val"),
                parts.evaluation_loader("test"),
                Best(parts.monitor, parts.mode, train.patience, learners),
                train.eval_every or progress.steps_per_epoch,
                self.train_step.ema,
            ),
            checkpointer=Checkpointer(state, directory, run.checkpoint.keep, reporter, module),
            policy=SaveAndStopPolicy(
                distributed,
                run.checkpoint.every_steps,
                run.checkpoint.every_seconds,
                run.pause_at,
                None if run.max_seconds is None else began + run.max_seconds,
            ),
            progress=progress,
            meter=Meter(distributed, skips_overflows=train.precision == "fp16"),
            reporter=reporter,
            events=parts.events,
        )
        self._register(state)

    def _train_step(self) -> TrainStep:
        parts, train = self.parts, self.parts.config.train
        phase_steps = [
            PhaseStep(
                "" if phase.name == MAIN else f"{phase.name}/",
                functools.partial(phase.loss, parts.module),
                parts.optimizers[phase.name],
                torch.amp.GradScaler(parts.device.type) if train.precision == "fp16" else None,
            )
            for phase in parts.phases
        ]
        return TrainStep(
            phase_steps,
            parts.loader.finish,
            backend.autocaster(parts.device, train.precision),
            train.clip_norm,
            EMA(parts.module, train.ema) if train.ema else None,
            divided=train.accumulate > 1 or self.distributed.world_size > 1,
            ranks=self.distributed.world_size,
            determinism_fallback=backend.DeterminismFallback()
            if parts.config.run.deterministic and parts.device.type == "cuda"
            else None,
        )

    def _register(self, state: StateManager) -> None:
        """These names are part of the checkpoint format."""
        parts, runner = self.parts, self.runner
        phase_steps = dict(zip(parts.optimizers, self.train_step.phases, strict=True))
        stateful = [each for each in self.callbacks if isinstance(each, StateDictSource)]
        sources = {
            "model": parts.module,
            "optimizer": _nested(
                {name: OptimizerState(phase_step.optimizer, parts.module) for name, phase_step in phase_steps.items()}
            ),
            "scaler": _nested(
                {name: phase_step.scaler for name, phase_step in phase_steps.items() if phase_step.scaler}
            ),
            "ema": self.train_step.ema,
            "loss": parts.model.loss,
            "task": PerRankState(parts.task, self.distributed) if _follows_rows(parts.task) else parts.task,
            "callbacks": _nested({f"{index}-{type(each).__name__}": each for index, each in enumerate(stateful)}),
            "scheduler": parts.scheduler,
            "loader": parts.loader if isinstance(parts.data.train.rows, StateDictSource) else None,
            "progress": parts.progress,
            "meter": runner.meter,
            "best": runner.validation.best,
            "metrics": AttributeWrapper(runner, "metrics"),
            "notes": AttributeWrapper(runner, "notes"),
            "history": runner.reporter,
            "rng": self.rngs,
        }
        for name, source in sources.items():
            if isinstance(source, StateDictSource):
                state.register(name, source)
        self.schema = parts.data.schema.to_dict()
        self.setting: dict[str, Any] = {}
        """Whatever decides the last bits of the arithmetic."""
        for name in ("schema", "setting"):
            state.register(name, AttributeWrapper(self, name), write_only=True)

    def speed_up(self) -> dict[str, bool]:
        """Compile, distribute and capture the step, as far as is asked and possible. Returns which were done."""
        compiled = self.parts.config.run.compile and self._compile()
        if self.distributed.world_size > 1:
            self._distribute()
        self.runner.train_step = self._captured() if self.parts.config.run.graph is True else self.train_step
        return {"compile": compiled, "graph": self.runner.train_step is not self.train_step}

    def _compile(self) -> bool:
        for name, schedule in self.parts.config.scheduler.items():
            if not str(schedule.target).startswith("optimizer."):
                log.warning("run.compile: training uncompiled, as each value of scheduler.%s would compile anew.", name)
                return False
        torch.compiler.reset()  # What earlier runs of this process compiled must not count against this one.
        for phase_step in self.train_step.phases:
            phase_step.loss = backend.compiled(
                phase_step.loss, untimed=self.train_step.determinism_fallback is not None
            )
        return True

    def _distribute(self) -> None:
        parts = self.parts
        broadcast_tensors([*parts.module.parameters(), *parts.module.buffers()])
        owners = [each for each in (parts.module, parts.task, parts.model.loss) if isinstance(each, StateDictSource)]
        before = [copy.deepcopy(each.state_dict()) for each in owners]
        modules = [each for each in owners if isinstance(each, torch.nn.Module)]
        distribute(self.train_step, modules, move_to_device(parts.example, parts.device), rows=2, builtin=parts.builtin)
        for owner, state in zip(owners, before, strict=True):
            owner.load_state_dict(state)

    def _captured(self) -> Callable[[StepBatch], list[WeightedMetric]]:
        device = self.parts.device
        if reason := cuda_graph.unsupported_reason(self.train_step, device):
            log.warning("run.graph: training eagerly, because %s.", reason)
            return self.train_step
        return cuda_graph.CudaGraphStep(self.train_step, cuda_graph.CudaRecorder(device), self._frozen, device)

    def _frozen(self) -> list[Any]:
        """What a CUDA graph would freeze although it can change: scheduled values, and what a callback may set."""
        values = [schedule.value for _, schedule in self.parts.scheduler if not schedule.sets_lr]
        groups = (group for optimizer in self.parts.optimizers.values() for group in optimizer.param_groups)
        held = (value for group in groups for value in group.values()) if self.callbacks else ()
        return values + [id(value) if isinstance(value, torch.Tensor | list) else value for value in held]


def _follows_rows(task: Any) -> bool:
    """Whether the task has state that may differ between ranks. DDP keeps a module's alike."""
    return isinstance(task, StateDictSource) and not isinstance(task, torch.nn.Module)


def _nested(sources: dict[str, Any]) -> StateManager | None:
    manager = StateManager()
    for name, source in sources.items():
        manager.register(name, source)
    return manager if sources else None
