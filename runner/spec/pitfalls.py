"""Layers that build and train, but not as their author is likely to have meant. Each gets a warning."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from runner.config_nodes import walk_mappings
from runner.spec.registry import layer_defaults

_CHANNEL_DROPOUT_AXES: dict[type, int] = {nn.Dropout1d: 3, nn.Dropout3d: 5}
"""With fewer axes than these, torch takes the input for a single example, and its rows for channels."""


def layer_pitfalls(module: nn.Module, example: Any, fields: Sequence[str]) -> Iterator[str]:
    """`example` is the layer's input, and `fields` are those whose codes are in it."""
    axes = getattr(example, "ndim", None)
    if isinstance(module, nn.Softmax | nn.LogSoftmax | nn.Softmin) and module.dim is None and axes == 3:
        yield "has no dim, and for three axes torch then normalizes over the rows of the batch. Add dim: -1."
    if axes and axes < _CHANNEL_DROPOUT_AXES.get(type(module), 0) and module.p:
        yield f"gets only {axes} axes, and so drops whole rows of the batch. Use Dropout."
    columns = [field.removeprefix("codes:") for field in dict.fromkeys(fields) if field.startswith("codes:")]
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and len(columns) > 1:
        yield (
            f"has one table for the columns {columns}. Each numbers its values from 0, so unrelated values share a "
            "vector. Give each column an Embedding of its own."
        )


def argument_pitfalls(arguments: Mapping[str, Any], where: str) -> Iterator[str]:
    """An argument with a `_target_` is built as it is written, without the defaults that a spec's layers get."""
    for at, node in walk_mappings(arguments, where):
        target = str(node.get("_target_"))
        is_built_here = target.startswith("torch.nn.") and not node.get("_partial_")
        if is_built_here and "batch_first" in layer_defaults(target.rpartition(".")[2]).keys() - node.keys():
            yield (
                f"{at} has torch's default of batch_first=False, so it takes the rows of a batch for a sequence. "
                "Add batch_first: true, or false if that is what you mean."
            )
