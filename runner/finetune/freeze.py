"""`init.freeze`: keeping a part of the model as it is."""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase  # The layers with running statistics have no public base class.

from runner.errors import UsageError, suggest
from runner.spec.optimizers import matches_parameter


def freeze(module: nn.Module, patterns: list[str]) -> None:
    """Freeze the parameters that match a pattern, or lie in a layer that does. Their batch statistics freeze too."""
    params = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        chosen = [param for name, param in params.items() if matches_parameter(name, pattern)]
        if not chosen:
            raise UsageError(f"init.freeze: no parameter matches {pattern!r}. {suggest(pattern, params)}")
        for param in chosen:
            param.requires_grad_(False)
    for name, layer in module.named_modules():
        if isinstance(layer, _NormBase) and any(
            matches_parameter(f"{name}.running_mean", pattern) for pattern in patterns
        ):
            layer.eval()
