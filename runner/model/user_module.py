"""Adapts the data to a user's nn.Module: the sizes that its constructor gets, and the arguments of its `forward`."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from runner.data.schema import PAD, Input, Schema
from runner.errors import UsageError
from runner.imports import locate, parameters
from runner.model.encoders import encode, fixed_encoder
from runner.task import Batch

log = logging.getLogger(__name__)


def inferred_arguments(
    schema: Schema, out_features: int | None, node: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The arguments that a constructor gets if it declares them. Any that the data does not determine is left out."""
    image = next((input for input in schema.inputs if input.kind == "image"), None)
    tokens = next((input for input in schema.inputs if input.kind in ("text", "sequence")), None)
    widths = [
        sum(input.sizes) - len(input.sizes) if input.kind == "categories" else math.prod(input.shape)
        for input in schema.inputs
    ]
    sizes = ["out_features", "num_classes", "num_labels"]
    if node and schema.target and schema.target.raw_output:  # Release 1 inferred no size here, so a default stays.
        declared = parameters(locate(node["_target_"], "model._target_")) or {}
        sizes = [name for name in sizes if name in declared and declared[name].default is declared[name].empty]
    known = {
        "schema": schema,
        "in_features": sum(widths) or None,
        "input_shape": schema.inputs[0].shape if len(schema.inputs) == 1 else None,
        **dict.fromkeys(("in_channels", "in_chans"), image and image.shape[0]),
        "vocab_size": tokens and tokens.sizes[0],
        **dict.fromkeys(sizes, out_features),
    }
    return {name: value for name, value in known.items() if value is not None}


class ForwardAdapter(nn.Module):
    """Calls a module, or a wrapper around it, with the parts of a batch that its `forward` signature asks for."""

    def __init__(self, module: nn.Module, schema: Schema) -> None:
        super().__init__()
        declared = parameters(module.forward) or {}
        named = [name for name, arg in declared.items() if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)]
        keys = [input.key for input in schema.inputs]
        self.inputs: Sequence[Input] = schema.inputs
        self.keywords: list[str] = []
        self.takes_batch = named[:1] == ["batch"]
        self.takes_mask = "attention_mask" in named and [input.kind for input in schema.inputs] == ["text"]
        # A column that is no tensor, such as raw text, counts only if the batch has all that forward requires.
        columns = {*keys, *(column.name for column in schema.columns if column.type == "raw")}
        required = {name for name in named if declared[name].default is declared[name].empty}
        # If it requires nothing, it is more likely to want the one tensor than a column of an optional argument's name.
        takes_columns = columns & set(named) and required <= columns and (required or not keys)
        if takes_columns or set(keys) & set(named) or [arg.kind.name for arg in declared.values()] == ["VAR_KEYWORD"]:
            # The target is not passed: a module that gets its labels may return a loss, or learn to copy them.
            self.keywords = [name for name in named or keys if not schema.target or name != schema.target.key]
        self.unread = [key for key in keys if self.keywords and not self.takes_batch and key not in self.keywords]
        self.encoders = nn.ModuleList(map(fixed_encoder, schema.inputs))

    def check(self) -> None:
        if self.unread:
            log.warning("model: forward has no argument for the inputs %s, so it does not see them.", self.unread)
        tokens = any(input.kind in ("text", "sequence") for input in self.inputs)
        if not (self.takes_batch or self.keywords) and (not self.inputs or (tokens and len(self.inputs) > 1)):
            raise UsageError(
                f"model: the inputs {[input.key for input in self.inputs]} cannot be joined into one tensor. "
                "Name the arguments of forward after them, or take them all in one argument called batch."
            )

    def forward(self, module: Callable[..., Any], batch: Batch) -> Any:
        if self.takes_batch:
            return module(batch)
        if self.keywords:
            return module(**{name: batch[name] for name in self.keywords if name in batch})
        if len(self.inputs) > 1 or self.inputs[0].kind == "categories":
            return module(encode(list(self.encoders), batch))
        tensor = batch[self.inputs[0].key]
        return module(tensor, attention_mask=tensor != PAD) if self.takes_mask else module(tensor)
