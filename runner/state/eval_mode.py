"""Running modules in evaluation mode, without disturbing training."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from runner.state.rng import fork_rng


@contextlib.contextmanager
def eval_mode(roots: Sequence[nn.Module], device: torch.device, *, call_train: bool = True) -> Iterator[None]:
    """Evaluation mode without gradients. The random generators and every submodule's mode are restored afterwards.

    Some modules override `train`, say to take out adapters that they merged for evaluation, so it is called too.
    Setting up a model passes `call_train=False`, because it calls `train` once at its end.
    """
    was_training = {module: module.training for root in roots for module in root.modules()}
    for root in roots:
        root.eval()
    try:
        with fork_rng(device), torch.no_grad():
            yield
    finally:
        for root in roots if call_train else ():
            root.train(was_training[root])
        for module, training in was_training.items():
            if module.training != training:  # Setting an attribute of a module is slow.
                module.training = training
