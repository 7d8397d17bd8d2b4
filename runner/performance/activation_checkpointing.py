"""`run.activation_checkpointing`: a block keeps only its inputs, and runs again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.state.rng import RandomState


def checkpoint_activations(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """The blocks are not wrapped, so the paths of their parameters stay the same."""
    for block in blocks:
        block.forward = functools.partial(_checkpointed_forward, block, block.forward)
    for module in model.modules():
        # A Hugging Face block would add its keys and values to the cache a second time.
        if getattr(config := getattr(module, "config", None), "use_cache", None) is True:
            config.use_cache = False  # type: ignore[union-attr]


def _checkpointed_forward(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = contextlib.nullcontext(), _RecomputeContext(block)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: contexts)


class _RecomputeContext:
    """Shows the second pass the buffers and the generators as the first saw them, and undoes what it changes.

    torch restores only its global generators, so BatchNorm would count the batch twice.
    """

    def __init__(self, block: nn.Module) -> None:
        self._rng = RandomState()
        self._first_rng = self._rng.state_dict()
        attributes = (value for owner in block.modules() for value in vars(owner).values())
        self._first_generators = {item: item.get_state() for item in attributes if isinstance(item, torch.Generator)}
        self._first_buffers = [
            (owner, name, buffer.clone())
            for owner in block.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.callback(self._rng.load_state_dict, self._rng.state_dict())
        self._rng.load_state_dict(self._first_rng)
        for generator, first in self._first_generators.items():
            self._undo.callback(generator.set_state, generator.get_state())
            generator.set_state(first)
        for owner, name, first in self._first_buffers:
            self._undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, first.clone())

    def __exit__(self, *_: Any) -> None:
        self._undo.close()
