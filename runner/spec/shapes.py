"""Shape inference: which of a layer's arguments follow from its input, and the messages for a mismatch."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

INPUT_SIZES = {
    # argument: which input, which of its axes, and what that axis counts
    "in_features": (0, -1, "features"),
    "in1_features": (0, -1, "features"),
    "in2_features": (1, -1, "features"),
    "input_size": (0, -1, "features"),
    "normalized_shape": (0, -1, "features"),
    "embed_dim": (0, -1, "features"),
    "d_model": (0, -1, "features"),
    "kdim": (1, -1, "features"),
    "vdim": (2, -1, "features"),
    "in_channels": (0, 1, "channels"),
    "num_channels": (0, 1, "channels"),
    "num_features": (0, 1, "channels"),
    "sequence_length": (0, 1, "positions"),
}
OUTPUT_SIZES = ("out_features", "out_channels")
INFERRED = (*INPUT_SIZES, *OUTPUT_SIZES, "num_embeddings")


def input_sizes(declared: Collection[str], examples: Sequence[Any]) -> dict[str, int]:
    """Infer from example inputs the size arguments that a layer's constructor declares."""
    found = {}
    for key, (position, axis, _) in INPUT_SIZES.items():
        example = examples[position] if key in declared and position < len(examples) else None
        if not isinstance(example, Tensor) or example.ndim < 2:
            continue
        # A layer that reads token ids chooses its embedding size itself.
        if example.is_floating_point() or key not in ("embed_dim", "d_model"):
            found[key] = example.shape[axis]
    return found


def join_axis(declared: Collection[str]) -> int | None:
    """The axis along which a layer's several inputs are joined: the one that it takes its size from, if any."""
    return next((axis for key, (_, axis, _) in INPUT_SIZES.items() if key in declared), None)


def expected_axes(factory: Any) -> list[str] | None:
    """The input axes of layers that also accept unbatched input. With one axis too few, they silently mix rows."""
    if not isinstance(factory, type) or not factory.__module__.startswith("torch.nn."):
        return None
    if match := re.fullmatch(r"(?:Lazy)?(?:Conv|ConvTranspose|InstanceNorm)([123])d", factory.__name__):
        spatial = {"1": ["length"], "2": ["height", "width"], "3": ["depth", "height", "width"]}
        return ["batch", "channels", *spatial[match[1]]]
    if issubclass(factory, nn.RNNBase | nn.MultiheadAttention) or factory.__name__.startswith("Transformer"):
        return ["batch", "length", "features"]
    return None


def mismatch(arguments: Mapping[str, Any], inferred: Mapping[str, int], actual: str) -> str | None:
    """The end of an error message if a size in the spec differs from the inferred one, and None otherwise."""
    for key, size in inferred.items():
        if arguments.get(key) not in (None, size, [size]):
            return f"takes {arguments[key]} {INPUT_SIZES[key][2]}, but {actual}. Leave {key} out to have it inferred."
    return None


def describe(value: Any, rows: int | None) -> str:
    """A layer's output in a few words, such as [batch, 128]."""
    if isinstance(value, Tensor):
        axes = ["batch" if axis == 0 and size == rows else str(size) for axis, size in enumerate(value.shape)]
        kind = "" if value.is_floating_point() else f" of {str(value.dtype).removeprefix('torch.')}"
        return f"[{', '.join(axes)}]{kind}"
    if isinstance(value, tuple | list):
        return f"({', '.join(describe(item, rows) for item in value)})"
    return "None" if value is None else f"a {type(value).__name__}"
