"""The losses of a range test, and the rate that they suggest.

The constants are those of fastai's `lr_find`, and so is the rule: its default, `valley`, which it credits to Esri.
"""

import bisect
import itertools
import math
import statistics
from dataclasses import dataclass, field

_SMOOTHING = 0.98
_DIVERGED_AT = 4
"""The test ends when the smoothed loss is this many times its lowest value. After a steep fall, it may rise further."""
_SKIPPED_AT_END = 5


@dataclass
class LossCurve:
    rates: list[float]
    """One for each planned step. The test may end before the last."""
    losses: list[float] = field(default_factory=list)
    smoothed: list[float] = field(default_factory=list)
    control: list[float] = field(default_factory=list)
    """The losses of the same batches without training."""
    ended_by: str | None = None
    """What ended the test early."""
    _average: float = 0.0
    _lowest: float = math.inf

    @classmethod
    def between(cls, low: float, high: float, steps: int) -> "LossCurve":
        """An empty curve whose rates rise by the same factor at each step."""
        return cls([low * (high / low) ** (step / (steps - 1)) for step in range(steps)])

    @property
    def skipped(self) -> int:
        """The number of steps at the start whose average is of too few batches to count."""
        return len(self.rates) // 10

    def add(self, loss: float) -> None:
        if not math.isfinite(loss):
            self.ended_by = "the loss was no longer finite"
            return
        self._average = _SMOOTHING * self._average + (1 - _SMOOTHING) * loss
        self.losses.append(loss)
        self.smoothed.append(smoothed := self._average / (1 - _SMOOTHING ** len(self.losses)))
        if len(self.losses) > self.skipped:
            self._lowest = min(self._lowest, smoothed)
            # A ratio alone would say nothing of a loss that passes through zero.
            size = max(abs(self._lowest), self.smoothed[self.skipped] - self._lowest)
            if smoothed - self._lowest > (_DIVERGED_AT - 1) * size:
                self.ended_by = "the loss diverged"

    def suggestion(self) -> float | None:
        """The rate halfway down the longest valley, or None if the loss never fell.

        A valley is a sequence of steps, neighbours or not, each with a lower smoothed loss than the one before.
        """
        heights: list[float] = []  # For each length, the negated loss of the highest end that such a valley has.
        end = 0
        for step in range(self.skipped, len(self.losses) - _SKIPPED_AT_END):
            length = bisect.bisect_left(heights, -self.smoothed[step])
            end = step if length == len(heights) else end
            heights[length : length + 1] = [-self.smoothed[step]]
        if not heights or not self._fell():
            return None
        length = len(heights)
        # This is fastai's valley rule: a third of the way in, and then half as far again.
        return float(f"{self.rates[end - length + length // 3 + length // 6]:.2g}")

    @property
    def is_still_falling(self) -> bool:
        return not self.ended_by and self.smoothed[-1] <= self._lowest

    def _fell(self) -> bool:
        """Whether the loss got below the control's: in more steps than chance explains (a sign test), and by 0.1%.

        Batches can differ by more than a model learns, so each loss is compared with that of the same batch.
        """
        gains = [control - loss for loss, control in zip(self.losses, self.control, strict=False)]
        leads = itertools.accumulate((gain > 0) - (gain < 0) for gain in gains)
        if not any(lead > 3 * math.sqrt(steps) for steps, lead in enumerate(leads, start=1)):
            return False
        best = max(statistics.fmean(gains[at : at + self.skipped]) for at in range(0, len(gains), self.skipped))
        return best > 1e-3 * abs(statistics.fmean(self.control))
