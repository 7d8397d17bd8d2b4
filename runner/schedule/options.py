"""The `scheduler` config group: checked without torch or the user's code, and built once the run's parts exist."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from runner import typed
from runner.errors import UsageError, suggest
from runner.imports import named_code, parameters
from runner.schedule.binding import bind_curve, find_curve, is_dotted, split_chain
from runner.schedule.scheduler import Event, ParamScheduler, Scheduler, Unit, budget, spread

if TYPE_CHECKING:
    from torch.optim import Optimizer

_ROOTS = ("optimizer", "model", "loss", "task")
_OWN_KEYS = ("target", "type", "unit", "event")
_VALUE_KEYS = ("initial_value", "max_value", "final_value", "min_value")


@dataclass(frozen=True)
class ScheduleOptions:
    target: str | dict[str, Any]
    type: str
    unit: Unit = "step"
    event: Event = "before_step"
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def code(self) -> list[str]:
        """The dotted names of all the user's code that this schedule runs."""
        curves = [kind for kind, _, _ in _leaves(self.type, self.arguments, "") if is_dotted(kind)]
        return [*curves, *named_code([self.target, self.arguments])]


def parse_schedules(raw: Mapping[str, Any] | None) -> dict[str, ScheduleOptions]:
    """Check the config's `scheduler` mapping. A null entry is a schedule that is turned off."""
    schedules: dict[str, ScheduleOptions] = {}
    for name, node in (typed.check(dict[str, Any] | None, raw, "scheduler") or {}).items():
        if node is None:
            continue
        options = _parse_schedule(node, f"scheduler.{name}")
        for other, earlier in schedules.items():
            if earlier.target == options.target:
                raise UsageError(
                    f"scheduler.{name}.target: scheduler.{other} already sets {options.target}. "
                    f"Chain the two curves, or turn one off with scheduler.{other}=null."
                )
        schedules[name] = options
    return schedules


def build_scheduler(
    options: Mapping[str, ScheduleOptions],
    *,
    optimizers: Mapping[str, Optimizer],
    base: Mapping[str, Any],
    roots: Mapping[str, object],
    steps: int,
    steps_per_epoch: int,
    monitor: str,
    mode: Literal["min", "max"],
) -> Scheduler:
    """Bind the schedules to their targets. Call it before any state is loaded into the optimizers.

    `base` holds the config's optimizer keys, and `roots` the model, the loss and the task.
    """
    from runner.schedule.targets import Target, resolve_targets

    targets = {f"scheduler.{name}.target": each.target for name, each in options.items()}
    setters = resolve_targets(targets, optimizers=optimizers, base=base, roots=roots)
    schedules = {}
    for name, each in options.items():
        where, length = f"scheduler.{name}", budget(each.unit, steps, steps_per_epoch)
        arguments = _complete(each.type, each.arguments, where, length, (monitor, mode))
        setter = setters[f"{where}.target"]
        schedule = ParamScheduler(setter, each.type, unit=each.unit, event=each.event, where=where, **arguments)
        if isinstance(setter, Target) and not each.code:  # The user's curve may not bear being tried out.
            _check_range(schedule, {slot.rule: slot.label for slot in setter.slots if slot.rule}, length)
        schedules[name] = schedule
    return Scheduler(schedules)


def _parse_schedule(node: Any, where: str) -> ScheduleOptions:
    if not isinstance(node, Mapping):
        raise UsageError(
            f"{where}: expected a schedule such as {{target: optimizer.lr, type: cosine, initial_value: 0.001}} "
            f"or null, but got {node!r}. The keys of the default schedule are under scheduler.lr."
        )
    arguments = {key: value for key, value in node.items() if key not in _OWN_KEYS}
    for key in arguments:
        near = suggest(key, [each for each in _OWN_KEYS if each not in node])
        misspelt = near.startswith("Did") and not is_dotted(node.get("type"))
        if key in ("setter", "curve", "where") or (misspelt and not _takes(node.get("type"), key, where)):
            raise UsageError(f"{where}.{key}: there is no such key. {suggest(key, _OWN_KEYS)}")
    own = {key: node[key] for key in _OWN_KEYS if key in node}
    options = typed.parse(ScheduleOptions, {**own, "arguments": arguments}, where)
    _check_target(options.target, f"{where}.target")
    for kind, given, place in _leaves(options.type, arguments, where):
        if is_dotted(kind):
            continue
        # Neither the run's length nor its monitored metric is known yet, and any will do for the checks.
        bind_curve(kind, _complete(kind, given, place, 1, (given.get("metric") or "val/loss", "min")), place)
        if isinstance(options.target, str) and options.target.startswith("optimizer."):
            for key in _VALUE_KEYS:
                typed.check(typed.NonNegative, given.get(key) or 0, f"{place}.{key}")
    return options


def _takes(kind: Any, key: str, where: str) -> bool:
    return kind is not None and key in (parameters(find_curve(kind, where)) or ())


def _check_target(target: str | Mapping[str, Any], where: str) -> None:
    if not isinstance(target, str):
        if not is_dotted(target.get("_target_")):
            raise UsageError(f"{where}._target_: expected the dotted name of your setter, such as my_module.set_noise.")
        return
    root, *rest = target.split(".")
    if root not in _ROOTS:
        raise UsageError(f"{where}: a target cannot start with {root!r}, as optimizer.lr does. {suggest(root, _ROOTS)}")
    if not rest or not all(rest):
        raise UsageError(f"{where}: {target!r} does not name a value. Write it like optimizer.lr or model.*.p.")


def _leaves(kind: Any, arguments: Mapping[str, Any], where: str) -> Iterator[tuple[Any, Mapping[str, Any], str]]:
    """A curve with its arguments and config key, or all the pieces of a chain."""
    if kind != "chain":
        yield kind, arguments, where
        return
    for index, piece in enumerate(split_chain(arguments, where)[0]):
        yield from _leaves(*piece, f"{where}.curves[{index}]")


def _complete(kind: Any, given: Mapping[str, Any], where: str, length: int, goal: tuple[str, str]) -> dict[str, Any]:
    """Fill in what a curve leaves to the run: its `length`, and its `goal`, the monitored metric and mode."""
    if is_dotted(kind):
        return {key: length if key == "length" and value is None else value for key, value in given.items()}
    # Null stands for the default. A key that the curve does not have stays, to be refused.
    arguments = {key: value for key, value in given.items() if value is not None or not _takes(kind, key, where)}
    # A trial of a few steps must not fail because it ends before the curve begins to move.
    if kind == "linear":
        start = typed.check(typed.Natural, arguments.get("step_constant", 0), f"{where}.step_constant")
        arguments.setdefault("step_max_value", max(length, start))
    elif kind == "cosine":
        start = typed.check(typed.Natural, arguments.get("warmup", 0), f"{where}.warmup")
        arguments.setdefault("length", max(length, start + 1))
    elif kind == "plateau":
        metric = arguments.setdefault("metric", goal[0])
        if metric == goal[0]:
            arguments.setdefault("mode", goal[1])
        elif "mode" not in arguments and not str(metric).endswith("loss"):
            raise UsageError(f"{where}.mode: is a lower or a higher {metric} better? Set this key to min or max.")
    elif kind == "chain":
        pieces, boundaries = split_chain(arguments, where)
        spans = [max(1, end - start) for start, end in zip([0, *boundaries], [*boundaries, length], strict=True)]
        arguments["curves"] = [
            {"type": piece[0], **_complete(*piece, f"{where}.curves[{index}]", spans[index], goal)}
            for index, piece in enumerate(pieces)
        ]
    return arguments


def _check_range(schedule: ParamScheduler, rules: Mapping[typed.Rule, str], length: int) -> None:
    """Refuse now, and not hours into the run, a curve that leaves the range of its target."""
    counts = spread(length, 200)
    for rule, label in rules.items():
        for n, value in zip(counts, schedule.preview(counts), strict=True):
            if not rule.holds(value):
                raise UsageError(
                    f"{schedule.where}: {label} must be {rule.text}, "
                    f"but the curve gives {value:g} at {schedule.unit} {n}."
                )
