"""A confusion matrix as an image and as a table."""

from collections.abc import Sequence

import numpy as np

from runner.task import Figure

MAX_IMAGE_LABELS = 1024
MAX_TABLE_LABELS = 30
"""With more labels than this, the table lists the most frequent mistakes rather than every cell."""

_WHITE, _BLUE = np.array([255, 255, 255]), np.array([8, 48, 107])


def confusion_figures(predicted: np.ndarray, truth: np.ndarray, labels: Sequence[str]) -> dict[str, Figure]:
    names = [*labels, "(unseen)"]
    figures: dict[str, Figure] = {}
    if len(labels) <= MAX_IMAGE_LABELS:
        counts = _confusion_matrix(predicted, truth, len(labels))
        figures["confusion_matrix"] = _heatmap(counts)
    if len(labels) <= MAX_TABLE_LABELS:
        rows = [[name, *map(str, row)] for name, row in zip(names, counts, strict=False)]
        figures["confusion_table"] = [["true \\ predicted", *labels], *rows]
    else:
        wrong = np.stack([np.maximum(truth, -1), predicted], 1)[predicted != truth]
        pairs, frequency = np.unique(wrong, axis=0, return_counts=True)
        top = np.argsort(-frequency, kind="stable")[:MAX_TABLE_LABELS]
        rows = [[names[pairs[index, 0]], names[pairs[index, 1]], str(frequency[index])] for index in top]
        figures["confusion_table"] = [["true", "predicted", "rows"], *rows]
    return figures


def _confusion_matrix(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Counts by true label (rows) and predicted label (columns). Any labels unseen in training get an extra row."""
    rows = np.where(truth < 0, classes, truth)
    counts = np.bincount(rows * classes + predicted, minlength=(classes + 1) * classes).reshape(classes + 1, classes)
    return counts if counts[-1].any() else counts[:-1]


def _heatmap(counts: np.ndarray) -> np.ndarray:
    """An RGB image of the row-normalised counts. The square root keeps rare mistakes visible."""
    shade = np.sqrt(counts / counts.sum(1, keepdims=True).clip(1))[..., None]
    cell = max(1, 320 // len(counts))
    return (_WHITE + shade * (_BLUE - _WHITE)).round().astype(np.uint8).repeat(cell, 0).repeat(cell, 1)
