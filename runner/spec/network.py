"""Layers and networks as data. Reading a spec checks it, and imports none of the code that it names."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Self

from runner import imports
from runner.errors import UsageError, suggest
from runner.spec import fate_format
from runner.spec.arguments import convert_arguments
from runner.spec.base import Spec, plain_copy
from runner.spec.initializers import Initialize, read_initializer
from runner.spec.optimizers import OptimizerSpec
from runner.spec.registry import BUILTIN, constructor, find_layer, layer_defaults
from runner.spec.shapes import INFERRED
from runner.typed import Rule, check

if TYPE_CHECKING:
    from torch import Tensor

    from runner.spec.modules import Network

log = logging.getLogger(__name__)

MAX_REPEAT = 1_000
MAX_LAYERS = 10_000

_Repeat = Annotated[int, Rule(f"from 0 to the limit of {MAX_REPEAT:,}", lambda value: 0 <= value <= MAX_REPEAT)]
_Name = Annotated[str, Rule("a name without dots, and not a number", fate_format.is_layer_name)]
_KINDS = ("layer", "op", "_target_")
_SHARED = ("name", "inputs", "when", "initializer", "optimizer")
_RESERVED = (*_KINDS, *_SHARED, "arguments")


@dataclass(kw_only=True)
class _Item(Spec):
    """The options that layers and blocks share. An item with `when: false` is left out of the network."""

    name: str | None = None
    inputs: list[str] = field(default_factory=list)
    when: bool = True
    initializer: dict[str, Any] = field(default_factory=dict)
    optimizer: OptimizerSpec | None = None

    def _write_shared(self) -> dict[str, Any]:
        given = {key: getattr(self, key) for key in _SHARED if key != "when" and getattr(self, key)}
        return given if self.when else given | {"when": False}

    @staticmethod
    def _read_shared(raw: dict[str, Any], where: str) -> dict[str, Any]:
        """Pop the shared keys from `raw`, and return their checked values."""
        inputs = check(list[str] | str | None, raw.pop("inputs", None), f"{where}.inputs")
        initializer, optimizer = raw.pop("initializer", None) or {}, raw.pop("optimizer", None)
        read_initializer(initializer, f"{where}.initializer")
        return {
            "name": check(_Name | None, raw.pop("name", None), f"{where}.name"),
            "inputs": [inputs] if isinstance(inputs, str) else inputs or [],
            "when": check(bool, raw.pop("when", True), f"{where}.when"),
            "initializer": initializer,
            "optimizer": None if optimizer is None else OptimizerSpec.from_dict(optimizer, f"{where}.optimizer"),
        }

    def parts(self) -> list[LayerSpec | NetworkSpec]:
        raise NotImplementedError

    def walk(self) -> Iterator[_Item]:
        """This item and all within it, in order, apart from those with `when: false` or `repeat: 0`."""
        if self.when and getattr(self, "repeat", None) != 0:
            yield self
            for part in self.parts():
                yield from part.walk()

    def named_code(self) -> list[str]:
        """The user code that building would run: `_target_`s at any depth, and registered names."""
        found = []
        for item in self.walk():
            if isinstance(item, LayerSpec):
                found += [] if item.layer in BUILTIN else [item.layer]
                found += imports.named_code(item.arguments)
        return list(dict.fromkeys(found))

    @property
    def builtin(self) -> bool:
        return not self.named_code()

    def files(self) -> list[str]:
        """The files that `assign` initializers read."""
        entries = [entry for item in self.walk() for entry in read_initializer(item.initializer, "").values()]
        return list(dict.fromkeys(arguments["file"] for _, arguments in entries if arguments.get("file")))

    def _check_fate(self) -> None:
        if self.inputs or getattr(self, "residual", False):
            raise UsageError("A FATE network is a plain chain, so it cannot hold inputs or residual.")
        if self.optimizer:
            log.warning("FATE keeps the optimizer beside the network: write it with spec.optimizer.to_fate().")


@dataclass
class LayerSpec(_Item):
    """One layer: a name from the registry or a dotted name, with its constructor's arguments."""

    layer: str
    arguments: dict[str, Any] = field(default_factory=dict)
    _fate: dict[str, Any] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.initializer = plain_copy(self.initializer, self.layer)
        self.arguments = {
            key: value if isinstance(value, _Item) else plain_copy(value, key) for key, value in self.arguments.items()
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LayerSpec):
            return NotImplemented
        return (self.layer, self.settings, self._write_shared()) == (other.layer, other.settings, other._write_shared())

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments, plus the defaults in which we differ from torch or FATE, such as batch_first=True."""
        return layer_defaults(self.layer) | self.arguments

    def parts(self) -> list[LayerSpec | NetworkSpec]:
        """The arguments that are themselves layers."""
        return [value for value in self.arguments.values() if isinstance(value, LayerSpec | NetworkSpec)]

    def count(self) -> int:
        """The number of layers, for the size limit. An argument such as `num_layers` multiplies it."""
        repeats = [value for key, value in self.arguments.items() if key.startswith("num_") and key.endswith("_layers")]
        copies = sum(int(count) for count in repeats if isinstance(count, int | float) and 0 < count < float("inf"))
        return max(copies, 1) * max(sum(part.count() for part in self.parts()), 1)

    def to_dict(self) -> dict[str, Any]:
        inline = {key: value for key, value in self.arguments.items() if key not in _RESERVED}
        nested = {key: value for key, value in self.arguments.items() if key in _RESERVED}
        kind = {"_target_" if "." in self.layer else "layer": self.layer}
        return plain_copy(kind | inline | ({"arguments": nested} if nested else {}) | self._write_shared(), self.layer)

    @classmethod
    def from_dict(cls, raw: Any, where: str = "layer") -> Self:
        raw = check(dict[str, Any] | str, plain_copy(raw, where), where)
        raw = {"layer": raw} if isinstance(raw, str) else raw
        kinds = [key for key in _KINDS if key in raw]
        if len(kinds) != 1:
            raise UsageError(f"{where}: needs exactly one of layer, _target_ and layers, but has {list(raw)}.")
        layer, shared = raw.pop(kinds[0]), cls._read_shared(raw, where)
        arguments = check(dict[str, Any], raw.pop("arguments", {}), f"{where}.arguments")
        if layer == "CustModel":
            layer, arguments = fate_format.read_custom(raw, where)
        elif kinds == ["_target_"]:
            short = imports.check_dotted_name(layer, f"{where}._target_").removeprefix("torch.nn.")
            layer = short if short in BUILTIN else layer
        else:
            find_layer(layer, where)
        if layer == "Select" and "idx" in raw and "index" not in raw:
            raw["index"] = raw.pop("idx")
        raw |= arguments
        if "_target_" in raw:  # It would run code that `named_code` does not report.
            raise UsageError(f"{where}: _target_ cannot be the name of an argument.")
        nested = {key: _read_item(value, f"{where}.{key}") for key, value in raw.items() if _is_spec(value)}
        if layer in BUILTIN:
            inferred = [key for key in INFERRED if key in (imports.parameters(constructor(layer)) or ())]
            imports.check_arguments(constructor(layer), [*raw, *inferred], where)
            given = {key: value for key, value in raw.items() if value is not None or key not in inferred}
            convert_arguments(constructor(layer), given, where)
        return cls(layer, raw | nested, **shared)

    def to_fate(self) -> dict[str, Any]:
        self._check_fate()
        if self._fate is not None and dataclasses.replace(self, name=None) == self.from_fate(self._fate):
            return plain_copy(self._fate, self.layer)  # The layer is unchanged, so return what was read.
        return plain_copy(fate_format.write_layer(self.layer, self.settings, self.initializer), self.layer)

    @classmethod
    def from_fate(cls, raw: Any, where: str = "layer") -> Self:
        raw = plain_copy(raw, where)
        spec = cls.from_dict(fate_format.read_layer(raw, where), where)
        spec._fate = raw
        return spec


@dataclass
class NetworkSpec(_Item):
    """A list of layers. Within another network it is a block."""

    layers: list[LayerSpec | NetworkSpec] = field(default_factory=list)
    repeat: int | None = None
    residual: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.layers, list | tuple) or not all(isinstance(item, _Item) for item in self.layers):
            raise UsageError("NetworkSpec takes a list of LayerSpec and NetworkSpec. For plain data, use from_dict.")
        self.layers = list(self.layers)

    def parts(self) -> list[LayerSpec | NetworkSpec]:
        return self.layers

    def count(self) -> int:
        """The number of layers, including repeats. An empty block counts as one."""
        per_repeat = max(sum(part.count() for part in self.layers if part.when), 1)
        return max(per_repeat * (1 if self.repeat is None else self.repeat), 1)

    def check_size(self, where: str) -> None:
        if (count := self.count()) > MAX_LAYERS:
            raise UsageError(f"{where}: comes to {count:,} layers with its repeats, and the limit is {MAX_LAYERS:,}.")

    def append(self, item: LayerSpec | NetworkSpec) -> Self:
        """Add a copy of a layer, or of a network's layers. A network that has no optimizer adopts the item's."""
        if not isinstance(item, LayerSpec | NetworkSpec):
            raise UsageError(f"Only a LayerSpec or a NetworkSpec can be appended, but got {item!r}.")
        item = type(item).from_dict(item.to_dict())
        self.optimizer = self.optimizer or item.optimizer
        is_chain = isinstance(item, NetworkSpec) and item.to_dict().keys() <= {"layers", "optimizer"}
        self.layers += item.parts() if is_chain else [item]
        return self

    def build(
        self,
        inputs: Mapping[str, Tensor] | None = None,
        *,
        out_features: int | None = None,
        initialize: Initialize = True,
        sizes: Mapping[str, int] | None = None,
        where: str = "model.layers",
    ) -> Network:
        """The module, on the CPU. Missing sizes come from the example `inputs`; the first layer reads the first.

        `out_features` is for the last layer that has an output size, and `sizes` has each field's vocabulary size.
        """
        from runner.spec.builder import Builder

        return Builder(inputs or {}, sizes or {}, initialize).build(self, out_features, where)

    def to_dict(self) -> dict[str, Any]:
        repeat = {} if self.repeat is None else {"repeat": self.repeat}
        residual = {"residual": True} if self.residual else {}
        return plain_copy({"layers": self.layers} | repeat | residual | self._write_shared(), "layers")

    @classmethod
    def from_dict(cls, raw: Any, where: str = "model.layers") -> Self:
        """From a list of layers, a block, or FATE's `nn_define`."""
        raw = check(list[Any] | dict[str, Any], plain_copy(raw, where), where)
        if isinstance(raw, list):
            spec = cls([_read_item(item, f"{where}[{index}]") for index, item in enumerate(raw)])
        elif "layers" not in raw or _is_spec(raw["layers"]):
            if not all(isinstance(value, dict) for value in raw.values()):
                raise UsageError(f"{where}: expected a list of layers such as [Flatten,Linear], but got {raw!r}.")
            spec = cls.from_fate(raw, where)
        else:
            spec = cls(
                cls.from_dict(check(list[Any], raw.pop("layers"), f"{where}.layers"), f"{where}.layers").layers,
                check(_Repeat | None, raw.pop("repeat", None), f"{where}.repeat"),
                check(bool, raw.pop("residual", False), f"{where}.residual"),
                **cls._read_shared(raw, where),
            )
            if raw:
                key = next(iter(raw))
                hint = suggest(key, ("repeat", "residual", *_SHARED))
                raise UsageError(f"{where}.{key}: a block has no such key. {hint}")
        spec.check_size(where)
        return spec

    def to_fate(self) -> dict[str, Any]:
        """An `nn_define`, with blocks and repeats written out."""
        return {f"{index}-{layer.name or index}": layer.to_fate() for index, layer in enumerate(self._unrolled())}

    def _unrolled(self) -> Iterator[LayerSpec]:
        self._check_fate()
        if self.initializer:
            raise UsageError("FATE has no initializer for a block. Give one to each of its layers.")
        for item in self.layers * (1 if self.repeat is None else self.repeat):
            if item.when:
                yield from item._unrolled() if isinstance(item, NetworkSpec) else [item]

    @classmethod
    def from_fate(cls, raw: Any, where: str = "nn_define") -> Self:
        raw = plain_copy(raw, where)
        if isinstance(raw, list):
            raise UsageError(f"{where}: a list of layers is FATE's form from before 1.10, which is not supported.")
        if "keras_version" in check(dict[str, Any], raw, where):
            raise UsageError(f"{where}: this is a Keras network, and only PyTorch networks are supported.")
        spec = cls()
        for key, name in fate_format.read_keys(list(raw)):
            spec.layers.append(LayerSpec.from_fate(raw[key], f"{where}.{key}"))
            spec.layers[-1].name = name
        spec.check_size(where)
        return spec


def _is_spec(value: Any) -> bool:
    if not isinstance(value, dict) or "_target_" in value:
        return False
    return isinstance(value.get("layer", value.get("op")), str) or isinstance(value.get("layers"), list)


def _read_item(raw: Any, where: str) -> LayerSpec | NetworkSpec:
    is_block = isinstance(raw, dict) and "layers" in raw and not any(key in raw for key in _KINDS)
    return (NetworkSpec if is_block else LayerSpec).from_dict(raw, where)
