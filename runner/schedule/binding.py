"""Checks a curve's name and arguments, and binds them into a function of n, the number of finished steps or epochs."""

import bisect
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_type_hints

from runner import typed
from runner.errors import UsageError, did_you_mean
from runner.imports import check_arguments, instantiate, is_dotted_name, locate, named_parameters, parameters
from runner.schedule.curves import CURVES, Curve, Milestones, chain, cosine, linear


def has_state(curve: object) -> bool:
    return hasattr(curve, "state_dict") and hasattr(curve, "load_state_dict")


def is_stateless(curve: object) -> bool:
    """Whether its value depends on n alone, since it neither keeps state nor observes metrics."""
    return not has_state(curve) and not hasattr(curve, "observe")


def find_curve(curve: Any, where: str) -> Callable[..., Any]:
    """The callable that a built-in or dotted name stands for. A callable stands for itself."""
    if isinstance(curve, str) and curve in CURVES:
        return CURVES[curve]
    found = locate(curve, f"{where}.type") if is_dotted_name(curve) else curve
    if not callable(found):
        problem = f"{where}.type: {curve!r} is not a curve. {did_you_mean(curve, CURVES)}".rstrip()
        raise UsageError(
            f"{problem} The curves are {', '.join(CURVES)}, or your own by a dotted name such as my_module.my_curve."
        )
    return found


def bind_curve(curve: Any, arguments: Mapping[str, Any], where: str) -> Curve:
    """A function of n alone. A class is constructed from the arguments; a function gets them after n."""
    function = find_curve(curve, where)
    is_class = inspect.isclass(function)
    count_keyword = None if is_class or function in CURVES.values() else _count_keyword(function, arguments)
    if count_keyword:
        check_arguments(function, [*arguments, count_keyword], where)
    else:
        check_arguments(function, arguments, where, positional=0 if is_class else 1)
    if function is chain:
        return _bind_chain(arguments, where)
    if function in CURVES.values():
        arguments = _check_built_in(function, arguments, where)
    elif isinstance(curve, str):
        arguments = {key: instantiate(value, f"{where}.{key}") for key, value in arguments.items()}
    if is_class:
        instance = function(**arguments)
        if not callable(instance):
            raise UsageError(
                f"{where}.type: {function.__name__} needs a method __call__(self, n) that gives the value."
            )
        return instance
    if not arguments:
        return function
    bound = functools.partial(function, **arguments)
    if count_keyword:
        bound = functools.partial(_call_by_keyword, bound, count_keyword)
    for method in ("state_dict", "load_state_dict", "observe"):
        if hasattr(function, method):
            setattr(bound, method, getattr(function, method))
    return bound


def _count_keyword(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str | None:
    """If the arguments include the function's first, n goes to the one that they leave without a value."""
    named = named_parameters(parameters(function) or {})
    unset = [param.name for param in named if param.name not in arguments and param.default is param.empty]
    return unset[0] if len(unset) == 1 and named[0].name in arguments else None


def _call_by_keyword(function: Callable[..., float], keyword: str, n: int) -> float:
    return function(**{keyword: n})


def split_chain(arguments: Mapping[str, Any], where: str) -> tuple[list[tuple[Any, dict[str, Any]]], list[int]]:
    """A chain's segments, each as a curve and its arguments, and its boundaries."""
    check_arguments(chain, arguments, where, positional=1)
    curves = typed.check(list, _as_list(arguments["curves"]), f"{where}.curves")
    boundaries = typed.check(Milestones, _as_list(arguments["boundaries"]), f"{where}.boundaries")
    if len(boundaries) != len(curves) - 1:
        raise UsageError(
            f"{where}.boundaries: a chain needs one boundary between each two curves, "
            f"but has {len(curves)} curves and {len(boundaries)} boundaries."
        )
    segments = []
    for index, segment in enumerate(curves):
        if isinstance(segment, Mapping) and "type" in segment:
            segments.append((segment["type"], {key: value for key, value in segment.items() if key != "type"}))
        elif callable(segment):
            segments.append((segment, {}))
        else:
            raise UsageError(f"{where}.curves[{index}]: expected a mapping with a curve's `type`, but got {segment!r}.")
    return segments, boundaries


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _check_built_in(function: Callable[..., Any], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    hints = get_type_hints(function, include_extras=True)
    plain = {key: value.tolist() if hasattr(value, "tolist") else _as_list(value) for key, value in given.items()}
    arguments = {key: typed.check(hints[key], value, f"{where}.{key}") for key, value in plain.items()}
    if function is linear and arguments["step_max_value"] < (start := arguments.get("step_constant", 0)):
        raise UsageError(
            f"{where}.step_max_value: must be at least step_constant ({start}), but is {given['step_max_value']}."
        )
    if function is cosine and arguments["length"] <= (start := arguments.get("warmup", 0)):
        raise UsageError(
            f"{where}.length: must be above warmup ({start}), which it includes, but is {given['length']}."
        )
    return arguments


def _bind_chain(arguments: Mapping[str, Any], where: str) -> Curve:
    segments, boundaries = split_chain(arguments, where)
    curves = [bind_curve(*segment, f"{where}.curves[{index}]") for index, segment in enumerate(segments)]
    if not all(map(is_stateless, curves)):
        return _StatefulChain(curves, boundaries)
    return functools.partial(chain, curves=curves, boundaries=boundaries)


class _StatefulChain:
    """A chain such as a warm-up and then a plateau. Only the active curve observes the metrics."""

    def __init__(self, curves: list[Any], boundaries: list[int]) -> None:
        self.curves, self.boundaries, self.n = curves, boundaries, 0

    def __call__(self, n: int) -> float:
        self.n = n
        return chain(n, curves=self.curves, boundaries=self.boundaries)

    def observe(self, metrics: Mapping[str, Any]) -> None:
        curve = self.curves[bisect.bisect_right(self.boundaries, self.n)]
        if hasattr(curve, "observe"):
            curve.observe(metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"n": self.n, "curves": {key: curve.state_dict() for key, curve in self._stateful_curves().items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.n = state["n"]
        for key, curve in self._stateful_curves().items():
            if key in state["curves"]:
                curve.load_state_dict(state["curves"][key])

    def _stateful_curves(self) -> dict[str, Any]:
        return {f"{index}:{type(curve).__name__}": curve for index, curve in enumerate(self.curves) if has_state(curve)}
