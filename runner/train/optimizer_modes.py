"""Optimizers with `train()` and `eval()`. A schedule-free one moves the weights between two points with them."""

import contextlib
from collections.abc import Iterable, Iterator

from torch.optim import Optimizer


def set_mode(optimizer: Optimizer, mode: str) -> None:
    """`mode` is train or eval. An optimizer that lacks either method is left alone."""
    if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
        getattr(optimizer, mode)()


@contextlib.contextmanager
def optimizers_in_eval(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Switching there and back rounds the weights. So only validations do it, as a resume repeats them exactly."""
    with contextlib.ExitStack() as undo:
        for optimizer in optimizers:
            set_mode(optimizer, "eval")
            undo.callback(set_mode, optimizer, "train")
        yield
