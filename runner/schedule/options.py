"""The `scheduler` config group, which is checked without torch or the user's code."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from runner import typed
from runner.errors import UsageError, did_you_mean, suggest
from runner.imports import check_dotted_name, is_dotted_name, named_code, parameters
from runner.schedule.binding import bind_curve, find_curve, split_chain
from runner.schedule.scheduler import StepEvent, Unit

_ROOTS = ("optimizer", "model", "loss", "task")
_SCHEDULE_KEYS = ("target", "type", "unit", "event")
TORCH = "torch"
"""The type of a schedule that names one of torch's schedulers by `_target_`. Its node is its `arguments`."""
VALUE_KEYS = ("initial_value", "max_value", "final_value", "min_value")


@dataclass(frozen=True)
class ScheduleOptions:
    target: str | dict[str, Any]
    type: str
    unit: Unit = "step"
    event: StepEvent = "before_step"
    arguments: dict[str, Any] = field(default_factory=dict)

    def plateaus(self, where: str) -> dict[str, str | None]:
        """By the config key of each curve that watches a metric, that metric, or None if it is the monitored one."""
        return {
            key: given.get("metric")
            for kind, given, key in _leaf_curves(self.type, self.arguments, where)
            if kind == "plateau" or str(given.get("_target_")).endswith(".ReduceLROnPlateau")
        }

    @property
    def code(self) -> list[str]:
        """The dotted names of all the user's code that this schedule runs."""
        return [*self.curve_code, *named_code(self.target)]

    @property
    def curve_code(self) -> list[str]:
        curves = [kind for kind, _, _ in _leaf_curves(self.type, self.arguments, "") if is_dotted_name(kind)]
        return [*curves, *named_code(self.arguments)]


def parse_schedules(raw: Mapping[str, Any] | None) -> dict[str, ScheduleOptions]:
    """Check the config's `scheduler` mapping. A null entry is a schedule that is turned off."""
    schedules: dict[str, ScheduleOptions] = {}
    for name, node in (typed.check(dict[str, Any] | None, raw, "scheduler") or {}).items():
        if name == "_target_":
            raise UsageError(
                "scheduler._target_: one of torch's schedulers goes in scheduler.lr, with scheduler=torch."
            )
        if node is None:
            continue
        options = _parse_schedule(node, f"scheduler.{name}")
        for other, earlier in schedules.items():
            # One of torch's schedulers sets the learning rate of every group.
            both_lr = all(re.fullmatch(r"optimizer(\..+)?\.lr", str(item.target)) for item in (earlier, options))
            if earlier.target == options.target or (both_lr and TORCH in (earlier.type, options.type)):
                raise UsageError(
                    f"scheduler.{name}.target: scheduler.{other} already sets {options.target}. "
                    f"Chain the two curves, or turn one off with scheduler.{other}=null."
                )
        schedules[name] = options
    return schedules


def targets_in(config: Mapping[str, Any]) -> list[Any]:
    """The `target` of each schedule in a whole config that is not parsed, such as a stored run's."""
    return [node.get("target") for node in (config.get("scheduler") or {}).values() if isinstance(node, Mapping)]


def _parse_schedule(node: Any, where: str) -> ScheduleOptions:
    if not isinstance(node, Mapping):
        raise UsageError(
            f"{where}: expected a schedule such as {{target: optimizer.lr, type: cosine, initial_value: 0.001}} "
            f"or null, but got {node!r}. The keys of the default schedule are under scheduler.lr."
        )
    if "_target_" in node and "type" not in node:
        return _parse_torch_schedule(node, where)
    if "_target_" in node and not is_dotted_name(node["type"]):
        raise UsageError(f"{where}._target_: to use one of torch's schedulers, choose scheduler=torch.")
    arguments = {key: value for key, value in node.items() if key not in _SCHEDULE_KEYS}
    for key in arguments:
        suggestion = did_you_mean(key, [name for name in _SCHEDULE_KEYS if name not in node])
        misspelt = suggestion and not is_dotted_name(node.get("type"))
        # These three names are ParamScheduler's own arguments, so they could never reach a curve.
        if key in ("setter", "curve", "where") or (misspelt and not _accepts(node.get("type"), key, where)):
            raise UsageError(f"{where}.{key}: there is no such key. {suggest(key, _SCHEDULE_KEYS)}")
    schedule_keys = {key: node[key] for key in _SCHEDULE_KEYS if key in node}
    options = typed.parse(ScheduleOptions, {**schedule_keys, "arguments": arguments}, where)
    _check_target(options.target, f"{where}.target")
    for kind, given, place in _leaf_curves(options.type, arguments, where):
        if is_dotted_name(kind):
            continue
        # Neither the run's length nor its monitored metric is known yet, so the checks use placeholders.
        bind_curve(kind, with_defaults(kind, given, place, 1, (given.get("metric") or "val/loss", "min")), place)
        if isinstance(options.target, str) and options.target.startswith("optimizer."):
            for key in VALUE_KEYS:
                typed.check(typed.NonNegative, given.get(key) or 0, f"{place}.{key}")
    return options


def _parse_torch_schedule(node: Mapping[str, Any], where: str) -> ScheduleOptions:
    check_dotted_name(node["_target_"], f"{where}._target_")
    for index, inner in enumerate(node["schedulers"] if isinstance(node.get("schedulers"), list) else ()):
        at = f"{where}.schedulers[{index}]"
        _parse_torch_schedule({"_target_": None} | typed.check(dict[str, Any], inner, at), at)
    unit = typed.check(Unit, node.get("unit", "step"), f"{where}.unit")
    return ScheduleOptions("optimizer.lr", TORCH, unit, arguments={k: v for k, v in node.items() if k != "unit"})


def _accepts(kind: Any, key: str, where: str) -> bool:
    return kind is not None and key in (parameters(find_curve(kind, where)) or ())


def _check_target(target: str | Mapping[str, Any], where: str) -> None:
    if not isinstance(target, str):
        if not is_dotted_name(target.get("_target_")):
            raise UsageError(f"{where}._target_: expected the dotted name of your setter, such as my_module.set_noise.")
        return
    root, *rest = target.split(".")
    if root not in _ROOTS:
        raise UsageError(f"{where}: a target cannot start with {root!r}, as optimizer.lr does. {suggest(root, _ROOTS)}")
    if not rest or not all(rest):
        raise UsageError(f"{where}: {target!r} does not name a value. Write it like optimizer.lr or model.*.p.")


def _leaf_curves(kind: Any, arguments: Mapping[str, Any], where: str) -> Iterator[tuple[Any, Mapping[str, Any], str]]:
    """A curve with its arguments and config key, or the same for every segment of a chain."""
    if kind != "chain":
        yield kind, arguments, where
        return
    for index, segment in enumerate(split_chain(arguments, where)[0]):
        yield from _leaf_curves(*segment, f"{where}.curves[{index}]")


def with_defaults(
    kind: Any, given: Mapping[str, Any], where: str, length: int, monitor: tuple[str, str]
) -> dict[str, Any]:
    """Fill in the arguments that default to the run's `length`, or to its `monitor`: the monitored metric and mode."""
    if is_dotted_name(kind):
        return {key: length if key == "length" and value is None else value for key, value in given.items()}
    # Null stands for the default. An unknown key is kept even if null, so that `bind_curve` reports it.
    arguments = {key: value for key, value in given.items() if value is not None or not _accepts(kind, key, where)}
    # max() keeps a run of a few steps valid even if it ends before the warm-up or the constant part does.
    if kind == "linear":
        start = typed.check(typed.Natural, arguments.get("step_constant", 0), f"{where}.step_constant")
        arguments.setdefault("step_max_value", max(length, start))
    elif kind == "cosine":
        start = typed.check(typed.Natural, arguments.get("warmup", 0), f"{where}.warmup")
        arguments.setdefault("length", max(length, start + 1))
    elif kind == "wsd":
        arguments.setdefault("length", length)
    elif kind == "plateau":
        metric = arguments.setdefault("metric", monitor[0])
        if metric == monitor[0]:
            arguments.setdefault("mode", monitor[1])
        elif "mode" not in arguments and not str(metric).endswith("loss"):
            raise UsageError(f"{where}.mode: is a lower or a higher {metric} better? Set this key to min or max.")
    elif kind == "chain":
        segments, boundaries = split_chain(arguments, where)
        spans = [max(1, end - start) for start, end in zip([0, *boundaries], [*boundaries, length], strict=True)]
        arguments["curves"] = [
            {"type": segment[0], **with_defaults(*segment, f"{where}.curves[{index}]", spans[index], monitor)}
            for index, segment in enumerate(segments)
        ]
    return arguments
