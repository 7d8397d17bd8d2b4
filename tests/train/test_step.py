import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner import Loader, Loss, UsageError
from runner.data.order import BatchPartition
from runner.train import torch_settings
from runner.train.determinism import DeterminismFallback
from runner.train.ema import EMA
from runner.train.gradients import GradientAccumulator, PhaseLoss
from runner.train.step import PhaseStep, TrainStep

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 5.0])


def data():
    generator = torch.Generator().manual_seed(0)
    return {"x": torch.randn(11, 4, generator=generator), "y": torch.randint(3, (11,), generator=generator)}


def by_rows(model, batch):
    return Loss(functional.cross_entropy(model(batch["x"]), batch["y"]))


def by_class_weights(model, batch):
    value = functional.cross_entropy(model(batch["x"]), batch["y"], weight=CLASS_WEIGHTS)
    return Loss(value, CLASS_WEIGHTS[batch["y"]].sum())


def step_once(model, task, accumulate=1, scaler=None, clip_norm=None, fallback=None):
    loader = Loader(data(), 11, sharing=BatchPartition(accumulate=accumulate))
    loss = PhaseLoss(lambda batch: task(model, batch))
    phase = PhaseStep(loss, torch.optim.SGD(model.parameters(), lr=1.0), scaler)
    accumulator = GradientAccumulator(accumulate=accumulate, determinism_fallback=fallback)
    return TrainStep([phase], loader.finish, accumulator, clip_norm)(next(loader.step_batches(0)))


@pytest.mark.parametrize("task", [by_rows, by_class_weights])
@pytest.mark.parametrize("accumulate", [1, 2, 3, 11, 20])
def test_micro_batches_add_up_to_the_gradient_of_the_whole_batch(task, accumulate):
    model = nn.Linear(4, 3)
    whole = copy.deepcopy(model)
    task(whole, data()).value.backward()
    step_once(model, task, accumulate)
    torch.testing.assert_close(model.weight, whole.weight - whole.weight.grad)


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_bounds_the_true_gradient_of_the_whole_update(scaled):
    model = nn.Linear(4, 3)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    step_once(model, by_rows, 3, torch.amp.GradScaler("cpu") if scaled else None, clip_norm=0.01)
    moved = nn.utils.parameters_to_vector(model.parameters()).detach() - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_each_phase_moves_only_its_own_parameters():
    first, second = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(2.0))
    phases = [
        PhaseStep(PhaseLoss(lambda _: first * second, f"{name}/"), torch.optim.SGD([param], lr=0.1))
        for name, param in [("a", first), ("b", second)]
    ]
    loader = Loader(data(), 11)
    metrics = TrainStep(phases, loader.finish, GradientAccumulator(several_phases=True))(next(loader.step_batches(0)))
    assert (first.item(), second.item()) == pytest.approx((0.8, 1.92))
    assert {name: mean.item() for name, mean, _ in metrics} == pytest.approx({"a/loss": 2.0, "b/loss": 1.6})


def test_a_loss_that_is_no_scalar_is_refused():
    with pytest.raises(UsageError, match=r"task: expected the batch's mean loss.*shape \[11, 3\]"):
        step_once(nn.Linear(4, 3), lambda model, batch: model(batch["x"]))


def test_a_strict_step_that_is_refused_a_kernel_names_it_and_goes_on_with_warnings(caplog):
    modes, fallback = [], DeterminismFallback()

    def task(model, batch):
        modes.append(torch.get_deterministic_debug_mode())
        torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
        return by_rows(model, batch)

    model = nn.Linear(4, 3)
    before = model.weight.detach().clone()
    with caplog.at_level(logging.WARNING), torch_settings.applied(torch.device("cpu"), deterministic=True, tf32=False):
        step_once(model, task, fallback=fallback)
        step_once(model, task, fallback=fallback)
    assert modes == [2, 1, 1]
    assert caplog.text.count("put_ has no deterministic kernel") == 1
    assert not torch.equal(model.weight, before)
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_ema_weighs_each_update_by_its_age_and_ignores_the_initial_weights():
    model = nn.Linear(1, 1, bias=False)
    ema = EMA(model, 0.5)
    for value in (1.0, 2.0, 4.0):
        nn.init.constant_(model.weight, value)
        ema.update()
    with ema.applied():
        assert model.weight.item() == pytest.approx((0.25 * 1 + 0.5 * 2 + 4) / 1.75)
    assert model.weight.item() == 4.0
