"""Where torch's deterministic mode falls short: operations without such a kernel, and cuDNN's recurrent dropout."""

import contextlib
import functools
import logging
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from runner.data.loader import StepBatch
from runner.state.codec import is_dense
from runner.train.undo import StepUndo

log = logging.getLogger(__name__)
T = TypeVar("T")

_NO_KERNEL = "(.*?) does not have a deterministic implementation"
_FIRST_STEPS, _MAX_SHAPES = 2, 4
"""A phase takes a snapshot before its first steps in an attempt, and before each of its first shapes of batch."""


def lacks_deterministic_kernel(error: Exception) -> bool:
    return bool(re.match(_NO_KERNEL, str(error)))


@contextlib.contextmanager
def logging_nondeterministic_ops() -> Iterator[None]:
    """Turn torch's warnings about such operations into one log line for each."""
    show_other_warning, logged = warnings.showwarning, set()

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not (op := re.match(_NO_KERNEL, str(message))):
            show_other_warning(message, *args, **kwargs)
        elif op[1] not in logged:
            logged.add(op[1])
            log.warning("%s has no deterministic kernel. The run goes on, but a rerun may differ in its bits.", op[1])

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        warnings.filterwarnings("always", _NO_KERNEL)
        yield


class DeterminismFallback:
    """Calls a function in torch's strict mode. Once that raises, it undoes the call, repeats it, and only warns.

    The strict mode comes first because, with warnings alone, CUDA's attention keeps its non-deterministic backward.
    """

    def __init__(self, step_undo: StepUndo | None = None) -> None:
        self.step_undo = step_undo or StepUndo()
        self.fell_back = False
        self._can_retry = True
        self._steps: Counter[str] = Counter()
        self._shapes: defaultdict[str, set[Hashable]] = defaultdict(set)

    def __call__(self, function: Callable[[], T], phase: str, batch: StepBatch) -> T:
        if not self.fell_back:
            undo = self.step_undo.snapshot(batch) if self._can_retry and self._needs_snapshot(phase, batch) else None
            columns = [(micro_batch, dict(micro_batch)) for micro_batch, _ in batch.micro_batches]
            torch.set_deterministic_debug_mode("error")
            try:
                return function()
            except RuntimeError as error:
                if not self._can_retry or not lacks_deterministic_kernel(error):
                    raise
                self.fell_back = True
            finally:
                torch.set_deterministic_debug_mode("warn")
            if undo:
                undo()
            else:
                log.warning(
                    "An operation without a deterministic kernel came late, so this step is run again without being "
                    "undone. It may leave a trace, such as a second draw of dropout, that a resumed run does not share."
                )
                for micro_batch, before in columns:  # A task may have popped a column.
                    micro_batch.update(before)
        return function()

    def _needs_snapshot(self, phase: str, batch: StepBatch) -> bool:
        """Whether this step is likely to run operations that none before it has."""
        shapes = self._shapes[phase]
        known = len(shapes)
        if known < _MAX_SHAPES:  # Padded batches may have a new shape at nearly every step.
            columns = (column for micro_batch, _ in batch.micro_batches for column in micro_batch.values())
            shapes.add(tuple(column.shape for column in columns if is_dense(column)))
        self._steps[phase] += 1
        return self._steps[phase] <= _FIRST_STEPS or len(shapes) > known

    @contextlib.contextmanager
    def without_retry(self) -> Iterator[None]:
        """For the capture of a CUDA graph, which would record the snapshot, and both tries."""
        self._can_retry = False
        try:
            yield
        finally:
            self._can_retry = True


def avoid_cudnn_dropout(modules: Iterable[nn.Module]) -> None:
    """Have stacked recurrent layers train without cuDNN while they have dropout.

    cuDNN draws that dropout from a state of its own, which cannot be saved. torch's kernels use torch's generator.
    """
    for module in modules:
        if isinstance(module, nn.RNNBase) and module.num_layers > 1:
            module.forward = functools.partial(_recurrent_forward, module, module.forward)


def _recurrent_forward(module: nn.RNNBase, forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not (module.training and module.dropout)
    try:
        return forward(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = enabled
