"""Where each of several targets lies in the model's output and in a batch's target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from runner.data.schema import Target


def output_width(target: Target) -> int:
    """One output for each number and for each label."""
    return sum(len(part.labels or part.center) for part in target.each())


def spans(parts: Sequence[Target]) -> Iterator[tuple[Target, slice, slice | int]]:
    """Each part, with its columns of the output and of the batch's target, in which a category has a single one."""
    in_output = in_truth = slice(0, 0)
    for part in parts:
        in_output = slice(in_output.stop, in_output.stop + output_width(part))
        in_truth = slice(in_truth.stop, in_truth.stop + part.width)
        yield part, in_output, in_truth.start if part.kind == "category" else in_truth


def split_output(target: Target, output: Any) -> Iterator[tuple[Target, Any]]:
    return ((part, output[:, columns]) for part, columns, _ in spans(target.each()))


def single_outputs(target: Target) -> list[Target]:
    """Each of a target's numbers or labels as a target of its own, named by its position or its label."""
    if target.kind == "number":
        pairs = enumerate(zip(target.center, target.scale, strict=True))
        return [replace(target, name=str(index), center=(mean,), scale=(std,)) for index, (mean, std) in pairs]
    shares = zip(target.labels, target.center, strict=True)
    return [replace(target, name=label, labels=(label,), center=(share,)) for label, share in shares]
