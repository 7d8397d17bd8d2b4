"""Making a pretrained model's head say what `runner predict` says: the labels' names, or numbers in their units."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.schema import Target
from runner.errors import first_line
from runner.model.dry_run import dry_run_mode, dummy_batch
from runner.model.huggingface.pretrained import base_of
from runner.model.loss import MULTILABEL
from runner.model.model import Model

log = logging.getLogger(__name__)

_TEXTS = ["A first example.", "And here is another, which is longer."]


@dataclass
class _Trace:
    """What one forward pass of the user's module gave, and what the pretrained model within it did."""

    output: Any = None
    logits: Tensor | None = None
    last_linear: nn.Linear | None = None


def adapt_head(model: Model, pretrained: nn.Module, description: Mapping[str, Any]) -> None:
    target, base = model.schema.target, base_of(pretrained)
    if target is None:
        return
    # The head of a tagger, say. That of a language model has no names.
    if target.is_raw or target.kind == "sequence":
        classes = target.labels if target.kind == "sequence" else description["data"].get("classes")
        if isinstance(model.loss, MULTILABEL) and base.config.num_labels > 1:
            base.config.problem_type = "multi_label_classification"  # Otherwise a pipeline applies a softmax.
        if isinstance(classes, Sequence) and not base.can_generate():
            if len(classes) == base.config.num_labels:
                _name_labels(base.config, list(map(str, classes)))
            else:
                counts = len(classes), base.config.num_labels
                log.warning("data.classes: has %d names, and the model %d labels, so these stay unnamed.", *counts)
        return
    try:
        trace = _trace(model, pretrained)
    except Exception as error:  # The user's code may refuse made-up inputs in any way.
        log.warning("model: fails on a made-up batch (%s), so the export's output is unchecked.", first_line(error))
        trace = None
    if trace and not _gives_output(model, trace):
        log.warning(
            "model: does not return the logits of %s as they are. The folder holds that model alone, so it gives "
            "runner's predictions only with the rest of your forward.",
            type(base).__name__,
        )
    if base.can_generate() or (trace and trace.logits is None):  # The head is not the pretrained model's.
        return
    if target.kind == "mixed":
        base.config.problem_type = "regression"  # A pipeline then gives the logits as they are.
        _name_labels(base.config, [name for part in target.parts for name in part.output_names()])
        log.warning("The targets are of several kinds, so the export gives raw logits. `runner predict` decodes them.")
    elif target.kind == "multilabel":
        base.config.problem_type = "multi_label_classification"  # Otherwise a pipeline applies a softmax.
        _name_labels(base.config, target.labels)
    elif target.kind == "number":
        if target.parts:
            _name_labels(base.config, [name for part in target.parts for name in part.output_names()])
        base.config.problem_type = "regression"  # Otherwise a pipeline applies a sigmoid.
        _unscale(model, pretrained, target, trace if trace and _gives_output(model, trace) else None)
    elif base.config.num_labels in (1, len(target.labels)):
        # A single logit stands for the second label, as it does in `Model.decode`.
        is_binary = base.config.num_labels == 1
        base.config.problem_type = None if is_binary else "single_label_classification"
        _name_labels(base.config, target.labels[-1:] if is_binary else target.labels)


def _name_labels(config: Any, labels: Sequence[str]) -> None:
    """Labels that are only the classes' numbers do not replace names that the model was given."""
    are_numbers = list(labels) == [str(index) for index in range(len(labels))]
    if not are_numbers or all(name.startswith("LABEL_") for name in config.id2label.values()):
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}


def _unscale(model: Model, pretrained: nn.Module, target: Target, trace: _Trace | None) -> None:
    """Fold the target's scale and center into the last layer, or else record them in the config."""
    head = trace and trace.last_linear
    if trace and head and head.bias is not None and head.out_features == len(target.center):
        weight, bias = head.weight.data, head.bias.data
        scale, center = bias.new_tensor(target.scale), bias.new_tensor(target.center)
        head.weight.data, head.bias.data = weight * scale[:, None], bias * scale + center
        # Something may follow that layer, or its dtype may be too coarse for the target's units.
        expected, actual = model.decode(trace.output.double()), _trace(model, pretrained).logits
        assert actual is not None
        if torch.allclose(actual.reshape(expected.shape).double() / scale, expected / scale, rtol=1e-5, atol=1e-3):
            return
        head.weight.data, head.bias.data = weight, bias
    base_of(pretrained).config.update({"target_scale": list(target.scale), "target_center": list(target.center)})
    log.warning(
        "model: its last layer cannot undo the scaling of %r. Multiply the export's logits by %s and add %s, which its "
        "config has as target_scale and target_center.",
        target.name,
        list(target.scale),
        list(target.center),
    )


def _trace(model: Model, pretrained: nn.Module) -> _Trace:
    trace = _Trace()

    def note_logits(module: nn.Module, inputs: Any, output: Any) -> None:
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", None)
        trace.logits = logits.clone() if isinstance(logits, Tensor) else None

    def note_linear(module: nn.Linear, inputs: Any, output: Any) -> None:
        trace.last_linear = module

    batch = {key: _TEXTS if isinstance(value, list) else value for key, value in dummy_batch(model.schema).items()}
    with contextlib.ExitStack() as hooks, dry_run_mode(model.module, model.device):
        hooks.enter_context(pretrained.register_forward_hook(note_logits))
        for layer in pretrained.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(note_linear))
        trace.output = model.output(model.module, batch)
    return trace


def _gives_output(model: Model, trace: _Trace) -> bool:
    """Whether the logits give the module's predictions. It may have reshaped them, or taken their log-softmax."""
    output, logits = trace.output, trace.logits
    if logits is None or not isinstance(output, Tensor) or logits.numel() != output.numel():
        return False
    logits, target = logits.reshape(output.shape).float(), model.schema.target
    if torch.allclose(logits, output):
        return True
    kind = target and target.kind
    probabilities = logits.sigmoid() if logits.shape[-1] == 1 or kind == "multilabel" else logits.softmax(-1)
    return kind in ("category", "multilabel") and any(
        torch.allclose(probabilities, same) for same in (output, output.exp())
    )
