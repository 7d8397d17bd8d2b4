"""What is recorded of an attempt, and where two records first differ. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from runner.verify.plan import Plan

Kind = Literal["value", "tensor", "buffer", "generator", "iterator", "flag", "clock", "link"]


class Leaf(NamedTuple):
    """One value that a live object holds. Two are equal if their `text` is."""

    text: str
    kind: Kind
    part: str
    """Where it was reached from: `model`, `optimizer`, `global` and so on."""
    owner: str
    """The name of the nearest class around it that is not torch's, if there is one."""


Leaves = dict[str, Leaf]


class Failure(NamedTuple):
    kind: Literal["config", "code", "machine"]
    message: str


@dataclass
class Trace:
    """Tensors are recorded by their checksums, and everything but the snapshots by its step."""

    plan: Plan
    device: str = ""
    budget: int = 0
    first_step: int = 0
    last_step: int = 0
    data_epoch: int | None = None
    """The steps of one pass over the training rows, if that is known."""
    has_val_rows: bool = False
    validations: list[int] = field(default_factory=list)
    epoch_ends: list[int] = field(default_factory=list)
    weights: dict[int, dict[str, str]] = field(default_factory=dict)
    metrics: dict[int, dict[str, Any]] = field(default_factory=dict)
    ending: dict[str, Any] | None = None
    """The best weights and the result, once the run has finished."""
    batches: dict[int, list[str]] = field(default_factory=dict)
    generators: dict[int, str] = field(default_factory=dict)
    at_start: Leaves = field(default_factory=dict)
    flags_in_first_step: Leaves = field(default_factory=dict)
    """Each `requires_grad`, once `before_step` has had its turn to set it."""
    at_pause: Leaves = field(default_factory=dict)
    failure: Failure | None = None


class Difference(NamedTuple):
    step: int
    lines: list[str]
    only_logged: bool
    """Whether the weights were the same throughout."""


def first_difference(expected: Trace, found: Trace) -> Difference | None:
    """Compare what runner promises to be the same: the weights, the logged values and the result.

    Other state is evidence for a cause. It may differ without harm, as a timer or a cache does.
    """
    tensors = _first(expected.weights, found.weights)
    numbers = _first(expected.metrics, found.metrics)
    lines = []
    if numbers:
        step, (name, *_) = numbers
        lines.append((step, _contrast(name, expected.metrics[step], found.metrics[step])))
    if tensors:
        step, (name, *others) = tensors
        lines.append((step, f"the tensor {name} differs" + (f", and {len(others)} more" if others else "")))
    if lines:
        lines.sort(key=lambda line: line[0])
        described = [f"{f'Step {step}' if step else 'Before step 1'}: {text}." for step, text in lines]
        return Difference(lines[0][0], described, only_logged=not tensors)
    if expected.ending and found.ending and (names := _differing(expected.ending, found.ending)):
        text = _contrast(names[0], expected.ending, found.ending)
        return Difference(found.last_step, [f"After step {found.last_step}, in the result: {text}."], only_logged=True)
    return None


def _first(expected: dict[int, dict[str, Any]], found: dict[int, dict[str, Any]]) -> tuple[int, list[str]] | None:
    for step in sorted(expected.keys() & found.keys()):
        if names := _differing(expected[step], found[step]):
            return step, names
    return None


def _differing(expected: dict[str, Any], found: dict[str, Any]) -> list[str]:
    return [name for name in expected | found if _shown(expected, name) != _shown(found, name)]


def _shown(values: dict[str, Any], name: str) -> str:
    return repr(values[name]) if name in values else "absent"  # As text, NaN equals NaN.


def _contrast(name: str, expected: dict[str, Any], found: dict[str, Any]) -> str:
    return f"{name} is {_shown(found, name)} instead of {_shown(expected, name)}"
