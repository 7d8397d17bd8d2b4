"""The built-in task: predict the target from the inputs, and score the predictions over the whole set."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from runner.data.outputs import JoinedOutputs
from runner.errors import UsageError
from runner.imports import bind
from runner.model.confusion_matrix import confusion_figures
from runner.model.dry_run import dry_run_mode
from runner.model.generation import continue_text
from runner.model.loss import check_loss, check_output, dry_run_loss, make_loss_fn
from runner.model.many_classes import MAX_HELD_VALUES, score_in_two_passes
from runner.model.metrics import classification, regression
from runner.model.model import Model
from runner.task import Batch, Figure, Loss, MetricObject, is_metric_object
from runner.typed import check

_METRIC_NAMES = {
    "category": ("accuracy", "f1", "auc", "baseline_accuracy", "baseline_f1"),
    "number": ("rmse", "mae", "r2", "baseline_rmse", "baseline_mae", "baseline_r2"),
    "sequence": ("accuracy", "baseline_accuracy"),
    "tensor": (),
}


class Supervised:
    """`metrics` maps extra metrics' names to functions of (predictions, targets), objects or `_target_` nodes."""

    def __init__(self, model: Model, metrics: Mapping[str, Any] | None = None) -> None:
        if model.schema.target is None:
            raise UsageError("data.target: the data has no target to predict. Name one, or bring a task: task=custom.")
        self.model, self.target = model, model.schema.target
        check_loss(model.loss, self.target)
        self.names = ["loss", *_METRIC_NAMES[self.target.kind]]
        self.metrics: dict[str, Callable[[Tensor, Tensor], Any]] = {}
        self.metric_objects: dict[str, MetricObject] = {}
        for name, node in check(dict[str, Any], {} if metrics is None else metrics, "task.metrics").items():
            where = f"task.metrics.{name}"
            if name in self.names:
                raise UsageError(f"{where}: a built-in metric has this name. Choose another.")
            metric: Any = node if callable(node) else bind(check(dict[str, Any], node, where), where, 2)
            if is_metric_object(metric):
                self.metric_objects[name] = _DecodingMetric(metric, self._decoded, bool(self.target.labels))
            else:
                self.metrics[name] = metric
        self.names += [*self.metrics, *self.metric_objects]
        self._majority_label = int(np.argmax(self.target.counts or [0]))
        self._training_loss = make_loss_fn(model.loss, self.target, training=True)
        self._evaluation_loss = make_loss_fn(model.loss, self.target, training=False)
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
            if kind == "category" and not self.metrics and (values := values + outputs[0].numel()) > MAX_HELD_VALUES:
                first, classes = itertools.chain(iter([joined.pop()]), rest), len(self.target.labels)
                del outputs
                scores, labels = score_in_two_passes(first, batches, self.model.decode, classes, self._majority_label)
                return _defined(scores), labels
        outputs = joined.pop()
        labels = (self.model.decode(outputs[0]).argmax(1), outputs[1]) if kind == "category" and outputs else ()
        return self.score(*outputs), labels

    def score(self, *outputs: Any) -> dict[str, float]:
        """The metrics of a whole set, from the concatenated `Loss.outputs`. Undefined metrics are left out."""
        if not outputs or (self.target.labels and outputs[0].isnan().any()):
            return {}  # argmax would treat a NaN as the predicted class.
        predicted, truth = self._decoded(*outputs)
        scores: dict[str, float] = {}
        if self.target.kind == "category":
            scores = classification(predicted.numpy(), truth.numpy(), self._majority_label)
        elif self.target.kind == "number":
            shape = len(truth), -1
            center = np.array(self.target.center)
            scores = regression(predicted.reshape(shape).numpy(), truth.reshape(shape).numpy(), center)
        elif self.target.kind == "sequence":
            scores = self._token_accuracy([(predicted, truth)])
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
        return confusion_figures(labels[0].numpy(), labels[1].numpy(), self.target.labels) if labels else {}

    def _decoded(self, *outputs: Any) -> tuple[Any, Any]:
        """The predictions and the targets as a metric gets them: probabilities, or numbers in the target's units."""
        predicted, truth = (output.detach().cpu() if isinstance(output, Tensor) else output for output in outputs)
        if self.target.kind == "category":
            return self.model.decode(predicted.double()), truth
        if self.target.kind == "number":
            return self.model.decode(predicted.double()).squeeze(1), self.model.decode(truth.double()).squeeze(1)
        return predicted, truth

    def _token_accuracy(self, batches: Iterable[Sequence[Tensor]]) -> dict[str, float]:
        tokens = right = frequent = 0
        for predicted, truth in batches:
            tokens += truth.numel()
            right += int(truth.eq(predicted).sum())
            frequent += int(truth.eq(self._majority_label).sum())
        return {"accuracy": right / tokens, "baseline_accuracy": frequent / tokens} if tokens else {}


class _DecodingMetric(nn.Module):
    """Updates a metric object with what a metric's function would get."""

    def __init__(self, metric: MetricObject, decode: Callable[..., tuple[Any, Any]], has_labels: bool) -> None:
        super().__init__()
        self.metric, self.has_labels, self.has_nan = metric, has_labels, False
        self.decode = lambda *outputs: decode(*outputs)  # Copying a bound method would copy the model too.

    def reset(self) -> None:
        self.metric.reset()

    def update(self, *outputs: Any) -> None:
        self.has_nan = self.has_nan or (self.has_labels and bool(outputs[0].isnan().any()))
        if not self.has_nan:
            predicted, truth = self.decode(*outputs)
            # torchmetrics' binary metrics take the second class's probability alone.
            is_binary = any(type(part).__name__.startswith("Binary") for part in self.modules())
            self.metric.update(predicted[:, 1] if is_binary and predicted.shape[1:] == (2,) else predicted, truth)

    def compute(self) -> Any:
        return {} if self.has_nan else self.metric.compute()


def _defined(scores: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if math.isfinite(value)}
