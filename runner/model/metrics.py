"""Metrics over a whole set of predictions. An undefined metric is NaN."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

THRESHOLD = 0.5
"""A multi-label model predicts the labels whose probability is above this."""


def macro_f1(predicted: np.ndarray, truth: np.ndarray, classes: int) -> float:
    """The mean F1 of the labels that occur or are predicted. Unseen labels are one more class, with an F1 of 0."""
    truth = np.where(truth < 0, classes, truth)
    true_positives = np.bincount(truth[predicted == truth], minlength=classes + 1)
    totals = np.bincount(truth, minlength=classes + 1) + np.bincount(predicted, minlength=classes + 1)
    return float(np.mean(2 * true_positives[totals > 0] / totals[totals > 0]))


def macro_auc(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """The mean one-vs-rest ROC AUC, over the labels that have both positive and negative rows."""
    return mean_of_defined([auc(scores, truth == label) for label, scores in enumerate(probabilities.T)])


def auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    positive, negative = scores[is_positive], np.sort(scores[~is_positive])
    if not (len(positive) and len(negative)):
        return math.nan
    # This is twice the Mann-Whitney U: both searches count a lower negative, and only one counts a tie.
    wins = negative.searchsorted(positive, "left").sum() + negative.searchsorted(positive, "right").sum()
    return float(wins / (2 * len(positive) * len(negative)))


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The mean, over the positive rows, of the precision among the rows that score at least as high."""
    if not len(positive := np.sort(scores[is_positive])):
        return math.nan
    hits, ranked = len(positive) - positive.searchsorted(positive), len(scores) - np.sort(scores).searchsorted(positive)
    return float(np.mean(hits / ranked))


def mean_of_defined(values: Iterable[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined)) if defined else math.nan


def classification(probabilities: np.ndarray, truth: np.ndarray, majority_label: int) -> dict[str, float]:
    area = macro_auc(probabilities, truth)
    return label_scores(probabilities.argmax(1), truth, probabilities.shape[1], majority_label, area)


def label_scores(
    predicted: np.ndarray, truth: np.ndarray, classes: int, majority_label: int, area: float
) -> dict[str, float]:
    return {
        "accuracy": float(np.mean(predicted == truth)),
        "f1": macro_f1(predicted, truth, classes),
        "auc": area,
        "baseline_accuracy": float(np.mean(truth == majority_label)),
        "baseline_f1": macro_f1(np.full_like(truth, majority_label), truth, classes),
    }


def multilabel(
    probabilities: np.ndarray, truth: np.ndarray, shares: np.ndarray, by_label: Collection[Mapping[str, float]] = ()
) -> dict[str, float]:
    """Both arrays have a column for each label. The baseline predicts the labels that most training rows have.

    Ranking the rows is the slow part, so a caller that has scored each label passes those scores as `by_label`.
    """
    truth, scores = truth >= THRESHOLD, {}
    for prefix, predicted in ("", probabilities > THRESHOLD), ("baseline_", (shares > THRESHOLD)[None]):
        right = predicted == truth
        hits = (right & truth).sum(0)
        totals = 2 * hits + (~right).sum(0)
        scores[f"{prefix}accuracy"] = float(right.mean())
        scores[f"{prefix}subset_accuracy"] = float(right.all(1).mean())
        scores[f"{prefix}f1"] = mean_of_defined(2 * hits[totals > 0] / totals[totals > 0])
        scores[f"{prefix}micro_f1"] = float(2 * hits.sum() / totals.sum()) if totals.any() else math.nan
    columns = zip(map(np.ascontiguousarray, probabilities.T), map(np.ascontiguousarray, truth.T), strict=True)
    by_label = by_label or [{"auc": auc(*pair), "average_precision": average_precision(*pair)} for pair in columns]
    return scores | {name: mean_of_defined(own[name] for own in by_label) for name in ("auc", "average_precision")}


def regression(predicted: np.ndarray, truth: np.ndarray, mean: np.ndarray) -> dict[str, float]:
    """Both arrays have a column for each output. R² is the mean over the columns that vary."""
    varies = np.ptp(truth, axis=0) > 0
    variance = truth.var(0)[varies]
    scores = {}
    for prefix, error in ("", predicted - truth), ("baseline_", mean - truth):
        squared = np.square(error).mean(0)
        scores[f"{prefix}rmse"] = math.sqrt(squared.mean())
        scores[f"{prefix}mae"] = float(np.abs(error).mean())
        scores[f"{prefix}r2"] = float(1 - np.mean(squared[varies] / variance)) if varies.any() else math.nan
    return scores
