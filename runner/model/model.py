"""`Model` joins an nn.Module to the data's schema and the loss. `build_model` makes one from the config."""

import importlib
import itertools
import logging
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from runner.data.devices import move_to_device
from runner.data.schema import Schema, Target
from runner.errors import UsageError, first_line
from runner.imports import instantiate
from runner.model.dry_run import dry_run_mode, dummy_batch
from runner.model.encoders import FieldNetwork, encode, find_fields
from runner.model.huggingface.pretrained import base_of, is_transformers_model
from runner.model.layers import LAYERS
from runner.model.loss import MixedLoss, build_loss, output_size
from runner.model.options import ModelOptions
from runner.model.target_layout import split_output
from runner.model.user_module import ForwardAdapter, inferred_arguments
from runner.spec.builder import Builder
from runner.spec.initializers import Initialize
from runner.spec.modules import LayerSummary, count_parameters
from runner.spec.network import LayerSpec, NetworkSpec
from runner.spec.parameter_store import IN_LAYERS, ParameterStore
from runner.spec.registry import REGISTERED
from runner.task import Batch

log = logging.getLogger(__name__)


class Model:
    """`module` is what is trained. `spec` is what it was built from, or None if it is the user's own."""

    def __init__(
        self,
        module: nn.Module,
        schema: Schema,
        loss: Any,
        example: Batch | None = None,
        spec: NetworkSpec | None = None,
    ) -> None:
        self.module, self.schema, self.loss = module, schema, loss
        self.device = torch.device("cpu")
        self._example, self._spec = example, spec
        self._adapter = None if spec else ForwardAdapter(module, schema)
        self._size = None if schema.target and schema.target.is_raw else output_size(schema.target, loss)
        """The length that the output's last axis must have, or None if any output will do."""
        self.gives_probabilities = isinstance(loss, nn.BCELoss)
        """Whether the module ends in a softmax or a sigmoid, as far as `check` has found."""

    @property
    def builtin(self) -> bool:
        """Whether the forward pass and the loss run none of the user's code."""
        torch_loss = isinstance(self.loss, MixedLoss | None) or type(self.loss).__module__.startswith("torch.nn.")
        return self._spec is not None and torch_loss and not user_layers(self._spec)

    def to(self, device: torch.device | str) -> Self:
        for part in self.module, self.loss:
            if isinstance(part, nn.Module):
                part.to(device)
        return self.note_device(device)

    def note_device(self, device: torch.device | str) -> Self:
        """For a caller that has moved the module and the loss itself."""
        self.device = torch.device(device)
        if self._adapter:
            self._adapter.to(device)
        return self

    def summary(self) -> list[list[str]]:
        """A table of the layers, with a header row. A user's module is not run for it, so has no output shapes."""

        def row(path: str, module: nn.Module) -> list[str]:
            return [path, type(module).__name__, "", f"{count_parameters(module):,}"]

        if isinstance(self.module, FieldNetwork):
            layers: Any = self.module.layers
            encoders = enumerate(self.module.encoders)
            rows = [row(f"encoders.{index}", encoder) for index, encoder in encoders if count_parameters(encoder)]
            rows += [[f"layers.{item.path}", item.layer, item.shape, f"{item.parameters:,}"] for item in layers.summary]
        else:
            rows = [row(path, child) for path, child in self.module.named_children()]
        total = ["total", "", "", f"{count_parameters(self.module):,}"]
        return [["layer", "type", "output", "parameters"], *rows, total]

    def output(self, module: Any, batch: Batch) -> Any:
        """Run a batch through `module`, which is `self.module`, a wrapper of it (such as DDP) or a copy of it."""
        output = module(batch) if self._adapter is None else self._adapter(module, batch)
        if not isinstance(output, Tensor):  # Hugging Face models return an object that holds the logits.
            output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
        if self._size is None or not isinstance(output, Tensor):
            return output
        return (output[:, None] if output.ndim == 1 else output).float()

    def decode(self, output: Tensor) -> Tensor:
        """Turn an output into probabilities, or into numbers in the target's units. Call `check` first."""
        target = self.schema.target
        if target is None or target.kind == "tensor":
            return output
        if target.kind == "mixed":
            return torch.cat([self._decode(part, columns) for part, columns in split_output(target, output)], 1)
        return self._decode(target, output)

    def _decode(self, target: Target, output: Tensor) -> Tensor:
        if target.kind == "number":
            return unscale(target, output)
        if target.kind == "multilabel" or self._size == 1:
            positive = output if self.gives_probabilities else output.sigmoid()
            return positive if target.kind == "multilabel" else torch.cat([1 - positive, positive], -1)
        return output if self.gives_probabilities else output.softmax(-1)

    def use_example(self, batch: Batch) -> None:
        """Give a stored model a real batch for its checks. A dummy one has no valid graph, say."""
        self._example = batch

    def example(self) -> Batch:
        """A batch on the model's device: the one that the model was built from, or else a dummy batch."""
        return move_to_device(self._example or dummy_batch(self.schema), self.device)

    def check(self, batch: Batch | None = None) -> Any:
        """Try the module on a batch, and refuse an output that does not fit the target. Returns the output."""
        batch = batch or self.example()
        if self._adapter:
            self._adapter.check()
        try:
            with dry_run_mode(self.module, self.device):
                output = self.output(self.module, batch)
        except UsageError:
            raise
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            shapes = {input.key: ["batch", *input.shape] for input in self.schema.inputs}
            raise UsageError(
                f"model: {type(self.module).__name__} fails on a batch of {shapes} "
                f"with {type(error).__name__}: {first_line(error)}."
            ) from error
        if (target := self.schema.target) and self._size:
            self._check_shape(output, batch, target)
        if target and target.labels and isinstance(output, Tensor) and not isinstance(self.loss, nn.BCELoss):
            self.gives_probabilities = _are_probabilities(self.module, output, target)
        return output

    def _check_shape(self, output: Any, batch: Batch, target: Target) -> None:
        first = self.schema.inputs[0] if self.schema.inputs else None
        # A collate function may join the rows in any way, as it does a graph's nodes, so only the target tells their
        # number. A batch to predict has no target, and there the output's own length is trusted.
        counted = batch[first.key] if first and first.kind != "tensor" else batch.get(target.key, output)
        rows = len(counted) if isinstance(counted, Tensor) and counted.ndim else 1
        expected = (rows, *(first.shape if first and target.kind == "sequence" else ()), self._size)
        if not isinstance(output, Tensor) or output.shape != expected:
            actual = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UsageError(
                f"model: gives {actual} for {rows} rows, but {target.name!r} with {type(self.loss).__name__} needs "
                f"{list(expected)}. {self._lost_batch_axis() or self._size_advice()}"
            )

    def _lost_batch_axis(self) -> str | None:
        """Names the layer of a spec after which no output has the batch as its first axis."""
        layers: Any = self.module.layers if isinstance(self.module, FieldNetwork) else None
        if not layers or not (lost := list(itertools.takewhile(_lacks_batch_axis, reversed(layers.summary)))):
            return None
        return f"Axis 0 must be the batch, but layer {lost[-1].path} ({lost[-1].layer}) gives {lost[-1].shape}."

    def _size_advice(self) -> str:
        if is_transformers_model(base_of(self.module)):
            return (
                f"Load a classifier with num_labels={self._size}, and with ignore_mismatched_sizes=true to "
                "replace a head that it already has."
            )
        advice = "Leave the last layer's size out" if self._spec else "Take out_features in its constructor"
        return f"{advice} to have it inferred, and flatten any further axes."


def _lacks_batch_axis(layer: LayerSummary) -> bool:
    return not layer.shape.lstrip("(").startswith("[batch")


def unscale(target: Target, standardised: Tensor) -> Tensor:
    """Numbers in the target's own units."""
    return standardised * standardised.new_tensor(target.scale) + standardised.new_tensor(target.center)


def build_model(
    options: ModelOptions,
    loss_config: Any,
    schema: Schema,
    example: Batch | None,
    *,
    initialize: Initialize = True,
    store: ParameterStore = IN_LAYERS,
) -> Model:
    """The model on the CPU. Without `initialize`, a spec's initializers are skipped, since weights will be loaded."""
    for name in options.imports:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UsageError(f"model.imports: {error}. Is {name}.py in the working directory?") from error
    loss = build_loss(loss_config, schema.target)
    size = output_size(schema.target, loss)
    if options.target is None:
        spec = NetworkSpec.from_dict(options.layers, where="model.layers")
        module = _build_spec(spec, options, schema, example or dummy_batch(schema), size, initialize, store)
        return Model(module, schema, loss, example, spec)
    user_module = instantiate(options.target, "model", **inferred_arguments(schema, size, options.target))
    if not isinstance(user_module, nn.Module):
        raise UsageError(
            f"model._target_: {options.target['_target_']} gives a {type(user_module).__name__}, not an nn.Module."
        )
    return Model(user_module, schema, loss, example)


def user_layers(spec: NetworkSpec) -> list[str]:
    """The user's code that a spec names. It includes a layer that the user registered under one of our names."""
    return [name for name in spec.named_code() if name not in LAYERS or REGISTERED[name] is not LAYERS[name]]


def _build_spec(
    spec: NetworkSpec,
    options: ModelOptions,
    schema: Schema,
    example: Batch,
    size: int | None,
    initialize: Initialize,
    store: ParameterStore,
) -> FieldNetwork:
    if not schema.inputs:
        raise UsageError("model.layers: the data has no tensor for a layer to read. Bring a module: model=custom.")
    fields = find_fields(schema.inputs, options.embedding)
    first = next((item.layer for item in spec.walk() if isinstance(item, LayerSpec)), None)
    # Linear would act on each row of pixels separately, so make the flattened image the first layer's input.
    if first == "Linear" and schema.inputs[0].kind == "image":
        fields.encoders = {"features": fields.encoders["features"]} | fields.encoders
    for item in spec.walk():
        for name, kind, option in ("texts", "text column", "text"), ("images", "image", "cnn"):
            if name in item.inputs and name not in fields.encoders and all(other.name != name for other in spec.walk()):
                raise UsageError(
                    f"model: reads {name}, as model={option} does, but the data has no {kind}. Try model=mlp."
                )
        if "tabular" not in fields.encoders and len(item.inputs) > 1:  # Beside other inputs, it is optional.
            item.inputs = [name for name in item.inputs if name != "tabular"]
        if getattr(item, "layer", None) in ("Embedding", "EmbeddingBag"):  # These need a column's integer codes.
            item.inputs = [f"codes:{name}" if f"codes:{name}" in fields.encoders else name for name in item.inputs]
    with torch.no_grad():
        inputs = {name: encode(encoders, move_to_device(example, "cpu")) for name, encoders in fields.encoders.items()}
    store = IN_LAYERS if user_layers(spec) else store  # A user's layer may read its weights, or share them.
    network = Builder(inputs, fields.sizes, initialize, store).build(spec, size, "model.layers")
    module = FieldNetwork(network, {name: fields.encoders[name] for name in network.reads})
    read = {encoder.key for encoder in module.encoders}
    if initialize is True and (unread := [input.key for input in schema.inputs if input.key not in read]):
        log.warning("model.layers: no layer reads the inputs %s. The field 'features' holds them all.", unread)
    return module


def _are_probabilities(module: nn.Module, output: Tensor, target: Target) -> bool:
    """Logits may lie between 0 and 1 too, and a module may hold a Sigmoid that it does not end in."""
    has_sigmoid = isinstance(list(module.modules())[-1], nn.Sigmoid)
    if target.kind == "multilabel":
        return has_sigmoid and bool(((output >= 0) & (output <= 1)).all())
    if output.shape[-1] == 1:
        return has_sigmoid
    return bool((output >= 0).all() and ((output.sum(-1) - 1).abs() < 1e-5).all())
