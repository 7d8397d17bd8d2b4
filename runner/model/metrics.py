"""Metrics over a whole set of predictions. An undefined metric is NaN."""

import math

import numpy as np


def macro_f1(predicted: np.ndarray, truth: np.ndarray, classes: int) -> float:
    """The mean F1 of the labels that occur or are predicted. Unseen labels are one more class, with an F1 of 0."""
    truth = np.where(truth < 0, classes, truth)
    true_positives = np.bincount(truth[predicted == truth], minlength=classes + 1)
    totals = np.bincount(truth, minlength=classes + 1) + np.bincount(predicted, minlength=classes + 1)
    return float(np.mean(2 * true_positives[totals > 0] / totals[totals > 0]))


def macro_auc(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """The mean one-vs-rest ROC AUC, over the labels that have both positive and negative rows."""
    areas = []
    for label, scores in enumerate(probabilities.T):
        is_positive = truth == label
        positive, negative = scores[is_positive], np.sort(scores[~is_positive])
        if len(positive) and len(negative):
            # This is twice the Mann-Whitney U: both searches count a lower negative, and only one counts a tie.
            wins = negative.searchsorted(positive, "left").sum() + negative.searchsorted(positive, "right").sum()
            areas.append(wins / (2 * len(positive) * len(negative)))
    return float(np.mean(areas)) if areas else math.nan


def classification(probabilities: np.ndarray, truth: np.ndarray, majority_label: int) -> dict[str, float]:
    auc = macro_auc(probabilities, truth)
    return label_scores(probabilities.argmax(1), truth, probabilities.shape[1], majority_label, auc)


def label_scores(
    predicted: np.ndarray, truth: np.ndarray, classes: int, majority_label: int, auc: float
) -> dict[str, float]:
    return {
        "accuracy": float(np.mean(predicted == truth)),
        "f1": macro_f1(predicted, truth, classes),
        "auc": auc,
        "baseline_accuracy": float(np.mean(truth == majority_label)),
        "baseline_f1": macro_f1(np.full_like(truth, majority_label), truth, classes),
    }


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
