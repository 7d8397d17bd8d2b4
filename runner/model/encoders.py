"""The fields that a spec's layers can read, and the modules that make them from a batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.layout import PAD, Input
from runner.task import Batch


class Pick(nn.Module):
    """A batch's tensor as it is, or a part of its second axis."""

    def __init__(self, key: str, part: int | slice | None = None) -> None:
        super().__init__()
        self.key, self.part = key, part

    def forward(self, batch: Batch) -> Tensor:
        return batch[self.key] if self.part is None else batch[self.key][:, self.part]


class Flat(Pick):
    def forward(self, batch: Batch) -> Tensor:
        tensor = batch[self.key]
        return (tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]).float()


class OneHot(Pick):
    """Several category columns at once. A value that training did not see is all zeros."""

    def __init__(self, key: str, sizes: Mapping[int, int]) -> None:
        super().__init__(key)
        slots = [(column, code) for column, size in sizes.items() for code in range(1, size)]
        self.columns = nn.Buffer(torch.tensor([column for column, _ in slots], dtype=torch.int64), persistent=False)
        self.codes = nn.Buffer(torch.tensor([code for _, code in slots], dtype=torch.int64), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        return (batch[self.key].index_select(1, self.columns) == self.codes).float()


class Embedded(Pick):
    """A learnt vector for a category column, or the mean of those of a text's tokens. Code 0 stands for nothing."""

    def __init__(self, key: str, column: int | None, size: int, width: int) -> None:
        super().__init__(key, column)
        # About as long as a one-hot vector, so that it does not drown the other columns at first.
        self.weight = nn.Parameter(torch.randn(size, width) / math.sqrt(width) * (torch.arange(size) != PAD)[:, None])

    def forward(self, batch: Batch) -> Tensor:
        codes = super().forward(batch)
        vectors = functional.embedding(codes, self.weight, padding_idx=PAD)
        return vectors if codes.ndim == 1 else vectors.sum(1) / (codes != PAD).sum(1, keepdim=True).clamp_min(1)


class Padded(Pick):
    """A text column as [rows, 1, length], to be joined with the others."""

    def __init__(self, key: str, length: int) -> None:
        super().__init__(key)
        self.length = length

    def forward(self, batch: Batch) -> Tensor:
        tokens = batch[self.key]
        return functional.pad(tokens, (0, self.length - tokens.shape[1]), value=PAD)[:, None]


def join(encoders: Sequence[nn.Module], batch: Batch) -> Tensor:
    return encoders[0](batch) if len(encoders) == 1 else torch.cat([each(batch) for each in encoders], 1)


def fixed_encoder(each: Input) -> Pick:
    """An input as flat features, without parameters."""
    return OneHot(each.key, dict(enumerate(each.sizes))) if each.kind == "categories" else Flat(each.key)


@dataclass
class Fields:
    """Each field is its encoders' outputs, side by side. The first is what a spec's first layer reads."""

    encoders: dict[str, list[Pick]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """The number of codes of the fields that hold codes."""

    def offer(self, name: str, encoders: list[Pick], size: int | None = None) -> None:
        if encoders and name not in self.encoders:
            self.encoders[name] = encoders
            self.sizes |= {name: size} if size else {}


def find_fields(inputs: Sequence[Input], width: int) -> Fields:
    """`width` is the length of learnt vectors, and the most values that a category can have to be one-hot."""
    learnt = {each.key: _learnt(each, width) for each in inputs}
    flat: dict[str, list[Pick]] = {}
    for each in inputs:
        flat[each.key] = list(learnt[each.key].values())
        if each.kind == "categories":
            few = {column: size for column, size in enumerate(each.sizes) if column not in learnt[each.key]}
            flat[each.key] += [OneHot(each.key, few)] if few else []
        elif not flat[each.key]:
            flat[each.key] = [Flat(each.key)]
    texts, images = ([each for each in inputs if each.kind == kind] for kind in ("text", "image"))
    tabular = [each for each in inputs if each.kind in ("numbers", "categories")]
    longest = max((each.shape[0] for each in texts), default=0)

    fields = Fields()
    if len(inputs) == 1 and inputs[0].kind != "categories":
        fields.offer(inputs[0].key, [Pick(inputs[0].key)], max(inputs[0].sizes, default=None))
    fields.offer("features", [encoder for encoders in flat.values() for encoder in encoders])
    fields.offer("tabular", [encoder for each in tabular for encoder in flat[each.key]])
    fields.offer("texts", [Padded(each.key, longest) for each in texts], texts[0].sizes[0] if texts else None)
    fields.offer("images", [Pick(each.key) for each in images if each.shape[1:] == images[0].shape[1:]])
    for each in inputs:
        for name, (start, end) in each.columns.items():
            if each.kind == "categories":
                fields.offer(name, [learnt[each.key].get(start) or OneHot(each.key, {start: each.sizes[start]})])
                fields.offer(f"codes:{name}", [Pick(each.key, start)], each.sizes[start])
            else:
                fields.offer(name, [Pick(each.key, slice(start, end))])
    for each in inputs:
        fields.offer(each.key, [Pick(each.key)], max(each.sizes, default=None))
        fields.offer(f"features:{each.key}", flat[each.key])
    return fields


def _learnt(each: Input, width: int) -> dict[int | None, Pick]:
    if each.kind in ("text", "sequence"):
        return {None: Embedded(each.key, None, each.sizes[0], width)}
    many = [(column, size) for column, size in enumerate(each.sizes) if each.kind == "categories" and size - 1 > width]
    return {column: Embedded(each.key, column, size, width) for column, size in many}


class FieldNetwork(nn.Module):
    """A built spec behind the encoders of the fields that it reads. It takes a batch."""

    def __init__(self, layers: nn.Module, fields: Mapping[str, list[Pick]]) -> None:
        super().__init__()
        self.fields = dict(fields)
        self.encoders = nn.ModuleList(dict.fromkeys(each for encoders in fields.values() for each in encoders))
        self.layers = layers

    def forward(self, batch: Batch) -> Tensor:
        return self.layers({name: join(encoders, batch) for name, encoders in self.fields.items()})
