"""The best weights so far, and early stopping."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from runner.errors import UsageError, suggest
from runner.state.codec import map_tensors
from runner.state.device_loading import DeviceLoadingWrapper
from runner.state.manager import StateDictSource
from runner.state.shards import Shard, as_shard
from runner.state.weights import with_layer_versions

log = logging.getLogger(__name__)


class WeightsSnapshot(NamedTuple):
    """The weights and scheduled values that one validation scored. `BestTracker` explains the fields."""

    weights: dict[str, Any]
    aux_weights: dict[str, Any] | None
    scheduled: dict[str, float] | None


@dataclass
class BestTracker:
    """Keeps the weights of the validation with the best monitored value. Without a monitor, that is the latest."""

    module: nn.Module
    aux_modules: nn.ModuleDict
    """The loss and the task, if they are modules."""
    monitor: str | None
    mode: str
    patience: int | None = None
    attributes: StateDictSource | None = None
    """The numbers in the module that schedules set, if there are any."""
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Any] | None = None
    """Better ones replace them. They never change in place, since a save reads them without a copy."""
    aux_weights: dict[str, Any] | None = None
    """Those of the loss and the task, if they have parameters. The test needs the ones that went with `weights`."""
    scheduled: dict[str, float] | None = None
    """The values of `attributes` that went with `weights`."""
    validations_since_best: int = 0

    def update(self, step: int, metrics: dict[str, float], snapshot: WeightsSnapshot | None = None) -> None:
        """`snapshot` has the weights that `metrics` are of, if the module may have changed since."""
        if self.monitor is None:
            improved = has_no_best = True
        else:
            if self.monitor not in metrics:
                hint = suggest(self.monitor, metrics)
                raise UsageError(f"train.monitor: validation does not report {self.monitor!r}. {hint}")
            value, best = metrics[self.monitor], self.metrics.get(self.monitor, math.nan)
            has_no_best = math.isnan(best)
            improved = not math.isnan(value) and (has_no_best or (value < best if self.mode == "min" else value > best))
        self.validations_since_best = 0 if improved else self.validations_since_best + 1
        if improved or has_no_best:
            self.step, self.metrics = step, metrics
            self.weights, self.aux_weights, self.scheduled = snapshot or self.copy_weights()

    def forget(self) -> None:
        """Go on as if nothing had been validated yet."""
        self.step = self.weights = self.aux_weights = self.scheduled = None
        self.metrics, self.validations_since_best = {}, 0

    def copy_weights(self) -> WeightsSnapshot:
        return WeightsSnapshot(
            self._copy_state(self.module),
            self._copy_state(self.aux_modules) if list(self.aux_modules.parameters()) else None,
            self.attributes.state_dict() if self.attributes else None,
        )

    @property
    def best_snapshot(self) -> WeightsSnapshot:
        assert self.weights is not None, "a validation comes first"
        return WeightsSnapshot(self.weights, self.aux_weights, self.scheduled)

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.validations_since_best >= self.patience

    def load_best_weights(self, last_step: int, device: torch.device) -> None:
        self.load_weights(self.best_snapshot, device)
        if self.attributes and not self.scheduled and self.step != last_step:
            log.warning(
                "The checkpoint has no record of what schedules had set in the model at step %s. "
                "The best weights are tested with the last step's values.",
                self.step,
            )

    def load_weights(self, snapshot: WeightsSnapshot, device: torch.device) -> None:
        _load(self.module, snapshot.weights, device)
        if snapshot.aux_weights and list(self.aux_modules.parameters()):
            _load(self.aux_modules, snapshot.aux_weights, device)
        if self.attributes and snapshot.scheduled:
            self.attributes.load_state_dict(snapshot.scheduled)

    def state_dict(self) -> dict[str, Any]:
        # The keys "bad" and "learnt" are part of the checkpoint format.
        state: dict[str, Any] = {"step": self.step, "metrics": self.metrics, "weights": self.weights}
        if self.attributes:  # A stored model needs the values of this step too, and has no scheduler to compute them.
            state |= {"scheduled": self.scheduled, "scheduled_last": self.attributes.state_dict()}
        return state | {"bad": self.validations_since_best} | ({"learnt": self.aux_weights} if self.aux_weights else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics, self.weights = state["step"], state["metrics"], state["weights"]
        self.validations_since_best, self.aux_weights = state["bad"], state.get("learnt")
        self.scheduled = state.get("scheduled")

    def _copy_state(self, module: nn.Module) -> dict[str, Any]:
        return {key: copy_to_cpu(key, value) for key, value in module.state_dict().items()}


def _load(module: nn.Module, weights: dict[str, Any], device: torch.device) -> None:
    DeviceLoadingWrapper(module, device).load_state_dict(with_layer_versions(weights, module.state_dict()))


def copy_to_cpu(key: str, value: Any) -> Any:
    if shard := as_shard(value):
        return Shard(shard.rows.to("cpu", copy=True), shard.shape)
    return map_tensors(lambda tensor: tensor.to("cpu", copy=True), value, f"state['model'][{key!r}]")
