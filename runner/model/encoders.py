"""A field is a named tensor that a spec's layers can list under `inputs`. Encoders compute it from the batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.schema import PAD, Input
from runner.task import Batch


class Encoder(nn.Module):
    """Takes the tensor `key` from a batch, or `part` of its second axis. Subclasses also transform it."""

    def __init__(self, key: str, part: int | slice | None = None) -> None:
        super().__init__()
        self.key, self.part = key, part

    def forward(self, batch: Batch) -> Tensor:
        return batch[self.key] if self.part is None else batch[self.key][:, self.part]


class Flattened(Encoder):
    def forward(self, batch: Batch) -> Tensor:
        tensor = batch[self.key]
        return (tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]).float()


class OneHot(Encoder):
    """One-hot encodes several category columns at once. A value that training did not see is all zeros."""

    def __init__(self, key: str, sizes: Mapping[int, int]) -> None:
        super().__init__(key)
        slots = [(column, code) for column, size in sizes.items() for code in range(1, size)]
        self.columns = nn.Buffer(torch.tensor([column for column, _ in slots], dtype=torch.int64), persistent=False)
        self.codes = nn.Buffer(torch.tensor([code for _, code in slots], dtype=torch.int64), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        return (batch[self.key].index_select(1, self.columns) == self.codes).float()


class Embedded(Encoder):
    """The embedding of a category column, or the mean embedding of a text's tokens. Code 0 gives zeros."""

    def __init__(self, key: str, column: int | None, size: int, width: int) -> None:
        super().__init__(key, column)
        # Each vector starts with a norm of about 1, like a one-hot vector, so that it does not dominate the others.
        self.weight = nn.Parameter(torch.randn(size, width) / math.sqrt(width) * (torch.arange(size) != PAD)[:, None])

    def forward(self, batch: Batch) -> Tensor:
        codes = super().forward(batch)
        vectors = functional.embedding(codes, self.weight, padding_idx=PAD)
        return vectors if codes.ndim == 1 else vectors.sum(1) / (codes != PAD).sum(1, keepdim=True).clamp_min(1)


class Padded(Encoder):
    """A text column padded to [batch, 1, length], so that several can be concatenated along axis 1."""

    def __init__(self, key: str, length: int) -> None:
        super().__init__(key)
        self.length = length

    def forward(self, batch: Batch) -> Tensor:
        tokens = batch[self.key]
        return functional.pad(tokens, (0, self.length - tokens.shape[1]), value=PAD)[:, None]


def encode(encoders: Sequence[nn.Module], batch: Batch) -> Tensor:
    return encoders[0](batch) if len(encoders) == 1 else torch.cat([encoder(batch) for encoder in encoders], 1)


def fixed_encoder(input: Input) -> Encoder:
    """An encoder without parameters that turns an input into flat features."""
    return OneHot(input.key, dict(enumerate(input.sizes))) if input.kind == "categories" else Flattened(input.key)


@dataclass
class Fields:
    """Each field is the concatenation of its encoders' outputs. A spec's first layer reads the first field."""

    encoders: dict[str, list[Encoder]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """The vocabulary size of each field that holds token ids or category codes."""

    def add(self, name: str, encoders: list[Encoder], size: int | None = None) -> None:
        if encoders and name not in self.encoders:  # If two fields have the same name, the first one keeps it.
            self.encoders[name] = encoders
            self.sizes |= {name: size} if size else {}


def find_fields(inputs: Sequence[Input], width: int) -> Fields:
    """All fields of these inputs. `width` is the embedding size; a category with no more values is one-hot encoded."""
    embeddings = {input.key: _embeddings(input, width) for input in inputs}
    flat: dict[str, list[Encoder]] = {}
    for input in inputs:
        flat[input.key] = list(embeddings[input.key].values())
        if input.kind == "categories":
            small = {column: size for column, size in enumerate(input.sizes) if column not in embeddings[input.key]}
            flat[input.key] += [OneHot(input.key, small)] if small else []
        elif not flat[input.key]:
            flat[input.key] = [Flattened(input.key)]
    texts, images = ([input for input in inputs if input.kind == kind] for kind in ("text", "image"))
    tabular = [input for input in inputs if input.kind in ("numbers", "categories")]
    longest = max((input.shape[0] for input in texts), default=0)

    fields = Fields()
    if len(inputs) == 1 and inputs[0].kind != "categories":
        fields.add(inputs[0].key, [Encoder(inputs[0].key)], max(inputs[0].sizes, default=None))
    fields.add("features", [encoder for encoders in flat.values() for encoder in encoders])
    fields.add("tabular", [encoder for input in tabular for encoder in flat[input.key]])
    fields.add("texts", [Padded(input.key, longest) for input in texts], texts[0].sizes[0] if texts else None)
    fields.add("images", [Encoder(input.key) for input in images if input.shape[1:] == images[0].shape[1:]])
    for input in inputs:
        for name, (start, end) in input.columns.items():
            if input.kind == "categories":
                fields.add(name, [embeddings[input.key].get(start) or OneHot(input.key, {start: input.sizes[start]})])
                fields.add(f"codes:{name}", [Encoder(input.key, start)], input.sizes[start])
            else:
                fields.add(name, [Encoder(input.key, slice(start, end))])
    for input in inputs:
        fields.add(input.key, [Encoder(input.key)], max(input.sizes, default=None))
        fields.add(f"features:{input.key}", flat[input.key])
    return fields


def _embeddings(input: Input, width: int) -> dict[int | None, Encoder]:
    if input.kind in ("text", "sequence"):
        return {None: Embedded(input.key, None, input.sizes[0], width)}
    columns = enumerate(input.sizes if input.kind == "categories" else ())
    return {column: Embedded(input.key, column, size, width) for column, size in columns if size - 1 > width}


class FieldNetwork(nn.Module):
    """Encodes a batch into the fields that a built spec reads, and runs the spec's layers on them."""

    def __init__(self, layers: nn.Module, fields: Mapping[str, list[Encoder]]) -> None:
        super().__init__()
        self.fields = dict(fields)
        self.encoders = nn.ModuleList(dict.fromkeys(encoder for encoders in fields.values() for encoder in encoders))
        self.layers = layers

    def forward(self, batch: Batch) -> Tensor:
        if isinstance(batch, Tensor):
            raise TypeError("A built-in model takes the whole batch, and not one of its tensors. Call model(batch).")
        return self.layers({name: encode(encoders, batch) for name, encoders in self.fields.items()})
