import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as reference

from runner.errors import UsageError
from runner.schedule import curves
from runner.schedule.binding import bind_curve


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)


def test_the_published_values():
    linear = partial(curves.linear, initial_value=0, step_constant=2, step_max_value=5, max_value=10)
    assert [linear(n) for n in (2, 3, 10)] == pytest.approx([0, 3.333333, 10])
    assert curves.exponential(2, initial_value=10, gamma=0.99) == pytest.approx(9.801)
    assert curves.step(10, initial_value=10, gamma=0.99, step_size=5) == pytest.approx(9.801)
    assert curves.multistep(10, initial_value=10, gamma=0.99, milestones=[3, 6]) == pytest.approx(9.801)


def warm_cosine(optimizer):
    segments = [reference.LinearLR(optimizer, 1 / 6, total_iters=5), reference.CosineAnnealingLR(optimizer, 25)]
    return reference.SequentialLR(optimizer, segments, [5])


@pytest.mark.parametrize(
    ("name", "arguments", "make_reference"),
    [
        ("constant", {}, lambda opt: reference.ConstantLR(opt, 1.0)),
        ("linear", {"step_max_value": 20, "max_value": 0.05}, lambda opt: reference.LinearLR(opt, 1.0, 0.1, 20)),
        ("exponential", {"gamma": 0.9}, lambda opt: reference.ExponentialLR(opt, 0.9)),
        ("step", {"gamma": 0.5, "step_size": 7}, lambda opt: reference.StepLR(opt, 7, 0.5)),
        ("multistep", {"gamma": 0.3, "milestones": (3, 9, 9)}, lambda opt: reference.MultiStepLR(opt, [3, 9, 9], 0.3)),
        ("cosine", {"length": 30, "final_value": 0.01}, lambda opt: reference.CosineAnnealingLR(opt, 30, 0.01)),
        ("cosine", {"length": 30, "warmup": 5}, warm_cosine),
    ],
)
def test_whole_curves_agree_with_torch(name, arguments, make_reference):
    curve, optimizer = bind_curve(name, {"initial_value": 0.5, **arguments}, "s"), sgd()
    scheduler = make_reference(optimizer)
    for n in range(31):
        assert curve(n) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [1, 2, 3, 3, 3, 3, 3, 3, 3, 1.5, 0, 0]),
        ({"decay": 4, "final_value": 1}, [1, 2, 3, 3, 3, 3, 3, 2.5, 2, 1.5, 1, 1]),
        ({"decay": 0.3, "shape": "cosine"}, [1, 2, 3, 3, 3, 3, 3, 3, 2.25, 0.75, 0, 0]),
        ({"decay": 4, "shape": "sqrt"}, [1, 2, 3, 3, 3, 3, 3, 1.5, 3 - 3 * 0.5**0.5, 3 - 3 * 0.75**0.5, 0, 0]),
        ({"decay": 4, "length": 5}, [1, 2, 1.5, 1, 0.5, 0]),
        ({"decay": 9, "length": 2}, [1, 0.5, 0]),
    ],
)
def test_wsd_warms_up_stays_and_decays(arguments, expected):
    curve = bind_curve("wsd", {"initial_value": 3, "warmup": 2, "length": 10, **arguments}, "s")
    assert [curve(n) for n in range(len(expected))] == pytest.approx(expected)


@pytest.mark.parametrize("length", [10, 45, 50, 400])
def test_wsd_gives_all_budgets_equal_values_until_the_shorter_decays(length):
    curve = partial(curves.wsd, initial_value=0.003, warmup=40, final_value=1e-5)
    differing = [n for n in range(length) if curve(n, length=length) != curve(n, length=1000)]
    assert differing == list(range(length * 4 // 5 + 1, length))


def test_a_chain_counts_each_segment_from_its_boundary_and_cosine_holds_its_end():
    segments = [
        {"type": "linear", "initial_value": 0, "max_value": 4, "step_max_value": 2},
        lambda n: 10 + n,
        {"type": "cosine", "initial_value": 2, "length": 2},
    ]
    curve = bind_curve("chain", {"curves": segments, "boundaries": [2, 4]}, "s")
    assert [curve(n) for n in range(9)] == pytest.approx([0, 2, 10, 11, 2, 1, 0, 0, 0])


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(("patience", "cooldown"), [(0, 0), (2, 0), (1, 3)])
def test_plateau_agrees_with_torch(mode, patience, cooldown):
    shared = {"factor": 0.7, "patience": patience, "cooldown": cooldown, "mode": mode, "threshold": 0.05}
    curve, optimizer = curves.plateau(initial_value=0.5, min_value=0.01, **shared), sgd()
    scheduler, draws = reference.ReduceLROnPlateau(optimizer, min_lr=0.01, **shared), random.Random(0)
    for n in range(100):
        score = draws.uniform(1, 3)
        curve.observe({"val/loss": score})
        scheduler.step(score)
        assert curve(n) == pytest.approx(optimizer.param_groups[0]["lr"])
    assert curve(100) == 0.01


@pytest.mark.parametrize(
    ("scores", "best", "reductions"),
    [([float("nan"), 0.9, 0.5], 0.5, 1), ([1, float("nan"), -float("inf"), None], 1, 3), ([-1, -1, -2], -2, 1)],
)
def test_only_a_finite_gain_is_progress(scores, best, reductions):
    curve = curves.plateau(initial_value=1, patience=0)
    for score in scores:
        curve.observe({"val/loss": score})
    assert (curve.best, curve.reductions) == (best, reductions)


def test_numpy_numbers_are_good_arguments():
    curve = bind_curve("multistep", {"initial_value": np.float32(2), "gamma": 0.5, "milestones": np.arange(2)}, "s")
    assert curve(1) == 0.5


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cosin", {}, "Did you mean 'cosine'.*constant, linear, exponential, step, multistep"),
        ("multistep", {"gamma": 0.1, "milestones": [6, 3]}, r"s\.milestones: must be in increasing order"),
        ("multistep", {"gamma": 0.1, "milestones": 3}, "expected a list"),
        ("step", {"gamma": 0.1, "step_size": 0}, r"s\.step_size: must be at least 1"),
        ("step", {"gamma": 0.1}, r"s\.step_size: step needs"),
        ("exponential", {"gama": 0.1}, "Did you mean 'gamma'"),
        ("exponential", {"gamma": "fast"}, "expected a finite number"),
        ("exponential", {"gamma": -1}, "above 0"),
        ("linear", {"step_constant": 5, "step_max_value": 2, "max_value": 0}, "at least step_constant"),
        ("cosine", {"warmup": 5, "length": 5}, "above warmup"),
        ("wsd", {"decay": 1.5, "length": 5}, r"s\.decay: must be a share below 1 or a whole number"),
        ("wsd", {"decay": -2, "length": 5}, r"s\.decay: must be a share below 1 or a whole number"),
        ("wsd", {"shape": "sqr", "length": 5}, "Did you mean 'sqrt'"),
        ("plateau", {"factor": 1}, "below 1"),
        ("plateau", {"mode": "auto"}, "min or max"),
    ],
)
def test_bad_arguments_are_refused_up_front(name, arguments, message):
    with pytest.raises(UsageError, match=message):
        bind_curve(name, {"initial_value": 1, **arguments}, "s")
