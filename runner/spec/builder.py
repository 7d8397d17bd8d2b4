"""Builds a spec layer by layer, and runs example rows through each to learn the next one's input size."""

import dataclasses
import inspect
import itertools
import logging
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner import imports
from runner.errors import UsageError, first_line, suggest
from runner.spec import initializers, shapes
from runner.spec.arguments import convert_arguments
from runner.spec.modules import PREVIOUS, Block, LayerSummary, Network, Wire, count_parameters
from runner.spec.network import LayerSpec, NetworkSpec
from runner.spec.operations import Concat, concatenate
from runner.spec.parameter_store import IN_LAYERS, ParameterStore
from runner.spec.pitfalls import argument_pitfalls, layer_pitfalls
from runner.spec.registry import BUILTIN, constructor, find_layer

log = logging.getLogger(__name__)

Items = Sequence[tuple[str, LayerSpec | NetworkSpec]]
"""A block's items, each with its config key."""


@dataclass(eq=False)
class Value:
    """A field, or a layer's output."""

    label: str
    example: Any = None
    codes: int | None = None
    """The vocabulary size, if it holds token ids or category codes. An Embedding infers its size from this."""
    field: str | None = None
    wire: Wire | None = None
    code_fields: tuple[str, ...] = ()
    """The fields that those codes come from."""


class Builder:
    """Builds one network. Without example inputs it runs nothing, and infers nothing."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        codes: Mapping[str, int],
        initialize: initializers.Initialize,
        store: ParameterStore = IN_LAYERS,
    ) -> None:
        self.codes, self.initialize, self.store = codes, initialize, store
        self.rows = len(next(iter(inputs.values()))) if inputs else None
        self.fields = {name: self.field_value(name, example.detach().cpu()) for name, example in inputs.items()}
        self.first = next(iter(self.fields.values()), self.field_value("input"))
        self.network = Network()
        self.reads: dict[str, int] = {}  # The slot of each field that the network reads.
        self.slots = itertools.count(1)
        self.head: LayerSpec | None = None  # The last layer with an output size, which gets `out_features`.
        self.out_features: int | None = None
        self.pending_inits: list[tuple[nn.Module, dict[str, Any], str]] = []
        self.unread: dict[Value, str] = {}  # The outputs that no layer has read so far, each with its config key.
        self.left_out: set[str] = set()  # The names of the items whose `when` is false.
        self.warnings: list[str] = []

    def build(self, spec: NetworkSpec, out_features: int | None, where: str) -> Network:
        spec.check_size(where)
        if any(item.optimizer not in (None, spec.optimizer) for item in spec.walk()):
            log.warning("%s: a layer's optimizer has no effect. optimizer.groups sets learning rates by layer.", where)
        network = self.network
        if spec.inputs or spec.residual or spec.repeat is not None or not spec.when:
            items: Items = [(where, spec)]
        else:
            items = _items(spec, where)
            self.pending_inits.append((network, spec.initializer, where))
        self.head, self.out_features = next(_head_candidates(items), None), out_features
        output = self.add_items(network, items, self.first, ChainMap(), "")
        if out_features is not None and isinstance(output.example, tuple):
            raise UsageError(f"{where} must end in one tensor, but {self.describe([output])}. {_TUPLE_HINT}")
        network.reads, network._slots = tuple(self.reads), tuple(self.reads.values())
        if any(isinstance(module, Block) and (module._wires or module._residual) for module in network.modules()):
            # An activation that works in place would overwrite a tensor that a later layer still reads.
            for module, _, _ in self.pending_inits:
                if type(module).__name__ in BUILTIN and hasattr(module, "inplace"):
                    vars(module)["inplace"] = False
        # Blocks come before their layers in this list, so a layer's own initializer overrides its block's.
        for module, initializer, at in self.pending_inits:
            self.apply_initializer(module, initializer, at, self.store)
        for at in self.unread.values():
            self.warnings.append(f"{at}: no later layer reads its output. Check the `inputs` of the layers after it.")
        for warning in dict.fromkeys(self.warnings) if self.initialize is True else ():
            log.warning("%s", warning)
        return network

    def apply_initializer(self, module: nn.Module, initializer: dict[str, Any], at: str, store: ParameterStore) -> None:
        if self.initialize:
            only_draws = self.initialize == "draws"
            initializers.initialize(module, initializer, f"{at}.initializer", store, only_draws=only_draws)

    def add_items(self, block: Block, items: Items, previous: Value, outer: ChainMap[str, Value], prefix: str) -> Value:
        """Add the items to a block, and return the last one's output."""
        scope, wires = outer.new_child(), []
        for position, (where, item) in enumerate(items):
            if not item.when:
                self.left_out |= {item.name} if item.name else set()
                continue
            name = item.name or str(position)
            path = prefix + name
            if hasattr(block, name):
                is_layer = isinstance(getattr(block, name), nn.Module)
                owner = "an earlier layer" if is_layer else "an attribute of every network"
                raise UsageError(f"{where}.name: {name!r} is the name of {owner}. Choose another.")
            values = [self.find_input(source, scope, where) for source in item.inputs] or [previous]
            wire = Wire(tuple(PREVIOUS if value is previous else self.slot(value) for value in values))
            if isinstance(item, NetworkSpec):
                module, output = self.build_block(item, self.join(values, wire, None, where), scope, where, path)
                wire.nested = bool(module._wires)
                block.add_module(name, module)
            else:
                layer, output = self.build_layer(item, values, wire, where, path)
                block.add_module(name, layer)
            previous = dataclasses.replace(output, field=None, wire=wire)
            if item.builtin:  # The user's own layer may be there for a side effect.
                self.unread[previous] = where
            if item.name:
                scope[item.name] = previous
            wires.append(wire)
        if any(wire != Wire() for wire in wires):
            block._wires = wires
        self.mark_read(previous)  # A block without layers passes on its input, which may be a field.
        return previous

    def build_block(
        self, spec: NetworkSpec, value: Value, scope: ChainMap[str, Value], where: str, path: str
    ) -> tuple[Block, Value]:
        block = Block(spec.residual and spec.repeat is None)
        if spec.repeat is not None:
            once = NetworkSpec(spec.layers, residual=spec.residual, initializer=spec.initializer)
            return block, self.add_items(block, [(where, once)] * spec.repeat, value, scope, f"{path}.")
        self.pending_inits.append((block, spec.initializer, where))
        output = self.add_items(block, _items(spec, f"{where}.layers"), value, scope, f"{path}.")
        if spec.residual:
            self.mark_read(value)
            start, end = (getattr(side.example, "shape", None) for side in (value, output))
            if self.rows is not None and (start != end or start is None):
                raise UsageError(
                    f"{where} is residual, so it must end in the shape that it starts with, "
                    f"but {self.describe([value, output])}."
                )
        return block, output

    def build_layer(
        self, spec: LayerSpec, values: list[Value], wire: Wire, where: str, path: str
    ) -> tuple[nn.Module, Value]:
        factory, at = _factory(spec, where), f"{where} ({spec.layer})"
        for value in values:
            self.mark_read(value)
        if factory is nn.MultiheadAttention and len(values) < 3:  # Repeat the last input as keys and values.
            wire.sources += wire.sources[-1:] * (3 - len(values))
            values = values + values[-1:] * (3 - len(values))
        min_inputs, max_inputs = _arity(factory, spec.layer in BUILTIN)
        if max_inputs == 1:
            values = [self.join(values, wire, shapes.join_axis(_declared(spec, where)), at)]
        elif not min_inputs <= len(values) <= max_inputs:
            raise UsageError(f"{at} takes {min_inputs} inputs, but is given {len(values)}. Name them under inputs.")
        examples = [value.example for value in values]
        if self.rows is not None and spec.layer in BUILTIN and spec.layer not in ("Index", "Identity"):
            if any(isinstance(example, tuple) for example in examples):
                raise UsageError(f"{at} takes a tensor, but {self.describe(values)}. {_TUPLE_HINT}")
            if (axes := shapes.expected_axes(factory)) and getattr(examples[0], "ndim", None) != len(axes):
                advice = "Reshape, Unsqueeze or Embedding can add an axis."
                raise UsageError(f"{at} takes [{', '.join(axes)}], but {self.describe(values[:1])}. {advice}")
        module = self.construct(spec, values, where)
        self.pending_inits.append((module, spec.initializer, where))
        output = Value(f"layer {path}")
        if self.rows is not None:
            try:
                output.example = _dry_run(module, examples)
            except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
                inferred = shapes.input_sizes(_declared(spec, where), examples)
                problem = shapes.mismatch(spec.arguments, inferred, self.describe(values))
                problem = problem or f"fails when {self.describe(values)}: {first_line(error)}."
                raise UsageError(f"{at} {problem}") from error
        if not isinstance(output.example, Tensor) or not output.example.is_floating_point():
            sources = values if factory is Concat else values[:1]
            output.codes, output.code_fields = _joint_codes(sources)
        self.warnings += [f"{at} {found}" for found in layer_pitfalls(module, examples[0], values[0].code_fields)]
        shape = "" if self.rows is None else shapes.describe(output.example, self.rows)
        self.network.summary.append(LayerSummary(path, type(module).__name__, shape, count_parameters(module)))
        self.store.take(module)
        return module, output

    def construct(self, spec: LayerSpec, values: list[Value], where: str) -> nn.Module:
        factory, declared = _factory(spec, where), _declared(spec, where)
        inferred: dict[str, int | None] = {"num_embeddings": values[0].codes}
        inferred |= shapes.input_sizes(declared, [value.example for value in values])
        inferred |= dict.fromkeys(shapes.OUTPUT_SIZES, self.out_features if spec is self.head else None)
        arguments = {key: value for key, value in spec.settings.items() if getattr(value, "when", True)}
        if (arguments.get("num_embeddings") or float("inf")) < (values[0].codes or 0):
            raise UsageError(
                f"{where}.num_embeddings: is {arguments['num_embeddings']}, but {values[0].label} has "
                f"{values[0].codes} codes. Leave it out to have it inferred."
            )
        for key in shapes.INFERRED:
            if key not in declared or arguments.get(key) is not None:
                continue
            if inferred.get(key) is not None:
                arguments[key] = inferred[key]
            elif declared[key].default is inspect.Parameter.empty:
                why = f", as {values[0].label} holds no token ids or codes" if key == "num_embeddings" else ""
                raise UsageError(f"{where}.{key}: {spec.layer} needs this argument: it cannot be inferred here{why}.")
        imports.check_arguments(_constructor(spec, where), arguments, where)
        nested = {key: value for key, value in arguments.items() if isinstance(value, LayerSpec | NetworkSpec)}
        arguments = {key: value for key, value in arguments.items() if key not in nested}
        self.warnings += argument_pitfalls(arguments, where)
        if spec.layer in BUILTIN:
            _refuse_bare_layer_names(arguments, declared, where)
            arguments = convert_arguments(constructor(spec.layer), arguments, where)
        arguments = imports.instantiate(arguments, where)
        arguments |= {key: self.build_argument(part, values, f"{where}.{key}") for key, part in nested.items()}
        try:
            module = factory(**arguments)
        except (RuntimeError, ValueError, TypeError, AssertionError, ArithmeticError) as error:
            raise UsageError(f"{where} ({spec.layer}) cannot be built: {first_line(error)}.") from error
        if not isinstance(module, nn.Module):
            raise UsageError(f"{where}: {spec.layer} must make a torch.nn.Module, but made a {type(module).__name__}.")
        return module

    def build_argument(self, spec: LayerSpec | NetworkSpec, values: list[Value], where: str) -> nn.Module:
        """Build a layer that is another layer's argument. It is initialized now, because its owner may copy it."""
        if isinstance(spec, NetworkSpec):
            inputs = {} if self.rows is None else {"input": values[0].example}
            return spec.build(inputs, initialize=self.initialize, where=f"{where}.layers")
        module = self.construct(spec, values, where)
        self.apply_initializer(module, spec.initializer, where, IN_LAYERS)
        return module

    def join(self, values: list[Value], wire: Wire, axis: int | None, where: str) -> Value:
        """Concatenate the inputs of a layer that takes only one, and record that in its wire."""
        if len(values) == 1:
            return values[0]
        for value in values:
            self.mark_read(value)
        wire.join, wire.axis = True, axis
        joined = Value("joining its inputs")
        joined.codes, joined.code_fields = _joint_codes(values)
        try:
            joined.example = None if self.rows is None else concatenate([value.example for value in values], axis)
        except (RuntimeError, IndexError, AttributeError) as error:
            raise UsageError(f"{where} cannot join its inputs: {self.describe(values)}.") from error
        return joined

    def field_value(self, name: str, example: Tensor | None = None) -> Value:
        return Value(f"field {name!r}", example, self.codes.get(name), name, code_fields=(name,))

    def find_input(self, name: str, scope: Mapping[str, Value], where: str) -> Value:
        if found := scope.get(name) or self.fields.get(name):
            return found
        if self.rows is None:
            return self.field_value(name)
        if name in self.left_out:
            raise UsageError(f"{where}.inputs: {name!r} is left out, because its `when` is false. Read another layer.")
        hint = suggest(name, [*self.fields, *scope])
        raise UsageError(f"{where}.inputs: there is no field or earlier layer {name!r}. {hint}")

    def mark_read(self, value: Value) -> None:
        """Record that the network reads the value. A field also gets a slot."""
        self.unread.pop(value, None)
        if value.field is not None and value.field not in self.reads:
            self.reads[value.field] = 0 if value.field == self.first.field else next(self.slots)

    def slot(self, value: Value) -> int:
        """Where a field or a named layer's output is kept during a forward pass."""
        if value.wire is None:
            self.mark_read(value)
            return self.reads[str(value.field)]
        if value.wire.output_slot is None:
            value.wire.output_slot = next(self.slots)
        return value.wire.output_slot

    def describe(self, values: list[Value]) -> str:
        parts = (f"{value.label} gives {shapes.describe(value.example, self.rows)}" for value in dict.fromkeys(values))
        return " and ".join(parts)


_TUPLE_HINT = "Take an item of the tuple with {layer: Index, index: 0}."


def _items(spec: NetworkSpec, where: str) -> Items:
    return [(f"{where}[{index}]", item) for index, item in enumerate(spec.layers)]


def _joint_codes(values: Sequence[Value]) -> tuple[int | None, tuple[str, ...]]:
    """The `codes` and the `code_fields` of these values side by side."""
    fields = tuple(field for value in values for field in value.code_fields)
    return max(value.codes or 0 for value in values) or None, fields


def _refuse_bare_layer_names(
    arguments: Mapping[str, Any], declared: Mapping[str, inspect.Parameter], where: str
) -> None:
    for key, value in arguments.items():
        takes_layer = key in declared and re.search("Module|Layer|Callable", str(declared[key].annotation))
        if takes_layer and isinstance(value, str) and value in BUILTIN:
            raise UsageError(f"{where}.{key}: {value!r} is only text here. For the layer, write {{layer: {value}}}.")


def _head_candidates(items: Items) -> Iterator[LayerSpec]:
    for where, item in reversed(items):
        if item.when and isinstance(item, NetworkSpec) and item.repeat != 0:
            yield from _head_candidates(_items(item, f"{where}.layers"))
        elif item.when and isinstance(item, LayerSpec) and _declared(item, where).keys() & shapes.OUTPUT_SIZES:
            yield item


def _factory(spec: LayerSpec, where: str) -> Any:
    return imports.locate(spec.layer, f"{where}._target_") if "." in spec.layer else find_layer(spec.layer, where)


def _constructor(spec: LayerSpec, where: str) -> Any:
    return constructor(spec.layer) if spec.layer in BUILTIN else _factory(spec, where)


def _declared(spec: LayerSpec, where: str) -> Mapping[str, inspect.Parameter]:
    return imports.parameters(_constructor(spec, where)) or {}


def _arity(factory: Any, builtin: bool) -> tuple[int, float]:
    """How many inputs a layer takes, at least and at most. torch's optional ones (states, masks) are not counted."""
    if not hasattr(factory, "forward"):
        return 1, 1
    declared = list((imports.parameters(factory.forward) or {}).values())[1:]
    named = [param for param in declared if param.kind in (param.POSITIONAL_ONLY, param.POSITIONAL_OR_KEYWORD)]
    min_inputs = max(sum(param.default is param.empty for param in named), 1)
    if any(param.kind is param.VAR_POSITIONAL for param in declared):
        return min_inputs, float("inf")
    return min_inputs, min_inputs if builtin else max(len(named), 1)


def _dry_run(module: nn.Module, examples: list[Any]) -> Any:
    """Run a layer in eval mode, and restore its modes and buffers. The inputs are cloned."""
    # Do not fork the random generators here: a lazy layer draws its initial weights in this forward pass.
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if not nn.parameter.is_lazy(buffer)}
    with torch.no_grad():
        output = module.eval()(*(example.clone() if isinstance(example, Tensor) else example for example in examples))
    for name, saved in buffers.items():
        owner, _, key = name.rpartition(".")
        if not torch.equal(module.get_buffer(name), saved):
            setattr(module.get_submodule(owner), key, saved)
    for submodule, training in modes:
        submodule.train(training)
    return output
