"""Applying a run's settings to torch's process-wide state, and restoring the caller's afterwards."""

import contextlib
from collections.abc import Iterator

import torch

from runner.config import Config
from runner.errors import RunError
from runner.hazards.torch_defaults import restoring_torch_defaults
from runner.state.rng import fork_rng
from runner.train import torch_settings
from runner.train.device_errors import is_out_of_memory
from runner.user_code.snapshot import CodeSnapshot

_GRAPH_ADVICE = "If the step is a CUDA graph, run.graph=false frees the memory that it keeps. "


@contextlib.contextmanager
def isolated_torch(config: Config, device: torch.device, code: CodeSnapshot | None) -> Iterator[None]:
    """Set torch up for a run, and restore it and the generators afterwards."""
    tf32 = config.train.precision != "fp32"
    settings = torch_settings.applied(device, deterministic=config.run.deterministic, tf32=tf32)
    with settings, restoring_torch_defaults(code or CodeSnapshot()), fork_rng(device):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            is_builtin = not config.model.code and "_target_" not in config.task
            may_have_graph = device.type == "cuda" and (is_builtin if config.run.graph == "auto" else config.run.graph)
            graph = _GRAPH_ADVICE if may_have_graph else ""
            raise RunError(
                f"Out of memory on {device}. Raise train.accumulate (now {config.train.accumulate}) to work through "
                "each batch in smaller micro-batches, or lower train.batch_size. run.placement=host keeps the data "
                "off the device, and run.eval_batch_size makes validation smaller. "
                f"run.activation_checkpointing=true keeps fewer activations. {graph}If the model itself is too large, "
                f"run.parallel=fsdp under torchrun shards it over several devices. {error}"
            ) from error
