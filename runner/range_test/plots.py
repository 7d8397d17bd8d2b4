"""A range test's curve, as text and as an image."""

import math
from pathlib import Path

from runner import atomic
from runner.errors import explain_write_errors
from runner.range_test.curve import LossCurve

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_HEIGHT = 14
_MARGIN = 11


def text_plot(curve: LossCurve, width: int) -> str:
    """The smoothed loss against the rate, which has a log scale. A line of colons marks the suggestion."""
    columns, (low, high) = max(10, width - _MARGIN - 1), _loss_limits(curve)
    first, last = math.log10(curve.rates[0]), math.log10(curve.rates[max(1, len(curve.losses) - 1)])

    def column_of(rate: float) -> int:
        return round((math.log10(rate) - first) / (last - first) * (columns - 1))

    grid = [[" "] * columns for _ in range(_HEIGHT)]
    if (suggestion := curve.suggestion()) and 0 <= column_of(suggestion) < columns:
        for row in grid:
            row[column_of(suggestion)] = ":"
    for rate, loss in zip(curve.rates, curve.smoothed, strict=False):
        if low <= loss <= high:
            grid[round((high - loss) / (high - low) * (_HEIGHT - 1))][column_of(rate)] = "*"
    labels = {row: f"{high - (high - low) * row / (_HEIGHT - 1):.4g}" for row in (0, _HEIGHT // 2, _HEIGHT - 1)}
    lines = [f"{labels.get(index, ''):>{_MARGIN - 1}} |{''.join(row)}".rstrip() for index, row in enumerate(grid)]
    decades = [10.0**power for power in range(math.ceil(first), math.floor(last) + 1)]
    axis, ticks = ["-"] * columns, ""
    for rate in decades if len(decades) > 1 else (10**first, 10**last):
        text, column = f"{rate:.2g}", column_of(rate)
        start = min(_MARGIN + 1 + column - len(text) // 2, _MARGIN + 1 + columns - len(text))
        if start > len(ticks):
            axis[column], ticks = "+", ticks.ljust(start) + text
    lines += [" " * _MARGIN + "+" + "".join(axis), ticks, "learning rate".center(columns + 2 * _MARGIN).rstrip()]
    return "\n".join([f"{'loss':>{_MARGIN - 1}}", *lines])


def save_image(curve: LossCurve, path: Path) -> None:
    """This needs matplotlib. It leaves pyplot alone, and so needs no display."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, rates = figure.subplots(), curve.rates[: len(curve.losses)]
    axes.plot(rates, curve.losses, color="lightgray", label="each batch")
    axes.plot(rates, curve.smoothed, label="smoothed")
    if suggestion := curve.suggestion():
        axes.axvline(suggestion, color="tab:red", linestyle=":", label=f"suggested: {suggestion:g}")
    low, high = _loss_limits(curve)
    axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
    axes.set_ylim(min(low, *curve.losses) - (high - low) / 20, high)
    axes.legend()
    with explain_write_errors(path), atomic.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=120)


def _loss_limits(curve: LossCurve) -> tuple[float, float]:
    """A loss that explodes at the end must not flatten the rest of the curve."""
    low, start = min(curve.smoothed), max(curve.smoothed[: curve.skipped + 1])
    high = min(max(curve.smoothed), start + ((start - low) / 4 if curve.suggestion() else abs(start) / 2))
    return low, high if high > low else low + (abs(low) or 1)
