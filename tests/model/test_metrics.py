import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.data.schema import UNSEEN
from runner.model.confusion_matrix import confusion_figures
from runner.model.metrics import classification, macro_auc, regression


def test_classification_scores_match_a_worked_example():
    predicted, truth = [0, 0, 1, 1, 1, 2], np.array([0, 1, 1, 1, 2, 2])
    scores = classification(np.eye(4)[predicted], truth, majority_label=1)
    assert scores["accuracy"] == pytest.approx(4 / 6)
    assert scores["f1"] == pytest.approx(2 / 3)  # The fourth label neither occurs nor is predicted.
    assert scores["baseline_accuracy"] == 0.5
    assert scores["baseline_f1"] == pytest.approx((2 / 3) / 3)


def test_an_unseen_label_counts_as_wrong():
    scores = classification(np.eye(2)[[0, 1, 1]], np.array([0, 1, UNSEEN]), majority_label=0)
    assert scores["accuracy"] == pytest.approx(2 / 3)
    assert scores["f1"] == pytest.approx((1 + 2 / 3 + 0) / 3)


@given(st.lists(st.tuples(st.integers(0, 2), st.tuples(*[st.integers(0, 3)] * 3)), min_size=1, max_size=20))
def test_auc_is_the_share_of_pairs_in_the_right_order_with_ties_as_halves(rows):
    areas = []
    for label in range(3):
        pairs = [np.sign(a[label] - b[label]) for own, a in rows if own == label for other, b in rows if other != label]
        areas += [(np.mean(pairs) + 1) / 2] if pairs else []
    found = macro_auc(np.array([scores for _, scores in rows]) / 3, np.array([label for label, _ in rows]))
    assert found == pytest.approx(np.mean(areas) if areas else math.nan, nan_ok=True)


def test_regression_scores_match_a_worked_example():
    scores = regression(np.array([[2.5], [0], [2], [8]]), np.array([[3], [-0.5], [2], [7]]), np.array([3.0]))
    assert scores["rmse"] == pytest.approx(math.sqrt(0.375))
    assert scores["mae"] == 0.5
    assert scores["r2"] == pytest.approx(1 - 1.5 / 29.1875)
    assert scores["baseline_mae"] == pytest.approx(8.5 / 4)


def test_r2_of_a_constant_target_is_undefined():
    assert math.isnan(regression(np.ones((3, 1)), np.full((3, 1), 0.1), np.zeros(1))["r2"])


def test_the_confusion_matrix_has_true_labels_as_rows():
    figures = confusion_figures(np.array([0, 1, 1, 0]), np.array([0, 0, 1, UNSEEN]), ["a", "<b>"])
    assert figures["confusion_table"][1:] == [["a", "1", "1"], ["<b>", "0", "1"], ["(unseen)", "1", "0"]]
    image = figures["confusion_matrix"]
    cell = len(image) // 3
    assert image.dtype == np.uint8
    assert image[cell, 0].tolist() == [255, 255, 255]
    assert image[cell, cell].sum() < image[0, 0].sum() < image[cell, 0].sum()


def test_with_many_labels_the_table_lists_the_most_frequent_mistakes():
    labels = [f"l{number}" for number in range(5000)]
    figures = confusion_figures(np.array([7, 4, 4, 9]), np.array([UNSEEN, 3, 3, 9]), labels)
    assert figures == {"confusion_table": [["true", "predicted", "rows"], ["l3", "l4", "2"], ["(unseen)", "l7", "1"]]}
