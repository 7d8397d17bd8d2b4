"""How far a run has come."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Progress:
    steps: int
    """The budget, in optimizer steps."""
    steps_per_epoch: int
    step: int = 0
    """The number of steps done."""
    ended: str | None = None
    """Why training is over, once it is."""
    debug_steps: int | None = None
    """A debug run ends after these. Its budget stays, and so its schedules are those of the real run."""

    def advance(self) -> None:
        self.step += 1
        if self.step == self.steps:
            self.ended = "completed"
        elif self.debug_steps and self.step >= self.debug_steps:
            self.ended = "debug"

    @property
    def epoch(self) -> int:
        """The number of epochs done."""
        return self.step // self.steps_per_epoch

    @property
    def at_epoch_end(self) -> bool:
        return self.step % self.steps_per_epoch == 0

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "ended": self.ended}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.ended = state["step"], state["ended"]
