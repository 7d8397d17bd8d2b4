"""When to save and when to pause: by steps, clocks and signals, agreed among the ranks."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runner.distributed.context import Distributed

_MIN_SAVE_SECONDS, _MAX_SAVE_SECONDS = 2.0, 60.0
_SYNC_SECONDS, _MAX_SYNC_STEPS = 0.25, 1000


class Decision(NamedTuple):
    save: bool = False
    pause_reason: str | None = None


_CONTINUE = Decision()


@dataclass
class SaveAndPausePolicy:
    """After each step, `decide` says whether to save and whether to pause. A pause always comes with a save."""

    distributed: Distributed
    every_steps: int | None
    every_seconds: float | Literal["auto"] | None
    pause_at: int | None
    deadline: float | None
    is_saving: Callable[[], bool]
    """A save that the clock asks for is put off while another is in flight, so that a slow disk stalls nothing."""
    clock: Callable[[], float] = time.monotonic
    keep_every: int | None = None
    save_steps: frozenset[int] = frozenset()
    """Further steps to save at, such as those from which another run of a sweep will branch off."""
    save_requested: bool = field(default=False, init=False)
    """Whether to save after this step. All ranks must set it together."""
    pause_requested: str | None = field(default=None, init=False)
    """Why this rank wants to pause."""
    pause_agreed: bool = field(default=False, init=False)
    """Whether all ranks have requested the pause together, so that it need not wait for their next sync."""
    signum: int | None = field(default=None, init=False)

    def start(self, step: int) -> None:
        self._started_at = self._synced_at = self.clock()
        self._synced_step, self._next_sync_step = step, step + 1
        self._plan_save(self._started_at)

    def decide(self, step: int) -> Decision:
        """What to do after this step. All ranks get the same answer."""
        now = self.clock()
        save, pause_reason = now >= self._save_at and not self.is_saving(), self.reason_to_pause(now)
        if self.distributed.world_size > 1:
            save, pause_reason = self._sync(step, now, save) if step >= self._next_sync_step else _CONTINUE
        if step == self.pause_at or self.pause_agreed:
            pause_reason = pause_reason or self.pause_requested or "pause_at"
        if save or pause_reason or self._is_due(step) or self.save_requested:
            self.save_requested = False
            self._plan_save(now)
            return Decision(True, pause_reason)
        return _CONTINUE

    def reason_to_pause(self, now: float | None = None) -> str | None:
        """Why this rank wants to pause, if it does."""
        if self.deadline is not None and (self.clock() if now is None else now) >= self.deadline:
            self.request_pause("max_time")
        return self.pause_requested

    def request_pause(self, reason: str, *, agreed: bool = False) -> None:
        self.pause_requested = self.pause_requested or reason
        self.pause_agreed |= agreed

    def continue_until(self, step: int) -> None:
        """After a pause, let the same runner train on, and pause again at this step."""
        self.pause_at, self.pause_requested, self.pause_agreed = step, None, False

    def on_signal(self, signum: int) -> None:
        if self.signum is None:
            self.signum, self.pause_requested = signum, "signal"
            if signum == signal.SIGINT and self.distributed.is_rank_zero:
                with contextlib.suppress(OSError):  # This is not logged, as the signal may have cut into another write.
                    os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave at once.\n")

    def agree_on_signal(self) -> int | None:
        """The stop signal that any rank has received."""
        self.signum = next(filter(None, self.distributed.all_gather(self.signum)), None)
        return self.signum

    def _is_due(self, step: int) -> bool:
        is_regular = self.every_steps and step % self.every_steps == 0
        is_kept = self.keep_every and step % self.keep_every == 0
        return bool(is_regular or is_kept) or step in self.save_steps

    def _plan_save(self, now: float) -> None:
        seconds = self.every_seconds
        if seconds == "auto":  # The interval grows with the attempt's age, so a crash costs at most half of its work.
            age = min(max(now - self._started_at, _MIN_SAVE_SECONDS), _MAX_SAVE_SECONDS)
            seconds = _MAX_SAVE_SECONDS if self.every_steps else age
        self._save_at = float("inf") if seconds is None else now + seconds

    def _sync(self, step: int, now: float, save: bool) -> Decision:
        """Clocks and signals differ between ranks, and a collective in every step would be slow.

        So the ranks sync about four times a second. Rank 0 decides whether to save, and at which step they sync next.
        """
        steps = step - self._synced_step
        steps_per_sync = int(_SYNC_SECONDS * steps / max(now - self._synced_at, 1e-9))
        interval = max(1, min(steps_per_sync, 2 * steps, _MAX_SYNC_STEPS))
        by_rank = self.distributed.all_gather((save, interval, self.pause_requested))
        save, interval, _ = by_rank[0]
        self._synced_at, self._synced_step, self._next_sync_step = now, step, step + interval
        return Decision(save, next((reason for _, _, reason in by_rank if reason), None))
