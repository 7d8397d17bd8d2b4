"""The built-in task: predict the target from the inputs, and score the predictions over the whole set."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from runner.errors import UsageError
from runner.imports import bind
from runner.model.confusion_matrix import confusion_figures
from runner.model.dry_run import dry_run_mode
from runner.model.generation import continue_text
from runner.model.loss import check_loss, check_output, dry_run_loss, make_loss_fn
from runner.model.metrics import classification, regression
from runner.model.model import Model
from runner.task import Batch, Figure, Loss
from runner.typed import check

_METRIC_NAMES = {
    "category": ("accuracy", "f1", "auc", "baseline_accuracy", "baseline_f1"),
    "number": ("rmse", "mae", "r2", "baseline_rmse", "baseline_mae", "baseline_r2"),
    "sequence": ("accuracy", "baseline_accuracy"),
    "tensor": (),
}


class Supervised:
    """`metrics` maps extra metrics' names to functions of (predictions, targets), or to their `_target_` nodes."""

    def __init__(self, model: Model, metrics: Mapping[str, Any] | None = None) -> None:
        if model.schema.target is None:
            raise UsageError("data.target: the data has no target to predict. Name one, or bring a task: task=custom.")
        self.model, self.target = model, model.schema.target
        check_loss(model.loss, self.target)
        self.names = ["loss", *_METRIC_NAMES[self.target.kind]]
        self.metrics: dict[str, Callable[[Tensor, Tensor], Any]] = {}
        for name, node in check(dict[str, Any], {} if metrics is None else metrics, "task.metrics").items():
            where = f"task.metrics.{name}"
            if name in self.names:
                raise UsageError(f"{where}: a built-in metric has this name. Choose another.")
            self.metrics[name] = node if callable(node) else bind(check(dict[str, Any], node, where), where, 2)
        self.names += self.metrics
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
        elif self.target.kind != "tensor" or self.metrics:
            loss.outputs = output, truth
        return loss

    def score(self, *outputs: Any) -> dict[str, float]:
        """The metrics of a whole set, from the concatenated `Loss.outputs`. Undefined metrics are left out."""
        if not outputs:
            return {}
        predicted, truth = (output.detach().cpu() if isinstance(output, Tensor) else output for output in outputs)
        majority_label = int(np.argmax(self.target.counts or [0]))
        scores: dict[str, float] = {}
        if self.target.labels and predicted.isnan().any():
            return scores  # argmax would treat a NaN as the predicted class.
        if self.target.kind == "category":
            predicted = self.model.decode(predicted.double())
            scores = classification(predicted.numpy(), truth.numpy(), majority_label)
        elif self.target.kind == "number":
            predicted, truth = self.model.decode(predicted.double()), self.model.decode(truth.double())
            scores = regression(predicted.numpy(), truth.numpy(), np.array(self.target.center))
            predicted, truth = predicted.squeeze(1), truth.squeeze(1)
        elif self.target.kind == "sequence":
            guesses: dict[str, Any] = {"accuracy": predicted, "baseline_accuracy": majority_label}
            scores = {name: float(truth.eq(guess).double().mean()) for name, guess in guesses.items()}
        for name, metric in self.metrics.items():
            value = metric(predicted, truth)
            try:
                scores[name] = float(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise UsageError(f"task.metrics.{name}: must return one number, but returned {value!r:.80}.") from error
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    def figures(self, module: Any, *outputs: Tensor) -> dict[str, Figure]:
        if self.target.kind == "sequence":
            with dry_run_mode(module, self.model.device):
                return {"sample": continue_text(self.model, module, "")}
        if self.target.kind != "category" or not outputs:
            return {}
        predicted = self.model.decode(outputs[0].cpu()).argmax(1)
        return confusion_figures(predicted.numpy(), outputs[1].cpu().numpy(), self.target.labels)
