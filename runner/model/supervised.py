"""The built-in task: predict the target from the inputs, and score the predictions over the whole set."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.joined_outputs import JoinedOutputs
from runner.errors import UsageError
from runner.imports import bind
from runner.model.confusion_matrix import confusion_figures
from runner.model.dry_run import dry_run_mode
from runner.model.generation import continue_text
from runner.model.loss import check_loss, check_output, dry_run_loss, make_loss_fn
from runner.model.many_classes import MAX_HELD_VALUES, score_in_two_passes
from runner.model.metrics import THRESHOLD
from runner.model.model import Model, unscale
from runner.model.target_layout import spans
from runner.model.target_scores import MAX_SCORED_TARGETS, metric_names, score_target
from runner.task import Batch, Figure, Loss, MetricObject, is_metric_object
from runner.typed import check


class Supervised:
    """`metrics` maps extra metrics' names to functions of (predictions, targets), objects or `_target_` nodes."""

    def __init__(self, model: Model, metrics: Mapping[str, Any] | None = None) -> None:
        if model.schema.target is None:
            raise UsageError("data.target: the data has no target to predict. Name one, or bring a task: task=custom.")
        self.model, self.target = model, model.schema.target
        check_loss(model.loss, self.target)
        self._has_labels = any(part.labels for part in self.target.each()) and not self.target.is_raw
        self.names = ["loss", *metric_names(self.target)]
        self.metrics: dict[str, Callable[[Tensor, Tensor], Any]] = {}
        self.metric_objects: dict[str, MetricObject] = {}
        for name, node in check(dict[str, Any], {} if metrics is None else metrics, "task.metrics").items():
            where = f"task.metrics.{name}"
            if self._is_reserved(name):
                raise UsageError(f"{where}: a built-in metric has this name. Choose another.")
            metric: Any = node if callable(node) else bind(check(dict[str, Any], node, where), where, 2)
            if is_metric_object(metric):
                self.metric_objects[name] = _DecodingMetric(
                    metric, self._for_metrics, self._has_labels, self.target.kind
                )
            else:
                self.metrics[name] = metric
        self.names = list(dict.fromkeys([*self.names, *self.metrics, *self.metric_objects]))
        self._training_loss = make_loss_fn(model.loss, self.target, training=True)
        self._evaluation_loss = make_loss_fn(model.loss, self.target, training=False)
        # A dry run shows a mistake in the model or the loss before anything is trained.
        batch = model.example()
        output = model.check(batch)
        check_output(model.loss, output, model.gives_probabilities)
        if self.target.key in batch:
            with dry_run_mode(model.loss if isinstance(model.loss, nn.Module) else model.module, model.device):
                dry_run_loss(self._training_loss, output, batch[self.target.key])

    def __call__(self, module: Any, batch: Batch) -> Loss:
        return self._training_loss(self.model.output(module, batch), batch[self.target.key])

    def evaluate(self, module: Any, batch: Batch) -> Loss:
        output, truth = self.model.output(module, batch), batch[self.target.key]
        loss = self._evaluation_loss(output, truth)
        if self.target.kind == "sequence":
            loss.outputs = output.argmax(-1), truth
        elif self.target.kind != "tensor" or self.metrics or self.metric_objects:
            loss.outputs = output, truth
        loss.metrics = {**loss.metrics, **self.metric_objects}
        return loss

    def score_batches(self, batches: Iterable[Sequence[Any]]) -> tuple[dict[str, float], tuple[Tensor, ...]]:
        """The metrics, and a classifier's predicted and true labels. Only a user's function needs all outputs."""
        kind = self.target.kind
        if kind == "sequence" and not self.metrics:
            return self._token_accuracy(batches), ()
        joined, values, rest = JoinedOutputs(), 0, iter(batches)
        for outputs in rest:
            if kind != "tensor" or self.metrics:
                joined.add(outputs)
            if kind == "category" and not self.metrics:
                values += outputs[0].numel()
            if values > MAX_HELD_VALUES:
                first_pass, classes = itertools.chain(iter([joined.pop()]), rest), len(self.target.labels)
                del outputs
                scores, labels = score_in_two_passes(
                    first_pass, batches, self.model.decode, classes, self.target.majority_label
                )
                return _defined(scores), labels
        outputs = joined.pop()
        return self.score(*outputs), self._classes(*outputs) if outputs else ()

    def score(self, *outputs: Any) -> dict[str, float]:
        """The metrics of a whole set, from the concatenated `Loss.outputs`. Undefined metrics are left out."""
        if not outputs or (self._has_labels and outputs[0].isnan().any()):
            return {}  # argmax would treat a NaN as the predicted class.
        scores = self._builtin_scores(*outputs)
        predicted, truth = self._for_metrics(*outputs) if self.metrics else outputs
        for name, metric in self.metrics.items():
            value = metric(predicted, truth)
            try:
                scores[name] = float(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise UsageError(f"task.metrics.{name}: must return one number, but returned {value!r:.80}.") from error
        return _defined(scores)

    def figures(self, module: Any, *labels: Tensor) -> dict[str, Figure]:
        if self.target.kind == "sequence":
            with dry_run_mode(module, self.model.device):
                return {"sample": continue_text(self.model, module, "")}
        figures: dict[str, Figure] = {}
        categories = [part for part in self.target.each() if part.kind == "category"][:MAX_SCORED_TARGETS]
        for part, predicted, truth in zip(categories, labels[::2], labels[1::2], strict=False):
            drawn = confusion_figures(predicted.numpy(), truth.numpy(), part.labels)
            figures |= {f"{part.name}/{name}" if self.target.parts else name: drawn[name] for name in drawn}
        return figures

    def _is_reserved(self, name: str) -> bool:
        return name in self.names

    def _builtin_scores(self, *outputs: Any) -> dict[str, float]:
        if self.target.kind == "sequence":
            return self._token_accuracy([outputs])
        if self.target.kind == "tensor":
            return {}
        return score_target(self.target, *map(Tensor.numpy, self._decoded(*outputs)))

    def _classes(self, *outputs: Any) -> tuple[Tensor, ...]:
        """The predicted and the true class of each row, for each target that is a category."""
        if self.target.kind == "category":
            return self.model.decode(outputs[0]).argmax(1), outputs[1]
        classes: list[Tensor] = []
        for part, in_output, in_truth in spans(self.target.parts):
            if part.kind == "category":
                classes += outputs[0][:, in_output].argmax(1), outputs[1][:, in_truth].long()
        return tuple(classes)

    def _decoded(self, output: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities or numbers in the target's units, and the targets with their numbers in those units."""
        predicted, truth = self.model.decode(output.detach().cpu().double()), truth.cpu()
        if self.target.kind in ("number", "mixed"):
            truth = truth.to(torch.float64, copy=True)
            for part, _, in_truth in spans(self.target.each()):
                if part.kind == "number":
                    truth[:, in_truth] = unscale(part, truth[:, in_truth])
        return predicted, truth

    def _for_metrics(self, *outputs: Any) -> tuple[Any, Any]:
        """The predictions and the targets as the user's metrics get them."""
        predicted, truth = (output.detach().cpu() if isinstance(output, Tensor) else output for output in outputs)
        if self.target.is_raw or self.target.kind == "sequence":
            return predicted, truth
        predicted, truth = self._decoded(predicted, truth)
        if self.target.kind == "number":
            return predicted.squeeze(1), truth.squeeze(1)
        return predicted, (truth >= THRESHOLD).long() if self.target.kind == "multilabel" else truth

    def _token_accuracy(self, batches: Iterable[Sequence[Tensor]]) -> dict[str, float]:
        tokens = right = frequent = 0
        for predicted, truth in batches:
            tokens += truth.numel()
            right += int(truth.eq(predicted).sum())
            frequent += int(truth.eq(self.target.majority_label).sum())
        return {"accuracy": right / tokens, "baseline_accuracy": frequent / tokens} if tokens else {}


class _DecodingMetric(nn.Module):
    """Updates a metric object with what a metric's function would get."""

    def __init__(
        self, metric: MetricObject, decode: Callable[..., tuple[Any, Any]], has_labels: bool, kind: str
    ) -> None:
        super().__init__()
        self.metric, self.has_labels, self.has_nan = metric, has_labels, False
        self.is_multilabel = kind == "multilabel"
        self.decode = lambda *outputs: decode(*outputs)  # Copying a bound method would copy the model too.

    def reset(self) -> None:
        self.metric.reset()

    def update(self, *outputs: Any) -> None:
        self.has_nan = self.has_nan or (self.has_labels and bool(outputs[0].isnan().any()))
        if not self.has_nan:
            predicted, truth = self.decode(*outputs)
            # torchmetrics' binary metrics take the second class's probability alone.
            is_binary = any(type(part).__name__.startswith("Binary") for part in self.modules())
            has_two_classes = is_binary and not self.is_multilabel and predicted.shape[1:] == (2,)
            self.metric.update(predicted[:, 1] if has_two_classes else predicted, truth)

    def compute(self) -> Any:
        return {} if self.has_nan else self.metric.compute()


def _defined(scores: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if math.isfinite(value)}
