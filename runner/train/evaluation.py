"""Scoring a whole split, with every row counted once however many ranks share it."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.data.devices import move_to_device, named_tensors
from runner.data.joined_outputs import JoinedOutputs
from runner.data.loader import Loader
from runner.distributed.collectives import broadcast_tensors
from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.state.eval_mode import eval_mode
from runner.state.rng import seed_all
from runner.task import Batch, Figure, evaluation_losses
from runner.train.meter import WeightedMeans, to_floats
from runner.train.metric_objects import MetricObjects
from runner.train.parallel import ParallelStrategy
from runner.train.task_output import as_loss, weighted_metrics

_MAX_PENDING_VALUES = 2**24
"""Outputs stay on a GPU until they hold this many numbers, since fetching each batch's would leave it idle."""


@dataclass
class Scores:
    metrics: dict[str, float]
    rows: int
    outputs: tuple[Any, ...]
    """What the task's `figures` get."""


class _BatchResult(NamedTuple):
    position: int
    rows: int
    metrics: list[Any]
    outputs: dict[str, list[Any]]
    """`Loss.outputs` of each phase, by the prefix of that phase's metrics."""


class Evaluator:
    """Call it with a loader to score that split. `aux_modules` holds the loss and the task, if they are modules."""

    def __init__(
        self,
        module: nn.Module,
        task: Any,
        aux_modules: nn.ModuleDict,
        device: torch.device,
        distributed: Distributed,
        parallel: ParallelStrategy | None = None,
    ) -> None:
        self.parallel = parallel or ParallelStrategy(distributed, device)
        self.module, self.task, self.device, self.distributed = module, task, device, distributed
        self._modules = [module, *aux_modules.values()]
        self._losses = evaluation_losses(task, module)

    def __call__(self, loader: Loader) -> Scores:
        if self.distributed.world_size > 1:
            broadcast_tensors(self.module.buffers())  # Each rank has its own batch statistics, and rank 0's are saved.
        with self.eval_mode(), contextlib.ExitStack() as cleanup:
            batches = _BatchOutputs(self, loader, cleanup)
            scores, outputs = self._score(batches)
            metrics = batches.means.compute() | {name: float(value) for name, value in scores.items()}
            # All ranks must have the same scores, since they stop and schedule by them.
            metrics |= self.distributed.run_on_rank_zero(batches.objects.compute)
        return Scores(metrics, batches.rows, outputs)

    def eval_mode(self) -> contextlib.AbstractContextManager[None]:
        return eval_mode(self._modules, self.device)

    def figures(self, scores: Scores | None) -> dict[str, Figure]:
        lacks_outputs = hasattr(self.task, "score") and not scores
        takes_part = self.distributed.is_rank_zero or self.parallel.sharded
        if not takes_part or not hasattr(self.task, "figures") or lacks_outputs:
            return {}
        with self.eval_mode():
            seed_all(0)
            outputs = scores.outputs if scores else ()
            figures = self.parallel.call_model(lambda: dict(self.task.figures(self.module, *outputs)))
        return figures if self.distributed.is_rank_zero else {}

    def results(self, loader: Loader, objects: MetricObjects) -> Generator[_BatchResult, None, None]:
        """One pass. Every rank gets all ranks' batches, in order and on the CPU, and only a few are held at once."""
        seed_all(self.distributed.rank)  # Every evaluation draws the same numbers.
        arrived: dict[int, _BatchResult] = {}
        position, is_over = 0, False
        with contextlib.closing(loader.one_pass()) as own:
            batches = self.parallel.evaluation_batches(own)
            while not is_over:
                by_rank = self.distributed.all_gather(self._evaluate_some(batches, objects))
                is_over = all(is_last for _, is_last in by_rank)
                arrived |= {result.position: result for results, _ in by_rank for result in results}
                del by_rank
                while position in arrived:
                    yield arrived.pop(position)
                    position += 1
        seed_all(0)  # The task's `score` comes next, and must give the same on all ranks.

    def _score(self, batches: "_BatchOutputs") -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The task's own scores, and the outputs for its figures. `score_batches` may make several passes."""
        if hasattr(self.task, "score_batches"):
            return self.task.score_batches(batches)
        is_needed = hasattr(self.task, "score") or hasattr(self.task, "figures")
        outputs = JoinedOutputs(outputs for outputs in batches if is_needed).pop()
        return self.task.score(*outputs) if batches.rows and hasattr(self.task, "score") else {}, outputs

    def _evaluate_some(self, batches: Iterator[Any], objects: MetricObjects) -> tuple[list[_BatchResult], bool]:
        """Evaluate this rank's next batch, or several on a GPU. Returns the results, and whether none are left."""
        results, values, is_last = [], 0, True
        for position, batch, rows in batches:
            result = self.parallel.call_model(functools.partial(self._evaluate, position, batch, rows, objects))
            results += [result] if rows else []
            # Ranks that run each forward pass together must all stop after the same one.
            at_once = self.device.type == "cpu" or self.parallel.sharded
            if at_once or (values := values + _count_values(result.outputs)) >= _MAX_PENDING_VALUES:
                is_last = False
                break
        floats = to_floats([result.metrics for result in results])
        return [
            _BatchResult(position, rows, metrics, move_to_device(outputs, "cpu"))
            for (position, rows, _, outputs), metrics in zip(results, floats, strict=True)
        ], is_last

    def _evaluate(self, position: int, batch: Batch, rows: int, objects: MetricObjects) -> _BatchResult:
        losses = {prefix: as_loss(loss(self.module, batch)) for prefix, loss in self._losses.items()}
        for prefix, loss in losses.items():
            if isinstance(loss.outputs, Tensor):
                raise UsageError("task: Loss.outputs must be a tuple of tensors. For one, write outputs=(tensor,).")
            objects.register(prefix, loss)
        metrics = [metric for prefix, loss in losses.items() for metric in weighted_metrics(loss, rows, prefix)]
        return _BatchResult(position, rows, metrics, {prefix: list(loss.outputs) for prefix, loss in losses.items()})


class _BatchOutputs:
    """Each iteration runs the model over the split, and gives each batch's outputs. The first adds up the metrics."""

    def __init__(self, evaluator: Evaluator, loader: Loader, cleanup: contextlib.ExitStack) -> None:
        self.evaluator, self.loader, self.cleanup = evaluator, loader, cleanup
        self.means, self.objects, self.rows = WeightedMeans(), MetricObjects(), 0

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        is_first = not self.rows
        for result in self.cleanup.enter_context(contextlib.closing(self.evaluator.results(self.loader, self.objects))):
            if is_first:
                self.rows += result.rows
                for metric in result.metrics:
                    self.means.add(*metric)
                if self.evaluator.distributed.is_rank_zero:
                    self.objects.update(result.outputs)
            yield tuple(output for outputs in result.outputs.values() for output in outputs)


def _count_values(outputs: Any) -> int:
    return sum(tensor.numel() for _, tensor in named_tensors(outputs))
