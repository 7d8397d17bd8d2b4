"""Choosing the loss for a target, checking that it fits, and finding the denominator of its mean."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.schema import UNSEEN, Target
from runner.errors import UsageError
from runner.spec.base import first_line
from runner.task import Loss

log = logging.getLogger(__name__)

BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss)
_MULTICLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_ALLOWED: dict[str, tuple[type, ...]] = {
    "category": (*_MULTICLASS, *BINARY, nn.MultiMarginLoss),
    "sequence": _MULTICLASS,
    "number": (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
}
"""torch's losses for each kind of target, the default first. Numbers are standardised, which rules out the rest."""


def default_loss(target: Target | None) -> nn.Module | None:
    return _ALLOWED[target.kind][0]() if target and target.kind in _ALLOWED else None


def output_size(target: Target | None, loss: Any) -> int | None:
    """The length of the last axis that the network must give, if the target decides it."""
    if target is None or target.kind == "tensor":
        return None
    if target.kind == "number":
        return len(target.center)
    return 1 if isinstance(loss, BINARY) and len(target.labels) <= 2 else len(target.labels)


def check_loss(loss: Any, target: Target) -> None:
    name = type(loss).__name__
    if loss is None:
        raise UsageError(
            f"loss: none can be chosen for {target.name!r}, which is neither a category nor a number. "
            "Give one, such as loss=MSELoss."
        )
    if not type(loss).__module__.startswith("torch.nn."):
        return
    if (reduction := getattr(loss, "reduction", "mean")) in ("sum", "none"):
        raise UsageError(
            f"loss.reduction: is {reduction!r}, but batches, micro-batches and ranks are combined from their means. "
            "Leave it out or set it to mean."
        )
    if target.kind in _ALLOWED and not isinstance(loss, _ALLOWED[target.kind]):
        raise UsageError(
            f"loss: {name} does not suit {target.name!r}, which is a {target.kind}. Choose from "
            f"{', '.join(cls.__name__ for cls in _ALLOWED[target.kind])}, or set the target's type in data.fields."
        )
    if isinstance(loss, BINARY) and len(target.labels) > 2:
        raise UsageError(
            f"loss: {name} tells two labels apart, but {target.name!r} has {len(target.labels)}. Use CrossEntropyLoss."
        )
    is_multiclass = isinstance(loss, _MULTICLASS) and target.labels
    if is_multiclass and loss.weight is not None and loss.weight.shape != (len(target.labels),):
        raise UsageError(
            f"loss.weight: has {loss.weight.numel()} values, but needs one for each of the {len(target.labels)} "
            f"labels of {target.name!r}, in this order: {list(target.labels[:12])}."
        )


def check_output(loss: Any, output: Any, are_probabilities: bool) -> None:
    """Check that the output of a dry run is what the loss takes: logits, probabilities or log-probabilities."""
    name = type(loss).__name__
    if isinstance(loss, nn.BCELoss):
        if isinstance(output, Tensor) and ((output < 0) | (output > 1)).any():
            raise UsageError("loss: BCELoss takes probabilities. End the model in Sigmoid, or use BCEWithLogitsLoss.")
    elif are_probabilities and isinstance(loss, (*_MULTICLASS, *BINARY)):
        log.warning(
            "model: ends in Softmax or Sigmoid, but %s takes logits or log-probabilities. "
            "It will learn slowly, and its loss will stay high. Remove that last layer.",
            name,
        )
    elif isinstance(loss, nn.NLLLoss) and isinstance(output, Tensor) and (output > 0).any():
        raise UsageError("loss: NLLLoss takes log-probabilities. End the model in LogSoftmax, or use CrossEntropyLoss.")


def dry_run_loss(loss_fn: Callable[[Any, Tensor], Loss], output: Any, truth: Tensor) -> None:
    try:
        value = loss_fn(output, truth).value
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        actual = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(
            f"loss: fails on an output of {actual} and a target of {list(truth.shape)} ({truth.dtype}) "
            f"with {type(error).__name__}: {first_line(error)}."
        ) from error
    if not isinstance(value, Tensor) or value.ndim:
        actual = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise UsageError(f"loss: must give one number, the batch's mean, as a tensor without axes, but gives {actual}.")


def make_loss_fn(loss: Any, target: Target, *, training: bool) -> Callable[[Tensor, Tensor], Loss]:
    """A function from the network's output and the batch's target to their `Loss`.

    The variant is chosen here, once, and not in every step. Labels unseen in training occur only in evaluation.
    """

    def plain(output: Tensor, truth: Tensor) -> Loss:
        value = loss(output, truth)
        return value if isinstance(value, Loss) else Loss(value)

    def binary(output: Tensor, truth: Tensor) -> Loss:
        # torch refuses BCELoss under autocast.
        with torch.autocast(output.device.type, enabled=False):
            return plain(output, truth.reshape(output.shape).to(output.dtype))

    def weighted(output: Tensor, truth: Tensor) -> Loss:
        """With class weights or ignored labels, the mean's denominator is not the number of rows, so report it."""
        if truth.is_floating_point():  # A user's dataset may give probabilities, whose mean is over the rows.
            return plain(output, truth)
        mask = truth != loss.ignore_index
        if not training:
            mask &= truth != UNSEEN
            truth = truth.masked_fill(~mask, loss.ignore_index)
        weight = (mask if loss.weight is None else loss.weight[truth * mask] * mask).sum(dtype=output.dtype)
        # Sum and divide here, because torch's own mean and its gradient are NaN when the total weight is zero.
        kwargs = {"weight": loss.weight, "ignore_index": loss.ignore_index, "reduction": "sum"}
        if type(loss) is nn.NLLLoss:
            total = functional.nll_loss(output, truth, **kwargs)
        else:
            total = functional.cross_entropy(output, truth, label_smoothing=loss.label_smoothing, **kwargs)
        return Loss(torch.where(weight > 0, total / weight.clamp_min(1e-12), 0.0), weight)

    def seen_only(output: Tensor, truth: Tensor) -> Loss:
        seen = truth != UNSEEN
        if not (count := int(seen.sum())):
            return Loss(output.new_zeros(()), 0.0)
        result = base_fn(output[seen], truth[seen])
        return result if result.weight is not None else Loss(result.value, float(count), result.metrics)

    base_fn = binary if isinstance(loss, BINARY) else plain
    loss_fn = base_fn
    if type(loss) in _MULTICLASS:
        equal_weights = training and target.kind == "category" and loss.weight is None and loss.ignore_index < 0
        loss_fn = plain if equal_weights else weighted
    elif target.labels and not training:
        loss_fn = seen_only
    if target.kind == "sequence":
        return lambda output, truth: loss_fn(output.flatten(0, 1), truth.flatten())
    return loss_fn
