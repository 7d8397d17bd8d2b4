import math

from hypothesis import given
from hypothesis import strategies as st

from runner.verify.plan import MAX_PAUSES, TIMED_STEPS, Plan, choose_pauses

lengths = st.integers(1, 300) | st.integers(1, 10**9)


@given(budget=lengths, epoch=lengths, step_seconds=st.floats(0, 100))
def test_a_plan_is_short_and_has_no_more_epochs_than_the_real_run(budget, epoch, step_seconds):
    plan = Plan()
    plan.fit(0, budget, epoch, epoch, step_seconds)
    short_epoch, real_epochs = plan.steps_per_epoch or epoch, math.ceil(budget / epoch)
    assert min(12, budget) <= plan.last_step <= min(240, budget)
    assert min(3, real_epochs) <= math.ceil(plan.last_step / short_epoch) <= real_epochs
    assert plan.last_step == budget or real_epochs == 1 or plan.last_step % short_epoch == 0
    assert plan.steps_per_epoch is None or TIMED_STEPS < plan.steps_per_epoch < epoch


@given(first=st.integers(0, 50), steps=st.integers(1, 240), every=st.integers(1, 100))
def test_pauses_lie_within_the_run_both_before_and_at_a_validation(first, steps, every):
    last = first + steps
    validations = [step for step in range(first + 1, last + 1) if step % every == 0 or step == last]
    pauses = choose_pauses(first, last, validations, validations)
    assert all(first < pause < last for pause in pauses)
    assert min(1, steps - 1) <= len(pauses) <= MAX_PAUSES
    assert steps == 1 or pauses[-1] == last - 1
    assert bool(set(pauses) & set(validations)) == (len(validations) > 1)
    assert validations[0] == first + 1 or pauses[0] < validations[0]


def test_a_slow_step_gives_a_plan_of_three_short_epochs():
    plan = Plan()
    plan.fit(0, 10**6, 5000, 5000, step_seconds=2.0)
    assert (plan.last_step, plan.steps_per_epoch, plan.eval_every) == (12, 4, 4)
    assert choose_pauses(0, 12, [4, 8, 12], [4, 8, 12]) == [3, 4, 7, 11]


@given(epoch=lengths, epochs_between=st.integers(1, 5), budget=lengths, step_seconds=st.floats(0, 100))
def test_validations_stay_at_the_ends_of_epochs(epoch, epochs_between, budget, step_seconds):
    plan = Plan()
    plan.fit(0, budget, epoch, epoch * epochs_between, step_seconds)
    assert plan.eval_every is None or plan.eval_every % (plan.steps_per_epoch or epoch) == 0
