"""Scoring a whole split, with every row counted once however many ranks share it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.loader import Loader
from runner.distributed.collectives import broadcast_tensors
from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.state.eval_mode import eval_mode
from runner.state.rng import RandomState, seed_all
from runner.task import Figure, Task
from runner.train.meter import Means, fetched
from runner.train.step import as_loss, weighted_metrics


@dataclass
class Scores:
    metrics: dict[str, float]
    rows: int
    outputs: tuple[Tensor, ...]


@dataclass
class Evaluator:
    module: nn.Module
    task: Any
    losses: dict[str, Task]
    """What to call on each batch, by the prefix of its metrics."""
    device: torch.device
    distributed: Distributed
    aux_modules: nn.ModuleDict
    """The loss and the task, if they are modules."""
    _seeded: dict[int, Any] = field(default_factory=dict, init=False)
    """The generators' state after each seed. Loading it takes an eighth of the time of seeding."""

    def __call__(self, loader: Loader) -> Scores:
        if self.distributed.world_size > 1:
            broadcast_tensors(
                self.module.buffers()
            )  # Each rank has batch statistics of its own, and rank 0's are saved.
        with self._evaluating():
            return self._score(self.distributed.all_gather(self._own_batches(loader)))

    def _score(self, by_rank: list[list[Any]]) -> Scores:
        batches = sorted((batch for own in by_rank for batch in own), key=lambda batch: batch[0])
        means = Means()
        for _, _, readings, _ in batches:
            for reading in readings:
                means.add(*reading)
        outputs = tuple(torch.cat(parts) for parts in zip(*(batch[3] for batch in batches), strict=True))
        metrics = means.values()
        if batches and hasattr(self.task, "score"):
            self._seed(0)  # All ranks must get the same scores, as they stop and schedule by them.
            metrics |= {name: float(value) for name, value in self.task.score(*outputs).items()}
        return Scores(metrics, sum(batch[1] for batch in batches), outputs)

    def figures(self, scores: Scores | None) -> dict[str, Figure]:
        if (
            not self.distributed.is_rank_zero
            or not hasattr(self.task, "figures")
            or (hasattr(self.task, "score") and not scores)
        ):
            return {}
        with self._evaluating():
            self._seed(0)
            return dict(self.task.figures(self.module, *(scores.outputs if scores else ())))

    def _own_batches(self, loader: Loader) -> list[tuple[int, int, list[Any], list[Tensor]]]:
        seen = []
        self._seed(self.distributed.rank)
        with contextlib.closing(loader.one_pass()) as batches:
            for position, batch, rows in batches:
                losses = {prefix: as_loss(loss(self.module, batch)) for prefix, loss in self.losses.items()}
                if any(isinstance(loss.outputs, Tensor) for loss in losses.values()):
                    raise UsageError("task: Loss.outputs must be a tuple of tensors. For one, write outputs=(tensor,).")
                readings = [each for prefix, loss in losses.items() for each in weighted_metrics(loss, rows, prefix)]
                seen.append((position, rows, readings, [each for loss in losses.values() for each in loss.outputs]))
        numbers = iter(fetched([reading for batch in seen for reading in batch[2]]))
        return [
            (position, rows, [next(numbers) for _ in readings], [each.cpu() for each in outputs])
            for position, rows, readings, outputs in seen
        ]

    def _seed(self, seed: int) -> None:
        """Evaluation draws the same numbers each time."""
        rngs = RandomState(self.device)
        if seed not in self._seeded:
            seed_all(seed)
            self._seeded[seed] = rngs.state_dict()
        rngs.load_state_dict(self._seeded[seed])

    def _evaluating(self) -> contextlib.AbstractContextManager[None]:
        return eval_mode([self.module, *self.aux_modules.values()], self.device)
