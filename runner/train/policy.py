"""When to save and when to leave: steps, clocks and signals, agreed among the ranks."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runner.distributed.context import Distributed

_FIRST_SECONDS, _USUAL_SECONDS = 2.0, 60.0
_MEET_SECONDS, _MAX_STEPS_APART = 0.25, 1000


class Decision(NamedTuple):
    save: bool = False
    pause: str | None = None


_GO_ON = Decision()


@dataclass
class SaveAndStopPolicy:
    distributed: Distributed
    every_steps: int | None = None
    every_seconds: float | Literal["auto"] | None = "auto"
    pause_at: int | None = None
    deadline: float | None = None
    clock: Callable[[], float] = time.monotonic
    saving: Callable[[], bool] = lambda: False
    """Whether a save is in flight. One that the clock asks for is put off meanwhile, so a slow disk stalls nothing."""
    pause_requested: str | None = field(default=None, init=False)
    """Why this rank wants to pause."""
    signum: int | None = field(default=None, init=False)

    def begin(self, step: int) -> None:
        self._began = self._met_at = self.clock()
        self._met_step, self._meet_step = step, step + 1
        self._plan_save(self._began)

    def decide(self, step: int) -> Decision:
        """What to do after this step. All ranks get the same answer."""
        now = self.clock()
        if self.deadline is not None and now >= self.deadline:
            self.pause_requested = self.pause_requested or "max_time"
        save, pause = now >= self._save_at and not self.saving(), self.pause_requested
        if self.distributed.world_size > 1:
            save, pause = self._meet(step, now, save) if step >= self._meet_step else _GO_ON
        if step == self.pause_at:
            pause = pause or self.pause_requested or "pause_at"
        if save or pause or (self.every_steps and step % self.every_steps == 0):
            self._plan_save(now)
            return Decision(True, pause)
        return _GO_ON

    def agree_on_signal(self) -> int | None:
        self.signum = next(filter(None, self.distributed.all_gather(self.signum)), None)
        return self.signum

    def on_signal(self, signum: int) -> None:
        if self.signum is None:
            self.signum, self.pause_requested = signum, "signal"
            if signum == signal.SIGINT and self.distributed.is_rank_zero:
                with contextlib.suppress(OSError):  # Not logged: the signal may have cut into a write to stderr.
                    os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave at once.\n")

    def _plan_save(self, now: float) -> None:
        seconds = self.every_seconds
        if seconds == "auto":  # A young run saves sooner, so that a crash never costs more than half of the work.
            young = min(max(now - self._began, _FIRST_SECONDS), _USUAL_SECONDS)
            seconds = _USUAL_SECONDS if self.every_steps else young
        self._save_at = float("inf") if seconds is None else now + seconds

    def _meet(self, step: int, now: float, save: bool) -> Decision:
        """Pool the ranks' wishes. Rank 0's clock decides on saving, and on the step at which they meet again."""
        steps = step - self._met_step
        apart = int(_MEET_SECONDS * steps / max(now - self._met_at, 1e-9))
        wishes = self.distributed.all_gather(
            (save, max(1, min(apart, 2 * steps, _MAX_STEPS_APART)), self.pause_requested)
        )
        self._met_at, self._met_step, self._meet_step = now, step, step + wishes[0][1]
        return Decision(
            wishes[0][0], next((pause_requested for _, _, pause_requested in wishes if pause_requested), None)
        )
