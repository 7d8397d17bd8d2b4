"""Getting a model and its task ready to train: lazy layers, the device, the memory format and the modes."""

from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm  # Users subclass it, and it has no public name.

from runner import imports
from runner.errors import UsageError
from runner.model.dry_run import dry_run_mode
from runner.model.model import Model
from runner.model.raw_flags import RawFlagsTask
from runner.model.supervised import Supervised
from runner.task import evaluation_losses

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def build_task(node: dict[str, Any], model: Model) -> Any:
    if "_target_" not in node:
        has_raw_flags = model.schema.target and model.schema.target.raw_output
        return (RawFlagsTask if has_raw_flags else Supervised)(model, node.get("metrics"))
    task = imports.bind(node, "task", 2, loss=model.loss, schema=model.schema)
    if not callable(task) and not hasattr(task, "phases"):
        raise UsageError(
            f"task._target_: {node['_target_']} is neither callable as task(model, batch), nor has phases."
        )
    return task


def find_aux_modules(model: Model, task: Any) -> nn.ModuleDict:
    """The loss and the task, if they are modules: they may have parameters and modes, as the model has."""
    return nn.ModuleDict({k: v for k, v in {"loss": model.loss, "task": task}.items() if isinstance(v, nn.Module)})


def runs_only_builtin_code(model: Model, task: Any) -> bool:
    return model.builtin and isinstance(task, Supervised)


def is_mlp(model: Model) -> bool:
    """Whether the model is a built-in one that uses each parameter just once for a row."""
    reads_sequences = any(model_input.kind in ("sequence", "text") for model_input in model.schema.inputs)
    reusing = (*_CONVOLUTIONS, nn.RNNBase, nn.MultiheadAttention)
    reuses_weights = any(isinstance(layer, reusing) for layer in model.module.modules())
    return model.builtin and not reads_sequences and not reuses_weights


def trains_batch_norm(model: Model) -> bool:
    return any(isinstance(layer, _BatchNorm) and layer.training for layer in model.module.modules())


def use_channels_last(wanted: bool | Literal["auto"], model: Model, task: Any, device: torch.device) -> bool:
    if wanted == "auto":  # A user's forward pass may call `view`, which channels-last tensors refuse.
        wanted = runs_only_builtin_code(model, task) and device.type != "mps"
    return wanted and any(isinstance(layer, nn.Conv2d) for layer in model.module.modules())


def prepare_model(model: Model, task: Any, aux_modules: nn.Module, device: torch.device, channels_last: bool) -> None:
    module = model.module
    all_modules = nn.ModuleList([module, aux_modules])
    if any(map(nn.parameter.is_lazy, (*all_modules.parameters(), *all_modules.buffers()))):
        with dry_run_mode(all_modules, model.device):  # Lazy layers learn their sizes from a first batch.
            for loss in evaluation_losses(task, module).values():
                loss(module, model.example())
        _refuse_unsized(nn.ModuleDict({"model": module, **dict(aux_modules.named_children())}))
    model.to(device)
    aux_modules.to(device)
    if channels_last:
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    # A pretrained model comes in eval mode and must leave it, but a frozen part is in eval mode on purpose.
    keep_in_eval = [layer for layer in module.modules() if not layer.training and _is_frozen(layer)]
    module.train()
    for layer in keep_in_eval:
        layer.eval()


def _refuse_unsized(modules: nn.Module) -> None:
    for name, tensor in (*modules.named_parameters(), *modules.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{name} belongs to a lazy layer that the first batch does not reach in eval mode, so it has no size. "
                "Give that layer its sizes, or remove it."
            )


def _is_frozen(module: nn.Module) -> bool:
    return {param.requires_grad for param in module.parameters()} == {False}
