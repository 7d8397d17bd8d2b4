"""What a logger is, and the group of them that a run writes to."""

import contextlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.task import EncodedFigure


@dataclass(frozen=True)
class RunInfo:
    """What a tracker is told of a run, apart from its curves."""

    key: str
    """Letters and digits that stay the same across resumes and machines. A restart has others."""
    id: str
    dir: Path
    start_time: float
    params: dict[str, Any]
    """The config by dotted key, without `name`, `tags`, `notes` and `run`."""
    tags: list[str]
    notes: str | None
    status: str
    """running, paused, finished, failed or crashed."""
    reason: str | None
    step: int
    """The last one that is committed."""
    scores: dict[str, float | None]
    """The metrics in a finished run's result."""


def name_final_scores(scores: Mapping[str, float], curves: Container[str]) -> dict[str, float]:
    """They are those of the best weights, so a score that has a curve's name must not become its last point."""
    return {f"best/{name}" if name in curves else name: score for name, score in scores.items()}


class Logger:
    """The protocol of all loggers. A subclass overrides the methods that it needs, and the rest do nothing."""

    def open(self, step: int, state: Mapping[str, Any] | None, cleanup: contextlib.ExitStack) -> None:
        """Get ready to write. Discard what was logged after `state` was saved at `step`, or all if there is none."""

    def training(self) -> contextlib.AbstractContextManager[object]:
        """Entered for as long as the training loop runs."""
        return contextlib.nullcontext()

    def log_run(self, run: RunInfo) -> None:
        """For trackers: what is known of the run, before and after each stretch of its curves."""

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None: ...

    def log_history(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Begin the curves with lines of another run's metrics.jsonl, before training starts."""
        for line in lines:
            self.log_metrics(line["step"], {key: value for key, value in line.items() if key != "step"})

    def log_final_scores(self, step: int, scores: Mapping[str, float]) -> None: ...

    def log_figure(self, step: int, name: str, figure: EncodedFigure) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """How much has been written, under keys that no other logger uses."""
        return {}

    def sync(self) -> None:
        """Put what was logged on the disk before a checkpoint relies on it, or send it to a tracker.

        For a run's own loggers, the checkpoint's thread calls this.
        """

    def on_commit(self, step: int, state: Mapping[str, Any]) -> None:
        """The checkpoint that holds `state` is committed, and weights/ and result.json show it.

        The checkpoint's thread calls this, and the next save waits for it. A resume repeats it for the restored step.
        """


class OnSync(Logger):
    """It logs nothing, and calls `action` when the loggers are synced: before each checkpoint and the result."""

    def __init__(self, action: Callable[[], object]) -> None:
        self.action = action

    def sync(self) -> None:
        self.action()


class LoggerGroup(list[Logger]):
    """A run's loggers, as one source of state. On all ranks but rank 0 it is empty."""

    _restored: Mapping[str, Any] | None = None
    started = False
    """Whether the figures that callbacks logged at the run's first start are written. A resume skips its own."""
    figure_names: Sequence[str] = ()
    """The figures that were written at the latest step. A figure at the run's end must not take their names."""

    def open(self, step: int, cleanup: contextlib.ExitStack) -> None:
        """The loggers stay open until `cleanup` is closed."""
        for logger in self:
            logger.open(step, self._restored, cleanup)

    def state_dict(self) -> dict[str, Any]:
        state = {key: value for logger in self for key, value in logger.state_dict().items()}
        if self and not self.started:
            state["started"] = False
        return state | ({"figures": list(self.figure_names)} if self.figure_names else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restored = state  # Only `open` truncates files, so that a checkpoint which is refused changes nothing.
        if state:
            self.started, self.figure_names = state.get("started", True), state.get("figures", ())

    def sync(self) -> None:
        for logger in self:
            logger.sync()
