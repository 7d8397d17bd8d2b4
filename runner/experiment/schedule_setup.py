"""Binding the `scheduler` config group to the optimizers, and to whatever else it sets."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from runner import typed
from runner.errors import UsageError
from runner.schedule.options import TORCH, ScheduleOptions, with_defaults
from runner.schedule.scheduler import ParamScheduler, Schedule, Scheduler, Setter, evenly_spaced, run_length
from runner.schedule.setters import GroupSlot, Slot, TargetSetter, find_group_slots
from runner.state.manager import StateDictSource

log = logging.getLogger(__name__)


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
    on_gpu: Sequence[Optimizer] = (),
) -> Scheduler:
    """Bind the schedules to their targets. Call it before any state is loaded into the optimizers.

    `base` holds the config's optimizer keys, and `roots` the model, the loss and the task.
    `on_gpu` are the optimizers that read their learning rates there.
    """
    targets = {f"scheduler.{name}.target": spec.target for name, spec in options.items() if spec.type != TORCH}
    setters = resolve_targets(targets, optimizers=optimizers, base=base, roots=roots, on_gpu=on_gpu)
    schedules: dict[str, Schedule] = {}
    for name, spec in options.items():
        where, length = f"scheduler.{name}", run_length(spec.unit, steps, steps_per_epoch)
        if spec.type == TORCH:
            from runner.custom_schedules.torch_scheduler import TorchSchedule

            watched = monitor, mode
            schedules[name] = TorchSchedule(spec.arguments, [*optimizers.values()], spec.unit, length, watched, where)
            continue
        arguments = with_defaults(spec.type, spec.arguments, where, length, (monitor, mode))
        _warn_if_steps_were_meant(spec, arguments, where, length)
        setter = setters[f"{where}.target"]
        schedule = ParamScheduler(setter, spec.type, unit=spec.unit, event=spec.event, where=where, **arguments)
        if isinstance(setter, TargetSetter) and not spec.code:  # A user's curve may have side effects.
            _check_range(schedule, {slot.rule: slot.label for slot in setter.slots if slot.rule}, length)
        schedules[name] = schedule
    return Scheduler(schedules)


def scheduled_attributes(options: Mapping[str, ScheduleOptions], module: nn.Module) -> StateDictSource | None:
    """The numbers in the module that schedules set, if any of them matters in evaluation."""
    targets = {f"scheduler.{name}.target": str(spec.target) for name, spec in options.items()}
    if not (in_model := {where: target for where, target in targets.items() if target.startswith("model.")}):
        return None
    from runner.custom_schedules.attributes import ScheduledAttributes

    attributes = ScheduledAttributes(module, in_model)
    return attributes if attributes.slots else None


def resolve_targets(
    targets: Mapping[str, str | Mapping[str, Any]],
    *,
    optimizers: Mapping[str, Optimizer],
    base: Mapping[str, Any],
    roots: Mapping[str, object],
    on_gpu: Sequence[Optimizer] = (),
) -> dict[str, Setter]:
    """A setter for each target, by its config key. The optimizers must still hold their configured values."""
    found: dict[str, Sequence[Slot]] = {}
    setters: dict[str, Setter] = {}
    # Of several targets that name one slot, the most specific wins. Two that are equally specific are an error.
    claims: dict[Any, dict[int, str]] = {}

    def claim(identity: Any, specificity: int, where: str, label: str) -> None:
        other = claims.setdefault(identity, {}).setdefault(specificity, where)
        if other != where:
            raise UsageError(
                f"{where}: {label} is already set by {other}. "
                f"Chain the two curves, or turn one off with {other.removesuffix('.target')}=null."
            )

    for where, target in targets.items():
        if not isinstance(target, str):
            from runner.custom_schedules.targets import bind_setter

            claim(repr(sorted(target.items())), 0, where, str(target.get("_target_")))
            single = {"optimizer": next(iter(optimizers.values()))} if len(optimizers) == 1 else {}
            setters[where] = bind_setter(target, {**roots, **single, "optimizers": optimizers}, where)
            continue
        root, _, rest = target.partition(".")
        if root == "optimizer":
            found[where] = find_group_slots(rest, optimizers, base, where, on_gpu)
        else:
            from runner.custom_schedules.targets import find_attribute_slots

            found[where] = find_attribute_slots(root, rest, roots, where)
        for slot in found[where]:
            claim(slot.identity, slot.specificity, where, slot.label)
    for where, slots in found.items():
        kept = {slot.identity: slot for slot in slots if slot.specificity == max(claims[slot.identity])}
        sets_lr = all(isinstance(slot, GroupSlot) and slot.key == "lr" for slot in slots)
        setters[where] = TargetSetter([slot for slot in kept.values() if _can_scale(slot, where)], sets_lr)
    return setters


def _can_scale(slot: Slot, where: str) -> bool:
    if slot.scale is None or slot.scale[1] != 0:
        return True
    log.warning("%s: %s stays at %g, as it has no ratio to a base value of 0.", where, slot.label, slot.scale[0])
    return False


def _warn_if_steps_were_meant(spec: ScheduleOptions, arguments: Mapping[str, Any], where: str, length: int) -> None:
    """These curves usually count steps, but inherit `unit: epoch` when only the default's `type` is changed."""
    key = {"linear": "step_max_value", "cosine": "length", "wsd": "length"}.get(spec.type)
    if key and spec.unit == "epoch" and (length == 1 or arguments[key] > length):
        log.warning(
            "%s: it counts epochs, and the run has only %d, so the value %s. If you meant steps, add %s.unit=step.",
            *(where, length, "never moves" if length == 1 else f"does not reach its end at {arguments[key]}", where),
        )


def _check_range(schedule: ParamScheduler, rules: Mapping[typed.Rule, str], length: int) -> None:
    """Refuse now, and not hours into the run, a curve that leaves the range of its target."""
    counts = evenly_spaced(length, 200)
    for rule, label in rules.items():
        for n, value in zip(counts, schedule.preview(counts), strict=True):
            if not rule.holds(value):
                raise UsageError(
                    f"{schedule.where}: {label} must be {rule.text}, "
                    f"but the curve gives {value:g} at {schedule.unit} {n}."
                )
