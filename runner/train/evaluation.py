"""Scoring a whole split, with every row counted once however many ranks share it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.data.devices import move_to_device
from runner.data.loader import Loader
from runner.distributed.collectives import broadcast_tensors
from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.state.eval_mode import eval_mode
from runner.state.rng import seed_all
from runner.task import Figure, evaluation_losses
from runner.train.meter import WeightedMeans, to_floats
from runner.train.task_output import as_loss, weighted_metrics


@dataclass
class Scores:
    metrics: dict[str, float]
    rows: int
    outputs: tuple[Any, ...]


class _BatchResult(NamedTuple):
    position: int
    rows: int
    metrics: list[Any]
    outputs: list[Any]


class Evaluator:
    """`aux_modules` holds the loss and the task, if they are modules."""

    def __init__(
        self, module: nn.Module, task: Any, aux_modules: nn.ModuleDict, device: torch.device, distributed: Distributed
    ) -> None:
        self.module, self.task, self.device, self.distributed = module, task, device, distributed
        self._modules = [module, *aux_modules.values()]
        self._losses = evaluation_losses(task, module)

    def __call__(self, loader: Loader) -> Scores:
        if self.distributed.world_size > 1:
            broadcast_tensors(self.module.buffers())  # Each rank has its own batch statistics, and rank 0's are saved.
        with eval_mode(self._modules, self.device):
            by_rank = self.distributed.all_gather(self._evaluate_own_batches(loader))
            batches = sorted((batch for batches in by_rank for batch in batches), key=lambda batch: batch.position)
            means = WeightedMeans()
            for batch in batches:
                for metric in batch.metrics:
                    means.add(*metric)
            outputs = tuple(map(_join, zip(*(batch.outputs for batch in batches), strict=True)))
            metrics = means.compute()
            if batches and hasattr(self.task, "score"):
                seed_all(0)  # All ranks must get the same scores, since they stop and schedule by them.
                metrics |= {name: float(value) for name, value in self.task.score(*outputs).items()}
        return Scores(metrics, sum(batch.rows for batch in batches), outputs)

    def figures(self, scores: Scores | None) -> dict[str, Figure]:
        lacks_outputs = hasattr(self.task, "score") and not scores
        if not self.distributed.is_rank_zero or not hasattr(self.task, "figures") or lacks_outputs:
            return {}
        with eval_mode(self._modules, self.device):
            seed_all(0)
            return dict(self.task.figures(self.module, *(scores.outputs if scores else ())))

    def _evaluate_own_batches(self, loader: Loader) -> list[_BatchResult]:
        results = []
        seed_all(self.distributed.rank)  # Every evaluation draws the same numbers.
        with contextlib.closing(loader.one_pass()) as batches:
            for position, batch, rows in batches:
                losses = {prefix: as_loss(loss(self.module, batch)) for prefix, loss in self._losses.items()}
                if any(isinstance(loss.outputs, Tensor) for loss in losses.values()):
                    raise UsageError("task: Loss.outputs must be a tuple of tensors. For one, write outputs=(tensor,).")
                metrics = [metric for prefix, loss in losses.items() for metric in weighted_metrics(loss, rows, prefix)]
                outputs = [output for loss in losses.values() for output in loss.outputs]
                results.append(_BatchResult(position, rows, metrics, outputs))
        # Nothing is read back until all batches are queued, so the device does not idle between them.
        floats = iter(to_floats([metric for result in results for metric in result.metrics]))
        return [
            _BatchResult(position, rows, [next(floats) for _ in metrics], move_to_device(outputs, "cpu"))
            for position, rows, metrics, outputs in results
        ]


def _join(parts: Sequence[Any]) -> Any:
    """One output of all batches: a tensor if its rows are all of one shape, and otherwise a list of the rows."""
    for part in parts:
        if not isinstance(part, Tensor | np.ndarray | list | tuple) or getattr(part, "ndim", 1) == 0:
            raise UsageError(
                f"task: each of Loss.outputs must be a tensor or a list with an entry for each row, but one is "
                f"{part!r:.60}. A number for the whole batch goes in Loss.metrics."
            )
    if all(isinstance(part, Tensor) for part in parts) and len({part.shape[1:] for part in parts if part.numel()}) < 2:
        return torch.cat(list(parts))
    return [row for part in parts for row in part]
