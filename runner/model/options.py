"""The `model` group of the config, checked without importing torch or anything that it names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from runner.errors import UsageError
from runner.imports import named_code
from runner.typed import Count, Fraction, Rule, check

HYPERPARAMETERS: dict[str, Any] = {
    "width": Count,
    "depth": Count,
    "heads": Count,
    "dropout": Fraction,
    "batch_norm": bool,
    "activation": str,
    "embedding": Count,
}
"""The keys that the built-in models (conf/model/) have besides `layers`, and their types."""

_ModuleName = Annotated[
    str, Rule("a module's name, such as my_layers", lambda name: all(map(str.isidentifier, name.split("."))))
]


@dataclass(frozen=True)
class ModelOptions:
    """Either `target` or `layers` is set."""

    target: dict[str, Any] | None
    """The user's module: `_target_` and its arguments."""
    layers: Any
    imports: list[str]
    """The user's modules to import first, so that they can register layers."""
    code: list[str]
    """The dotted names of those modules, and of every `_target_` in the group."""
    embedding: int = 64
    """The embedding size of text columns, and of category columns that have more values than this."""

    @property
    def infers_output_size(self) -> bool:
        """Whether it is a spec that ends in a Linear without a size, as the built-in models do."""
        last = self.layers[-1] if isinstance(self.layers, list) and self.layers else None
        return isinstance(last, Mapping) and last.get("layer") == "Linear" and last.get("out_features") is None


def parse_model(raw: Any) -> ModelOptions:
    node = dict(check(dict[str, Any], raw, "model"))
    imports = check(list[_ModuleName], node.pop("imports", []), "model.imports")
    code = [*named_code(node), *imports]
    if "_target_" in node:
        check(str, node["_target_"], "model._target_")
        # A module may have an argument called `layers`, but a list of layer specs is left over from a built-in model.
        if isinstance(layers := node.get("layers"), list) and any(
            isinstance(item, Mapping) and ("layer" in item or "layers" in item) for item in layers
        ):
            raise UsageError("model: has both _target_ and a spec in layers. For your own module, choose model=custom.")
        return ModelOptions(node, None, imports, code)
    if not isinstance(node.get("layers"), list | Mapping):
        raise UsageError(
            f"model.layers: expected a list of layers, but got {node.get('layers')!r}. "
            "Give one, or name your own module with model=custom model._target_=my_module.Net."
        )
    hparams = {key: check(kind, node[key], f"model.{key}") for key, kind in HYPERPARAMETERS.items() if key in node}
    return ModelOptions(None, node["layers"], imports, code, hparams.get("embedding", ModelOptions.embedding))
