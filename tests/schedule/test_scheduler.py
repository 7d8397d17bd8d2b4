import copy
from types import SimpleNamespace

import pytest
import torch

from runner.errors import UsageError
from runner.schedule.scheduler import ParamScheduler, Scheduler
from runner.state.codec import decode, encode

EVENTS = ["before_step", "after_step", "after_validation", "after_epoch"]


class Counting:
    """A stateful curve whose value is the number of times it has been called."""

    def __init__(self):
        self.calls = 0

    def __call__(self, n, scale=1):
        self.calls += 1
        return scale * self.calls

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


def scheduled(curve, **options):
    target = SimpleNamespace(value=None)
    return target, Scheduler({"x": ParamScheduler(lambda value: setattr(target, "value", value), curve, **options)})


def train(target, scheduler, steps):
    """The value that each update used, with epochs of 4 steps and a validation without progress after every 3."""
    used = []
    for step in steps:
        scheduler.apply("before_step", step, step // 4)
        assert scheduler.values() == {"x": target.value}
        used.append(target.value)
        done = step + 1
        scheduler.apply("after_step", done, done // 4)
        if done % 3 == 0:
            scheduler.observe({"val/loss": 1.0})
            scheduler.apply("after_validation", done, done // 4)
        if done % 4 == 0:
            scheduler.apply("after_epoch", done, done // 4)
    return used


def test_a_callable_gets_n_and_its_arguments_once_for_each_n_and_the_setter_is_called_every_time():
    calls, values = [], []

    def curve(n, scale):
        calls.append(n)
        return torch.tensor(n * scale)

    schedule = ParamScheduler(values.append, curve, unit="epoch", scale=10)
    for step in range(4):
        schedule.apply(step, step // 2)
    assert (calls, values, schedule.value, schedule.sets_lr) == ([0, 1], [0, 0, 10, 10], 10, False)
    assert type(schedule.value) is int


@pytest.mark.parametrize(
    ("event", "unit", "expected"),
    [
        ("before_step", "step", [0, 1, 2, 3, 4, 5, 6]),
        ("before_step", "epoch", [0, 0, 0, 0, 1, 1, 1]),
        ("after_step", "step", [0, 1, 2, 3, 4, 5, 6]),
        ("after_validation", "step", [0, 0, 0, 3, 3, 3, 6]),
        ("after_epoch", "step", [0, 0, 0, 0, 4, 4, 4]),
        ("after_epoch", "epoch", [0, 0, 0, 0, 1, 1, 1]),
    ],
)
def test_a_schedule_acts_on_its_event(event, unit, expected):
    assert train(*scheduled(lambda n: n, event=event, unit=unit), range(7)) == expected


PLATEAU = {"initial_value": 1, "factor": 0.5, "patience": 0}
CURVES = [
    ("multistep", {"initial_value": 1, "gamma": 0.1, "milestones": [2], "unit": "epoch"}),
    ("plateau", PLATEAU),
    ("chain", {"curves": [lambda n: n, {"type": "plateau", **PLATEAU}], "boundaries": [4]}),
    (Counting, {"unit": "epoch"}),
    (Counting(), {"scale": 2}),
]


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize(("curve", "arguments"), CURVES)
def test_a_resume_at_any_step_restores_the_current_value_and_matches_an_unbroken_run(curve, arguments, event):
    def fresh():
        return scheduled(copy.deepcopy(curve), event=event, **arguments)

    unbroken = train(*fresh(), range(16))
    assert len(set(unbroken)) > 1
    for stop in range(16):
        (old, before), (new, after) = fresh(), fresh()
        used = train(old, before, range(stop))
        after.load_state_dict(decode(*encode(before.state_dict())))
        assert new.value == old.value
        new.value = "overwritten by a later load"
        assert used + train(new, after, range(stop, 16)) == unbroken


@pytest.mark.parametrize("event", ["before_step", "after_validation"])
def test_a_run_continued_with_another_lr_uses_it_and_keeps_its_reductions(event):
    target, parent = scheduled("plateau", event=event, **PLATEAU)
    assert train(target, parent, range(7))[-1] == 0.5
    target, child = scheduled("plateau", event=event, **PLATEAU | {"initial_value": 8})
    child.load_state_dict(parent.state_dict())
    assert train(target, child, [7]) == [4]


def test_a_run_may_be_continued_under_another_curve():
    target, parent = scheduled(Counting)
    train(target, parent, range(5))
    for curve, arguments in [("plateau", PLATEAU), ("constant", {"initial_value": 1})]:
        target, child = scheduled(curve, **arguments)
        child.load_state_dict(parent.state_dict() | {"removed": {}})
        assert train(target, child, [5]) == [1]


def test_a_chained_plateau_observes_nothing_during_the_warm_up():
    segments = [lambda n: 9, {"type": "plateau", **PLATEAU}]
    assert train(*scheduled("chain", curves=segments, boundaries=[7]), range(13)) == [9] * 7 + [1] * 5 + [0.5]


def test_a_preview_changes_nothing():
    target, scheduler = scheduled(Counting, unit="epoch")
    assert scheduler.preview(steps=9, steps_per_epoch=4) == {"x": {0: 1, 1: 2, 2: 3}}
    assert scheduler.values() == {"x": 1}
    assert (target.value, dict(scheduler)["x"].curve.calls) == (None, 0)
    assert scheduled(lambda n: -n)[1].preview(1001, 4, points=3) == {"x": {0: 0, 500: -500, 1000: -1000}}


def test_an_unknown_metric_is_named_with_a_suggestion():
    _, scheduler = scheduled("plateau", where="scheduler.lr", metric="val/los", **PLATEAU)
    with pytest.raises(UsageError, match=r"scheduler\.lr\.metric: .*Did you mean 'val/loss'"):
        scheduler.observe({"val/loss": 1})


@pytest.mark.parametrize("curve", [lambda n: None, lambda n: float("nan"), lambda n: 10.0**n])
def test_a_value_that_is_no_finite_number_is_refused(curve):
    with pytest.raises(UsageError, match="at step 400"):
        ParamScheduler([].append, curve).apply(400, 0)


def test_apply_needs_the_count_of_its_own_unit_only():
    schedule = ParamScheduler([].append, "step", unit="epoch", initial_value=10, gamma=0.99, step_size=5)
    assert schedule.apply(epoch=10) == pytest.approx(9.801)
    with pytest.raises(TypeError, match=r"apply\(epoch="):
        schedule.apply(10)


def test_a_curve_whose_count_is_not_its_first_argument_is_called_by_keyword():
    def decay(initial_value, gamma, current_step, floor=0):
        return max(floor, initial_value * gamma**current_step)

    assert ParamScheduler(print, decay, initial_value=8, gamma=0.5).preview([0, 1, 3]) == [8, 4, 1]
    with pytest.raises(UsageError, match="has no argument 'flor'"):
        ParamScheduler(print, decay, initial_value=8, gamma=0.5, flor=1)
