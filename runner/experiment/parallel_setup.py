"""`run.parallel`, `run.blocks` and `run.activation_checkpointing`: choosing the strategy, and handing it the model."""

import logging

import torch
from torch import nn

from runner.config import Config, RunOptions
from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.model.blocks import find_blocks
from runner.spec.parameter_store import IN_LAYERS, ParameterStore
from runner.train.parallel import ParallelStrategy

log = logging.getLogger(__name__)


def is_sharded(run: RunOptions, distributed: Distributed) -> bool:
    """Whether FSDP shards the model. A single process trains as it does without `run.parallel=fsdp`."""
    return run.parallel == "fsdp" and distributed.world_size > 1


def build_parallel(
    config: Config, device: torch.device, distributed: Distributed
) -> tuple[ParallelStrategy, ParameterStore]:
    """The strategy, and where it wants the parameters of a spec's layers while the later layers are built."""
    if not is_sharded(config.run, distributed):
        return ParallelStrategy(distributed, device), IN_LAYERS
    if config.run.checkpoint.frozen == "once":
        raise UsageError(
            "run.checkpoint.frozen: `once` stores whole tensors, which no rank has under run.parallel=fsdp. "
            "Use run.checkpoint.frozen=always. A run that was saved with `once` resumes with that too."
        )
    from runner.fsdp.strategy import FullySharded  # torch's FSDP takes long to import.

    strategy = FullySharded(distributed, device)
    return strategy, strategy.initial_rows


def prepare_blocks(run: RunOptions, module: nn.Module, parallel: ParallelStrategy) -> dict[str, nn.Module]:
    is_needed = parallel.sharded or run.activation_checkpointing
    blocks = find_blocks(module, run.blocks) if is_needed or run.blocks != "auto" else {}
    if is_needed and not blocks and run.blocks == "auto":
        effect = "it is gathered whole for each step" if parallel.sharded else "all its activations are kept"
        log.warning("run.blocks: the model has no repeated layers, so %s. Name its large parts in this key.", effect)
    if run.activation_checkpointing:
        from runner.performance.activation_checkpointing import checkpoint_activations

        checkpoint_activations(module, blocks.values())
    return blocks
