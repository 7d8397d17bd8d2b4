import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner.datasets.options import SplitOptions
from runner.datasets.splits import sample, shuffled, split_rows

FRACTIONS = st.sampled_from([0, 0.1, 0.15, 0.4])
CODES = st.lists(st.integers(0, 6), min_size=3, max_size=200).map(np.array)


def test_the_order_is_the_same_in_every_release():
    assert shuffled(8, 0).tolist() == [3, 2, 4, 5, 6, 1, 7, 0]
    assert shuffled(8, 1).tolist() != shuffled(8, 0).tolist()


@given(CODES, FRACTIONS, FRACTIONS, st.integers(0, 9))
def test_a_stratified_split_covers_each_row_once_and_trains_on_every_class(classes, val, test, seed):
    parts = split_rows(len(classes), SplitOptions(val, test, seed), [], strata=classes)
    assert sorted(np.concatenate(list(parts.values()))) == list(range(len(classes)))
    assert set(classes[parts["train"]]) == set(classes)
    for part, fraction in (("val", val), ("test", test)):
        assert fraction or part not in parts
        found = np.bincount(classes[parts.get(part, [])], minlength=7)
        assert np.abs(found - fraction * np.bincount(classes, minlength=7)).max() <= 3


@given(CODES, FRACTIONS, FRACTIONS)
def test_equal_times_and_groups_stay_together(values, val, test):
    codes = np.unique(values, return_inverse=True)[1]
    for how in ("groups", "times"):
        parts = split_rows(len(values), SplitOptions(val, test), [], **{how: codes})
        seen = [value for rows in parts.values() for value in np.unique(values[rows])]
        assert sorted(seen) == np.unique(values).tolist()
        if len(seen) >= 3:
            assert len(parts) == 1 + bool(val) + bool(test)
    assert seen == sorted(seen)


def test_a_sample_sees_every_place_in_a_period():
    assert set(sample(np.arange(24_000), 1000) % 24) == set(range(24))
