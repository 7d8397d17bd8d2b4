"""Robust scaling of numeric inputs: outliers do not distort it, and values in a long tail stay distinct."""

from collections.abc import Mapping
from typing import Any

import numpy as np

SAMPLE_SIZE = 20_000
"""The maximum number of training rows that statistics are computed from."""


def fit_scale(values: np.ndarray) -> dict[str, Any]:
    """A center and a scale for each column of a matrix. On normal data they are close to the mean and the std."""
    centers, scales = [], []
    for column in values.T:
        present = column[np.isfinite(column)].astype(np.float64)
        present = present if len(present) else np.zeros(1)
        low, median, high = np.quantile(present, [0.1, 0.5, 0.9])
        # A normal distribution's 10% and 90% quantiles are 2.563 standard deviations apart. If nearly all rows hold
        # one value, the quantiles coincide, and the other rows' distance from it sets the scale.
        deviations = np.abs(present[present != median] - median)
        spread = float(max((high - low) / 2.563, np.median(deviations) / 2 if len(deviations) else 0)) or 1.0
        # The mean, with outliers clipped. Centering on the median would leave a skewed column with a non-zero mean.
        centers.append(float(median + (present - median).clip(-4 * spread, 4 * spread).mean()))
        scales.append(spread)
    return {"center": centers, "scale": scales}


def scale(values: np.ndarray, state: Mapping[str, Any]) -> np.ndarray:
    """2 asinh(z / 2) of the standard score z: nearly z up to 1, a logarithm beyond. A missing value is 0."""
    half = values - np.array(state["center"])
    with np.errstate(over="ignore"):
        half *= 0.5 / np.array(state["scale"])
        half = half.astype(np.float32).clip(-500, 500)
    np.copyto(half, 0, where=np.isnan(half))
    magnitude = np.abs(half)  # np.arcsinh takes several times as long as its formula
    magnitude += np.sqrt(half * half + 1)
    return 2 * np.copysign(np.log(magnitude, out=magnitude), half, out=magnitude)
