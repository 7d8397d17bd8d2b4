"""Converting pixels of any depth to one scale, and noticing images that a conversion blanks.

By default pixels are cut to 8 bits. Where that would lose the training images' content, a range is fitted for each
depth, and stored in the image column's state. All images of a depth share it, so their brightness stays comparable.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

Ranges: TypeAlias = Mapping[str, Mapping[str, float]]
"""By depth: the values that become `zero` and `one`. Most training images lie between `low` and `high`, and span at
least `contrast`."""
BYTES = "8-bit"
SAMPLE_IMAGES = 200
_MAX_SPANS = 1e6
_MATCH_TRAINING = "Give it the depth and the units of the training images."


@dataclass(frozen=True)
class Levels:
    """The values that one image holds."""

    depth: str
    step: int
    """The width of one 8-bit level when the image is cut to 8 bits."""
    low: float
    median: float
    high: float
    """These describe the detail. They leave out hot pixels, and a fill value or a saturated area of any size."""
    floor: float
    ceiling: float
    """These two take in large areas of one value too."""
    is_clipped: bool
    is_exact: bool
    """Whether 8 bits hold the image without loss."""

    @classmethod
    def of(cls, pixels: np.ndarray) -> Self:
        values = np.sort(pixels[np.isfinite(pixels)]).astype(np.float64)
        values = values if len(values) else np.zeros(1)
        inner = values[(values[0] < values) & (values < values[-1])]
        inner = inner if len(inner) else values
        bounds = [_trimmed_bounds(inner), _trimmed_bounds(values), (values[0], values[-1])]
        low, high = next((pair for pair in bounds if pair[0] < pair[1]), bounds[-1])
        step = 256 if pixels.dtype.kind in "iu" and pixels.itemsize > 1 else 1
        is_clipped = values[0] < 0 or values[-1] >= 256 * step
        # 8-bit pixels are widened to 16 bits by a factor of 256 or 257.
        is_exact = not is_clipped and any(not (values % unit).any() for unit in {step, step + (step > 1)})
        floor, ceiling = min(low, bounds[1][0]), max(high, bounds[1][1])
        return cls(
            depth_of(pixels), step, low, inner[len(inner) // 2], high, floor, ceiling, bool(is_clipped), is_exact
        )


def depth_of(pixels: np.ndarray) -> str:
    return BYTES if pixels.dtype in (np.uint8, np.bool_) else "float" if pixels.dtype.kind == "f" else "integer"


def fits_eight_bits(images: Sequence[Levels]) -> bool:
    """Whether cutting these images to 8 bits keeps their content."""
    for group in _by_depth(image for image in images if image.depth != BYTES and not image.is_exact).values():
        low, high = _shared_bounds([(image.floor / image.step, image.ceiling / image.step) for image in group])
        flattened = sum(0 < image.high - image.low <= image.step for image in group)
        if high - low <= 64 or flattened > len(group) / 4 or any(image.is_clipped for image in group):
            return False
    return True


def fit_ranges(images: Iterable[Levels]) -> Ranges:
    return {depth: _fit_range(group) for depth, group in _by_depth(images).items()}


def _fit_range(images: Sequence[Levels]) -> dict[str, float]:
    low, high = _shared_bounds([(image.low, image.high) for image in images])
    high = high if high > low else low + (abs(low) or 1)
    contrasts = [image.high - image.low for image in images]
    contrast, faint, strong = np.quantile(contrasts, [0.1, 0.25, 0.9], method="lower").tolist()
    zero, one = low, high
    if 0 < 8 * faint < strong:
        # As when 16-bit files hold counts of 8 bits and of 16. The logarithm then serves the stronger images.
        zero, one = _shared_bounds([(image.low, image.high) for image in images if image.high - image.low <= 2 * faint])
        one = max(one, zero + 10 * (high - low) / _MAX_SPANS)
    return {"zero": zero, "one": one, "low": low, "high": high, "contrast": contrast}


def describe_ranges(ranges: Ranges) -> str:
    return ", ".join(
        f"{depth} pixels from {span['low']:{style}} to {span['high']:{style}}"
        for depth, span in ranges.items()
        for style in [".7g" if depth == "float" else ".0f"]
    )


def scale_pixels(pixels: np.ndarray, ranges: Ranges) -> np.ndarray:
    """As float32: linear from 0 to 1, and logarithmic beyond. NaN and -inf count as `low`, and inf as `high`."""
    span = _range_for(depth_of(pixels), ranges)
    values = np.nan_to_num(pixels.astype(np.float64), nan=span["low"], neginf=span["low"], posinf=span["high"])
    with np.errstate(over="ignore"):
        values = (values - span["zero"]) / (span["one"] - span["zero"])
    inside = values.clip(0, 1)
    return (inside + np.arcsinh(2 * (values - inside).clip(-_MAX_SPANS, _MAX_SPANS)) / 2).astype(np.float32)


def stored_ranges(state: Mapping[str, Any]) -> Ranges | None:
    ranges: Ranges | None = state.get("conversion", {}).get("ranges")
    return ranges


def find_problem(image: Levels, state: Mapping[str, Any]) -> str | None:
    """How the conversion in a column's state loses this image's content, as sentences that follow the image's name."""
    holds = f"holds {describe_ranges({image.depth: vars(image)})}"
    if ranges := stored_ranges(state):
        span = _range_for(image.depth, ranges)
        position = (image.median - span["low"]) / (span["high"] - span["low"])
        is_faint = 0 < image.high - image.low < span["contrast"] / 10
        if is_faint or not -2 <= position <= 3 or (image.depth == BYTES and BYTES not in ranges):
            return f"{holds}, but the model is made for {describe_ranges(ranges)}. {_MATCH_TRAINING}"
    elif _is_blanked(image, max(state["mean"]), max(state["std"])):
        return (
            f"{holds}, and is nearly blank once this model has cut them to 8 bits. {_MATCH_TRAINING} "
            "If it has them, train anew with run.resume=restart, which fits a conversion."
        )
    return None


def first_problem(images: Iterable[np.ndarray], state: Mapping[str, Any]) -> str | None:
    return next(filter(None, (find_problem(Levels.of(image), state) for image in images)), None)


def suits(images: Sequence[Levels], state: Mapping[str, Any]) -> bool:
    return sum(bool(find_problem(image, state)) for image in images) <= len(images) / 10


def fit_array_ranges(images: np.ndarray) -> Ranges | None:
    """Arrays are only standardized, as float32. They need ranges if extreme values or rounding would hide the rest."""
    if depth_of(images) == BYTES:
        return None
    levels = [Levels.of(image) for image in images]
    [span] = (ranges := fit_ranges(levels)).values()
    floor, ceiling = _shared_bounds([(image.floor, image.ceiling) for image in levels])
    width = span["high"] - span["low"]
    with np.errstate(over="ignore"):
        std = images.std(dtype=np.float64)
    is_swamped = 0 < ceiling - floor < std / 8 or width < std / 1000
    return ranges if is_swamped or width < abs(span["low"]) / 2**16 or not 1e-30 < width < 1e30 else None


def find_array_problem(images: np.ndarray, state: Mapping[str, Any]) -> str | None:
    """`find_problem` for a sample of an array's images, which are not cut to 8 bits."""
    if stored_ranges(state):
        return first_problem(images, state)
    values, mean, std = images.astype(np.float64), np.mean(state["mean"]), max(state["std"])
    size, usual = np.sqrt(np.mean(values**2)), np.hypot(mean, std)
    # A dark 8-bit image is nothing unusual for a model of 8-bit images.
    is_faint = 0 < size < usual / 10 and (depth_of(images) != BYTES or usual > 255)
    if is_faint or abs(values.mean() - mean) > 20 * std:
        holds = f"holds pixels from {values.min():.6g} to {values.max():.6g}"
        return f"{holds}, but the model is made for a mean of {mean:.6g} and a std of {std:.6g}. {_MATCH_TRAINING}"
    return None


def _is_blanked(image: Levels, mean: float, std: float) -> bool:
    """Whether cutting to 8 bits leaves little of an image. `mean` and `std` are those of the training pixels."""
    floor, ceiling = image.floor / image.step, image.ceiling / image.step
    kept = np.ptp(np.clip([floor, ceiling], 0, 256))
    if floor == ceiling:  # An image of one value has only its brightness to lose.
        return not image.is_exact and (not 1 <= floor < 256 or std <= 1)
    return not image.is_exact and bool(kept <= max(1, (ceiling - floor) / 2) or ceiling <= 16 < mean / 2)


def _range_for(depth: str, ranges: Ranges) -> Mapping[str, float]:
    """A depth that training did not have is taken to be in the same units as one that it had."""
    return ranges.get(depth) or ranges.get("integer") or ranges.get("float") or ranges[BYTES]


def _by_depth(images: Iterable[Levels]) -> dict[str, list[Levels]]:
    groups: dict[str, list[Levels]] = {}
    for image in images:
        groups.setdefault(image.depth, []).append(image)
    return dict(sorted(groups.items()))


def _trimmed_bounds(ordered: np.ndarray) -> tuple[float, float]:
    """The ends of sorted values without the outer 2% on each side."""
    skip = min(-(-len(ordered) // 50), (len(ordered) - 1) // 2)
    return float(ordered[skip]), float(ordered[-1 - skip])


def _shared_bounds(bounds: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Bounds that hold those of most images, so that a few unusual ones do not decide them."""
    lows, highs = np.array(bounds).T
    low, high = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    return (float(low), float(high)) if low < high else (float(lows.min()), float(highs.max()))
