"""Converting pixels of any depth to one scale, and noticing images that a conversion blanks.

By default pixels are cut to 8 bits. Where that would lose the training images' content, a range is fitted for each
depth, and stored in the image column's state. All images of a depth share it, so their brightness stays comparable.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from runner.data.schema import Column

Ranges: TypeAlias = Mapping[str, Mapping[str, float]]
"""For each depth, five numbers. Pixels of `zero` and `one` are converted to 0 and 1. Most training images lie between
`low` and `high`, and span at least `contrast`."""
BYTES = "8-bit"
SAMPLE_IMAGES = 200
_SAMPLE_PIXELS = 1 << 16
_COARSE_LEVELS = 64
"""Images that would use no more of the 256 levels of 8 bits than this are not full-range."""
_MAX_SPANS = 1e6
_MATCH_TRAINING = "Give it the depth and the units of the training images."


@dataclass(frozen=True)
class Levels:
    """A summary of one image's pixel values."""

    depth: str
    step: int
    """How many values fall into one level when the image is cut to 8 bits."""
    low: float
    """`low`, `median` and `high` describe the detail: they leave out hot pixels, fill values and saturated areas."""
    median: float
    high: float
    floor: float
    """`floor` and `ceiling` leave out only hot pixels."""
    ceiling: float
    is_clipped: bool
    """Whether some pixels lie outside the scale that is cut to 8 bits."""
    is_exact: bool
    """Whether 8 bits hold the image without loss."""
    has_bright_object: bool
    """Whether something larger than a hot pixel, such as a star, makes it a full-range 16-bit image."""

    @classmethod
    def of(cls, pixels: np.ndarray) -> Self:
        values = _sorted_sample(pixels)
        least, greatest = values[0], values[-1]
        # A fill value or a saturated area, of whatever size, is the image's least or greatest value.
        inner = values[(least < values) & (values < greatest)]
        inner = inner if len(inner) else values
        trimmed = _trimmed_bounds(values)
        low, high = next((ends for ends in (_trimmed_bounds(inner), trimmed) if ends[0] < ends[1]), (least, greatest))
        step = 256 if pixels.dtype.kind in "iu" and pixels.itemsize > 1 else 1
        is_clipped = bool(least < 0 or greatest >= 256 * step)
        # 8-bit pixels are widened to 16 bits by a factor of 256 or 257.
        is_exact = not is_clipped and any(not (values % unit).any() for unit in ((256, 257) if step > 1 else (1,)))
        has_object = step > 1 and not is_clipped and _has_patch_between(pixels, low + _COARSE_LEVELS * step, greatest)
        median, floor, ceiling = inner[len(inner) // 2], min(low, trimmed[0]), max(high, trimmed[1])
        return cls(depth_of(pixels), step, low, median, high, floor, ceiling, is_clipped, is_exact, has_object)


def depth_of(pixels: np.ndarray) -> str:
    return BYTES if pixels.dtype in (np.uint8, np.bool_) else "float" if pixels.dtype.kind == "f" else "integer"


def fits_eight_bits(images: Sequence[Levels]) -> bool:
    """Whether cutting these images to 8 bits keeps their content."""
    lossy = (image for image in images if image.depth != BYTES and not image.is_exact)
    return all(map(_are_full_range, _by_depth(lossy).values()))


def _are_full_range(images: Sequence[Levels]) -> bool:
    if any(image.is_clipped for image in images):
        return False
    if np.mean([image.has_bright_object for image in images]) >= 0.75:
        return True
    low, high = _shared_bounds([(image.floor / image.step, image.ceiling / image.step) for image in images])
    flattened = np.mean([0 < image.high - image.low <= image.step for image in images])
    return bool(high - low > _COARSE_LEVELS and flattened <= 0.25)


def note_flat_areas(images: Sequence[Levels]) -> list[str]:
    """A note if these images are full-range only by a flat area, which may be an object or a fill value."""
    coarse = [
        image
        for image in images
        if not image.is_exact and not image.has_bright_object
        if 0 < image.high - image.low <= 32 * image.step and image.ceiling - image.floor > _COARSE_LEVELS * image.step
    ]
    if len(coarse) <= len(images) / 10:
        return []
    return [
        f"Images are cut to 8 bits, since large areas of one value make them full-range. The rest of them, "
        f"{describe_ranges(_fit_ranges(coarse))}, becomes coarse. If those areas hold a fill value, replace it by one "
        "in that range."
    ]


def choose_ranges(images: Iterable[Levels], is_needed: bool, inherited: Column | None) -> Ranges | None:
    """The inherited ranges if they suit the training images, or else new ones if any are needed.

    `images` is read only if that is necessary to decide.
    """
    if inherited and (old := stored_ranges(inherited.state)):
        images = list(images)
        if sum(bool(find_problem(image, inherited.state)) for image in images) <= len(images) / 10:
            return old
    return _fit_ranges(images) if is_needed else None


def _fit_ranges(images: Iterable[Levels]) -> Ranges:
    return {depth: _fit_range(group) for depth, group in _by_depth(images).items()}


def _fit_range(images: Sequence[Levels]) -> dict[str, float]:
    low, high = _shared_bounds([(image.low, image.high) for image in images])
    high = high if high > low else low + (abs(low) or 1)
    contrasts = [image.high - image.low for image in images]
    contrast, faint, strong = np.quantile(contrasts, [0.1, 0.25, 0.9], method="lower").tolist()
    zero, one = low, high
    if 0 < 8 * faint < strong:
        # Some 16-bit files may hold 8-bit counts while others are full-range. The linear part is then fitted to the
        # faint images, and the logarithm keeps the strong ones.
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
            "If most of those are like it, train anew with run.resume=restart, which fits a conversion."
        )
    return None


def first_problem(images: Iterable[np.ndarray], state: Mapping[str, Any]) -> str | None:
    return next(filter(None, (find_problem(Levels.of(image), state) for image in images)), None)


def array_needs_ranges(images: np.ndarray) -> bool:
    """Whether standardizing an array of images as float32, a channel at a time, would hide their content."""
    if depth_of(images) == BYTES:
        return False
    values = images.astype(np.float64)
    # Saturated pixels and fill values such as -9999 are large, and are the least or the greatest value.
    content = values[~np.isin(values, [end for end in (values.min(), values.max()) if abs(end) >= 999])]
    if not len(content) or not (width := float(content.max()) - float(content.min())):
        return False
    if not 1e-30 < width < 1e30:
        return True
    with np.errstate(over="ignore", invalid="ignore"):
        is_swamped = not values.std(axis=(0, 2, 3)).max() < 20 * content.std()
    is_rounded_away = not np.can_cast(images.dtype, np.float32) and content.std() < abs(content.mean()) / 2**18
    return bool(is_swamped or is_rounded_away)


def find_array_problem(images: np.ndarray, state: Mapping[str, Any]) -> str | None:
    """As `find_problem`, for a sample of an array's images. Those are never cut to 8 bits, but may have other units."""
    if stored_ranges(state):
        return first_problem(images, state)
    values, mean, std = images.astype(np.float64), np.mean(state["mean"]), max(state["std"])
    rms, training_rms = np.sqrt(np.mean(values**2)), np.hypot(mean, std)
    # A dark 8-bit image is nothing unusual for a model of 8-bit images.
    is_faint = 0 < rms < training_rms / 10 and (depth_of(images) != BYTES or training_rms > 255)
    if is_faint or abs(values.mean() - mean) > 20 * std:
        holds = f"holds pixels from {values.min():.6g} to {values.max():.6g}"
        return f"{holds}, but the model is made for a mean of {mean:.6g} and a std of {std:.6g}. {_MATCH_TRAINING}"
    return None


def _is_blanked(image: Levels, mean: float, std: float) -> bool:
    """Whether cutting to 8 bits leaves little of an image. `mean` and `std` are those of the training pixels."""
    if image.is_exact or image.has_bright_object:
        return False
    floor, ceiling = image.floor / image.step, image.ceiling / image.step
    if floor == ceiling:  # An image of one value has only its brightness to lose.
        return not 1 <= floor < 256 or std <= 1
    kept_levels = np.ptp(np.clip([floor, ceiling], 0, 256))
    is_far_darker = ceiling <= 16 and mean + 2 * std > 64  # This is how a 12-bit image looks among 8-bit ones.
    return bool(kept_levels <= max(1, (ceiling - floor) / 2) or is_far_darker)


def _range_for(depth: str, ranges: Ranges) -> Mapping[str, float]:
    """A depth that training did not have is taken to be in the same units as one that it had."""
    return ranges.get(depth) or ranges.get("integer") or ranges.get("float") or ranges[BYTES]


def _by_depth(images: Iterable[Levels]) -> dict[str, list[Levels]]:
    groups: dict[str, list[Levels]] = {}
    for image in images:
        groups.setdefault(image.depth, []).append(image)
    return dict(sorted(groups.items()))


def _sorted_sample(pixels: np.ndarray) -> np.ndarray:
    """The finite values, as float64. Those of a large image are thinned out, but its two extremes are kept."""
    values = pixels[np.isfinite(pixels)]
    if len(values) > _SAMPLE_PIXELS:
        spaced = np.linspace(0, len(values) - 1, _SAMPLE_PIXELS).astype(int)
        values = np.append(values[spaced], [values.min(), values.max()])
    return np.sort(values).astype(np.float64) if len(values) else np.zeros(1)


def _has_patch_between(pixels: np.ndarray, low: float, high: float) -> bool:
    """Whether the darkest of some pixel and its neighbours to the right and below is between these values."""
    plane = pixels.max(axis=int(np.argmin(pixels.shape))) if pixels.ndim == 3 else np.atleast_2d(pixels)
    darkest = np.minimum(plane[:-1, :-1], np.minimum(plane[:-1, 1:], plane[1:, :-1]))
    return bool(((low < darkest) & (darkest < high)).any())


def _trimmed_bounds(ordered: np.ndarray) -> tuple[float, float]:
    """The ends of sorted values without the outer 2% on each side."""
    skip = min(-(-len(ordered) // 50), (len(ordered) - 1) // 2)
    return float(ordered[skip]), float(ordered[-1 - skip])


def _shared_bounds(bounds: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Bounds that hold those of most images, so that a few unusual ones do not decide them."""
    lows, highs = np.array(bounds).T
    low, high = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    return (float(low), float(high)) if low < high else (float(lows.min()), float(highs.max()))
