"""Choosing the loss for a target, checking that it fits, and finding the denominator of its mean."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.schema import UNSEEN, Target
from runner.datasets.options import LossKind
from runner.errors import UsageError, first_line
from runner.model.target_layout import output_width, spans
from runner.spec.losses import LOSSES, LossSpec
from runner.task import Loss

log = logging.getLogger(__name__)

BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss)
MULTILABEL = (nn.BCEWithLogitsLoss, nn.BCELoss, nn.MultiLabelSoftMarginLoss)
_MULTICLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_ALLOWED: dict[str, tuple[type, ...]] = {
    "category": (*_MULTICLASS, *BINARY, nn.MultiMarginLoss),
    "multilabel": MULTILABEL,
    "sequence": _MULTICLASS,
    "number": (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
}
"""torch's losses for each kind of target, the default first. Numbers are standardised, which rules out the rest."""
_KINDS = {"category": "a category", "multilabel": "multi-label", "sequence": "a sequence", "number": "a number"}
_NEEDS_MEANS = "batches, micro-batches and ranks are combined from their means"


class MixedLoss(nn.Module):
    """The mean over the targets of each one's default loss."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.spans = list(spans(target.parts))

    def forward(self, output: Tensor, truth: Tensor) -> Tensor:
        parts = ((part, output[:, in_output], truth[:, in_truth]) for part, in_output, in_truth in self.spans)
        return torch.stack([_default_part_loss(*part) for part in parts]).mean()


def _default_part_loss(part: Target, output: Tensor, truth: Tensor) -> Tensor:
    if part.kind == "number":
        return functional.mse_loss(output, truth)
    if part.kind == "multilabel":
        return functional.binary_cross_entropy_with_logits(output, truth)
    # An unseen label counts as 0, so that the mean is over the rows, however they are cut into batches.
    return functional.cross_entropy(output, truth.long(), ignore_index=UNSEEN, reduction="sum") / len(truth)


def _default_loss(target: Target | None) -> nn.Module | None:
    if target and target.kind == "mixed":
        return MixedLoss(target)
    return _ALLOWED[target.kind][0]() if target and target.kind in _ALLOWED else None


def build_loss(config: Any, target: Target | None) -> Any:
    """Arguments that name no loss are for the target's default one."""
    default = _default_loss(target)
    if config is None:
        return default
    if isinstance(default, MixedLoss) and _named_loss(config) is None:
        raise UsageError(
            "loss: targets of several kinds have a default loss without arguments. Name your own by _target_."
        )
    return LossSpec.from_dict(config, default=None if default is None else type(default).__name__).build()


def loss_kind(config: Any) -> LossKind:
    """What the config's loss says about the target. It is asked before the data is read, so nothing is imported."""
    if (name := _named_loss(config)) is None:
        return "default"
    loss = LOSSES.get(name.removeprefix("torch.nn."))
    return "binary" if loss in MULTILABEL else "number" if loss in _ALLOWED["number"] else "other"


def _named_loss(config: Any) -> str | None:
    name = config.get("loss_fn", config.get("_target_")) if isinstance(config, Mapping) else config
    return None if name is None else str(name)


def output_size(target: Target | None, loss: Any) -> int | None:
    """The length of the last axis that the network must give, if the target decides it."""
    if target is None or target.kind == "tensor":
        return None
    # With a binary loss, a single logit for the second label stands for both.
    has_one_logit = target.kind in ("category", "sequence") and isinstance(loss, BINARY) and len(target.labels) <= 2
    return 1 if has_one_logit else output_width(target)


def check_loss(loss: Any, target: Target) -> None:
    name = type(loss).__name__
    if loss is None:
        raise UsageError(
            f"loss: none can be chosen for {target.name!r}, which is neither a category nor a number. "
            "Give one, such as loss=MSELoss, or set data.target_type."
        )
    function = getattr(loss, "function", loss)  # A function with tensor arguments is wrapped in a module.
    if isinstance(function, functools.partial) and function.keywords.get("reduction") == "sum":
        log.warning("loss.reduction: is 'sum', but %s. Leave it out or set it to mean.", _NEEDS_MEANS)
    if not type(loss).__module__.startswith("torch.nn."):
        return
    if (reduction := getattr(loss, "reduction", "mean")) in ("sum", "none"):
        raise UsageError(f"loss.reduction: is {reduction!r}, but {_NEEDS_MEANS}. Leave it out or set it to mean.")
    if target.kind == "mixed":
        kinds = ", ".join(f"{part.name!r} is {_KINDS[part.kind]}" for part in target.parts[:6])
        raise UsageError(
            f"loss: {name} does not suit targets of several kinds ({kinds}). Leave it out to give each its own, or "
            "make them one kind with data.target_type."
        )
    if target.kind in _ALLOWED and not isinstance(loss, _ALLOWED[target.kind]):
        raise UsageError(
            f"loss: {name} does not suit {target.name!r}, which is {_KINDS[target.kind]}. Choose from "
            f"{', '.join(cls.__name__ for cls in _ALLOWED[target.kind])}, or set data.target_type."
        )
    if target.kind == "category" and isinstance(loss, BINARY) and len(target.labels) > 2:
        raise UsageError(
            f"loss: {name} tells two labels apart, but {target.name!r} has {len(target.labels)}. Use CrossEntropyLoss, "
            "or set data.target_type=multilabel if a row may have several."
        )
    for key in ("weight", "pos_weight") if isinstance(loss, MULTILABEL) and not target.is_raw else ():
        if (weights := getattr(loss, key, None)) is None or weights.numel() == 1:
            continue
        if target.kind == "multilabel" and weights.numel() != len(target.labels):
            raise _wrong_weights(key, weights, target)
        if target.kind == "category":
            raise UsageError(
                f"loss.{key}: has {weights.numel()} values, but {name} has one output for both labels. For a weight "
                "for each label, use CrossEntropyLoss, or give BCEWithLogitsLoss their ratio as its pos_weight."
            )
    is_multiclass = isinstance(loss, _MULTICLASS) and target.labels
    if is_multiclass and loss.weight is not None and loss.weight.shape != (len(target.labels),):
        raise _wrong_weights("weight", loss.weight, target)


def _wrong_weights(key: str, weights: Tensor, target: Target) -> UsageError:
    return UsageError(
        f"loss.{key}: has {weights.numel()} values, but needs one for each of the {len(target.labels)} "
        f"labels of {target.name!r}, in this order: {list(target.labels[:12])}."
    )


def check_output(loss: Any, output: Any, are_probabilities: bool) -> None:
    """Check that the output of a dry run is what the loss takes: logits, probabilities or log-probabilities."""
    name = type(loss).__name__
    if isinstance(loss, nn.BCELoss):
        if isinstance(output, Tensor) and ((output < 0) | (output > 1)).any():
            raise UsageError("loss: BCELoss takes probabilities. End the model in Sigmoid, or use BCEWithLogitsLoss.")
    elif are_probabilities and isinstance(loss, (*_MULTICLASS, *MULTILABEL)):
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

    def soft_margin(output: Tensor, truth: Tensor) -> Loss:
        return plain(output, truth.float() if truth.dtype is torch.bool else truth)

    base_fn = binary if isinstance(loss, BINARY) else soft_margin if isinstance(loss, MULTILABEL) else plain
    loss_fn = base_fn
    if type(loss) in _MULTICLASS:
        equal_weights = training and target.kind == "category" and loss.weight is None and loss.ignore_index < 0
        loss_fn = plain if equal_weights else weighted
    elif target.kind in ("category", "sequence") and not training:
        loss_fn = seen_only
    if target.kind == "sequence":
        return lambda output, truth: loss_fn(output.flatten(0, 1), truth.flatten())
    return loss_fn
