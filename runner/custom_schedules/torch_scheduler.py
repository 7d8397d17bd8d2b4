"""One of torch's own schedulers, such as OneCycleLR, as a schedule of a run."""

import contextlib
import copy
import itertools
import json
import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from runner import typed
from runner.errors import UsageError, suggest
from runner.imports import instantiate
from runner.schedule.binding import has_state
from runner.schedule.scheduler import StepEvent, Unit

log = logging.getLogger(__name__)

_LENGTH_ARGUMENTS = ("T_max", "total_steps", "num_training_steps")
_SCHEDULED_KEYS = ("lr", "momentum", "betas")


class TorchSchedule:
    """Each optimizer gets a scheduler, which is stepped once for each finished step or epoch.

    `length` is the run's, in `unit`. A `ReduceLROnPlateau` is stepped with the `monitor`ed metric instead.
    """

    event: StepEvent = "before_step"

    def __init__(
        self,
        node: Mapping[str, Any],
        optimizers: Sequence[Optimizer],
        unit: Unit,
        length: int,
        monitor: tuple[str, str],
        where: str,
    ) -> None:
        self.node, self.optimizers, self.unit, self.where = node, optimizers, unit, where
        self._length, (self._metric, self._mode) = length, monitor
        self._stand_ins = list(map(_stand_in, optimizers))
        initial = self._group_values()
        self._start()
        self.watches_metric = isinstance(self.schedulers[0], ReduceLROnPlateau)
        depends_on = monitor if self.watches_metric else [unit, length]
        self._arguments = json.dumps([node, depends_on, initial], sort_keys=True, default=str)
        first = self.schedulers[0]
        if self.watches_metric and first.mode != self._mode and "mode" not in node:  # Only torch's own class gets it.
            log.warning(
                "%s: its mode is %s, but that of %s is %s, so it decays while the metric improves. Give it mode=%s.",
                *(where, first.mode, self._metric, self._mode, self._mode),
            )
        if isinstance(first, OneCycleLR) and first.total_steps < length - 1:
            raise UsageError(
                f"{where}: OneCycleLR ends after {first.total_steps} {unit}s, but the run has {length}. "
                "Leave out total_steps, epochs and steps_per_epoch to have it span the run."
            )

    @property
    def value(self) -> float:
        """The first group's learning rate."""
        return float(self.optimizers[0].param_groups[0]["lr"])

    @property
    def arguments(self) -> dict[str, Any]:
        """All that its values depend on, apart from a watched metric."""
        return {"all": self._arguments}

    @property
    def sets_lr(self) -> bool:
        """Its value is a learning rate. A graph itself watches the optimizer's other options, such as the momentum."""
        return True

    def apply(self, step: int, epoch: int) -> float:
        n = step if self.unit == "step" else epoch
        if n < self._n and not self.watches_metric:  # A warm start has taken this state, but counts from 0.
            self._restart()
        while self._n < n:  # This is one round, unless the run starts from another's progress.
            self._n += 1
            for scheduler in () if self.watches_metric else self.schedulers:
                self._step(scheduler, self._n)
        return self.value

    def observe(self, metrics: Mapping[str, Any]) -> None:
        if self.watches_metric and self._metric not in metrics:
            raise UsageError(f"{self.where}: validation gives no {self._metric!r}. {suggest(self._metric, metrics)}")
        for scheduler in self.schedulers if self.watches_metric else ():
            scheduler.step(metrics[self._metric])

    def preview(self, counts: Iterable[int]) -> list[float]:
        """The values at these n, which must not decrease, from a scheduler of its own."""
        optimizer, values, done = copy.deepcopy(self._stand_ins[0]), [], 0
        scheduler = self._build(self.node, optimizer, self._length, self.where)
        for n in counts:
            while done < n and not self.watches_metric:
                done += 1
                self._step(scheduler, done)
            values.append(float(optimizer.param_groups[0]["lr"]))
        return values

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self.schedulers]
        # A curve that takes over this state finds no position, and starts afresh.
        own = {"n": self._n, "arguments": self._arguments, "schedulers": states, "groups": self._group_values()}
        return {"position": None, "torch": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A scheduler's state includes its arguments. So under others, `apply` steps it from its start instead."""
        saved = state.get("torch")
        if saved and saved["arguments"] == self._arguments:
            for scheduler, scheduler_state in zip(self.schedulers, saved["schedulers"], strict=True):
                scheduler.load_state_dict(copy.deepcopy(scheduler_state))
            self._n = saved["n"]
            # Most schedulers compute a value from the one before, which a warm start's optimizer does not have.
            for group, values in zip(self._groups(), saved["groups"], strict=True):
                group.update(values)

    def reapply(self) -> None:
        """The values are in the optimizers' groups, and are loaded with them."""

    def _start(self) -> None:
        self.schedulers = [self._build(self.node, optimizer, self._length, self.where) for optimizer in self.optimizers]
        self._n = 0

    def _restart(self) -> None:
        configured = (group for stand_in in self._stand_ins for group in stand_in.param_groups)
        for group, values in zip(self._groups(), configured, strict=True):
            group.update({key: values[key] for key in _SCHEDULED_KEYS if key in values})
        self._start()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _group_values(self) -> list[dict[str, Any]]:
        return [{key: group[key] for key in _SCHEDULED_KEYS if key in group} for group in self._groups()]

    def _build(self, node: Mapping[str, Any], optimizer: Optimizer, length: int, where: str) -> Any:
        """The `schedulers` of a SequentialLR or a ChainedScheduler need the optimizer too, and their own lengths."""
        node = {key: value for key, value in node.items() if key != "_partial_"}
        if isinstance(inner := node.get("schedulers"), list):
            starts = [0, *typed.check(list[int], node.get("milestones", []), f"{where}.milestones")]
            spans = dict(enumerate(max(1, end - start) for start, end in itertools.pairwise([*starts, length])))
            node["schedulers"] = [
                self._build(item, optimizer, spans.get(index, length), f"{where}.schedulers[{index}]")
                for index, item in enumerate(inner)
            ]
        inferred: dict[str, Any] = {"optimizer": optimizer}
        if node["_target_"].endswith(".ReduceLROnPlateau"):
            inferred["mode"] = self._mode
        if "epochs" not in node:
            inferred |= dict.fromkeys(_LENGTH_ARGUMENTS, length)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                scheduler = instantiate(node, where, **inferred)
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, ArithmeticError) as error:
            if isinstance(error, KeyError) and error.args[0] in ("betas", "momentum"):
                raise UsageError(
                    f"{where}: it cycles the momentum, which not all the optimizer's groups have as {error}. "
                    f"Add {where}.cycle_momentum=false."
                ) from error
            raise UsageError(f"{where} ({node['_target_']}) cannot be built: {error}") from error
        if not has_state(scheduler) or not hasattr(scheduler, "step"):
            raise UsageError(
                f"{where}._target_: {node['_target_']} must take `optimizer`, and give an object with step, "
                "state_dict and load_state_dict. For a function of the step, use `type` in place of `_target_`."
            )
        return scheduler

    def _step(self, scheduler: Any, n: int) -> None:
        try:
            # torch warns if its first step comes before the optimizer's, as it does in a warm start.
            with warnings.catch_warnings(action="ignore") if n == 1 else contextlib.nullcontext():
                scheduler.step()
        except (ValueError, TypeError, ArithmeticError) as error:
            raise UsageError(f"{self.where}: {type(scheduler).__name__} fails at {self.unit} {n}: {error}") from error


def drop_plateau_state(state: dict[str, Any]) -> bool:
    """Empty a schedule's state if it is that of a ReduceLROnPlateau, which holds a score. Returns whether it was."""
    if is_plateau := any("best" in scheduler for scheduler in state.get("torch", {}).get("schedulers", ())):
        del state["torch"]
    return is_plateau


def _stand_in(optimizer: Optimizer) -> Optimizer:
    """An optimizer with the same hyperparameters, and none of the weights."""
    groups = [group | {"params": [torch.zeros(1)]} for group in optimizer.param_groups]
    return Optimizer(groups, dict(optimizer.defaults))
