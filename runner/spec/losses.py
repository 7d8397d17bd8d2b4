"""A loss as data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from torch import Tensor, nn

from runner import imports
from runner.errors import UsageError, first_line, suggest
from runner.spec.arguments import convert_arguments, to_tensor, wants_tensor
from runner.spec.base import Spec, plain_copy
from runner.spec.fate_format import read_custom
from runner.spec.registry import BUILTIN
from runner.typed import Rule, check

LOSSES = {name: cls for name, cls in BUILTIN.items() if name.endswith("Loss")}

# torch notices a mistake in these only at the first step.
_RULES: dict[str, Any] = {
    "reduction": Literal["mean", "sum", "none", "batchmean"],
    "label_smoothing": Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)],
}


@dataclass
class LossSpec(Spec):
    """`name` is one of torch.nn's losses, or the dotted name of a class or of a function of output and target."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    where: str = field(default="loss", compare=False, repr=False)

    def __post_init__(self) -> None:
        self.arguments = plain_copy(self.arguments, self.where)

    def named_code(self) -> list[str]:
        return ([] if self.name in LOSSES else [self.name]) + list(imports.named_code(self.arguments))

    @property
    def builtin(self) -> bool:
        return not self.named_code()

    def build(self) -> Callable[..., Any]:
        """The loss. If it holds tensors, it is a module, and `to(device)` moves them."""
        if self.name in LOSSES:
            arguments = imports.instantiate(self._converted_arguments(), self.where)
            try:
                return LOSSES[self.name](**arguments)
            except (ValueError, TypeError, AssertionError) as error:
                raise UsageError(f"{self.where} ({self.name}) cannot be built: {first_line(error)}.") from error
        declared = imports.parameters(imports.locate(self.name, f"{self.where}._target_")) or {}
        tensors = {
            key: to_tensor(value, f"{self.where}.{key}")
            for key, value in self.arguments.items()
            if isinstance(value, list)
            and (key in ("weight", "pos_weight") or (key in declared and wants_tensor(declared[key].annotation)))
        }
        loss = imports.bind({"_target_": self.name} | self.arguments | tensors, self.where, positional=2)
        if not callable(loss):
            raise UsageError(f"{self.where}._target_: {self.name} must be callable with an output and a target.")
        return _WithTensors(loss, tensors) if tensors and hasattr(loss, "keywords") else loss

    def _converted_arguments(self) -> dict[str, Any]:
        imports.check_arguments(LOSSES[self.name], self.arguments, self.where)
        for key in self.arguments.keys() & _RULES:
            check(_RULES[key], self.arguments[key], f"{self.where}.{key}")
        return convert_arguments(LOSSES[self.name], self.arguments, self.where)

    def to_dict(self) -> dict[str, Any]:
        return plain_copy({"loss_fn" if self.name in LOSSES else "_target_": self.name} | self.arguments, self.where)

    @classmethod
    def from_dict(cls, raw: Any, where: str = "loss", default: str | None = None) -> Self:
        """Arguments that name no loss are for the one called `default`."""
        raw = check(dict[str, Any] | str, plain_copy(raw, where), where)
        raw = {"loss_fn": raw} if isinstance(raw, str) else raw
        if default and "_target_" not in raw:
            raw.setdefault("loss_fn", default)
        if ("loss_fn" in raw) == ("_target_" in raw):
            raise UsageError(f"{where}: needs either loss_fn, with a name such as MSELoss, or _target_.")
        if "_target_" in raw:
            name = imports.check_dotted_name(raw.pop("_target_"), f"{where}._target_")
            name = short if (short := name.removeprefix("torch.nn.")) in LOSSES else name
        elif (name := check(str, raw.pop("loss_fn"), f"{where}.loss_fn")) == "CustLoss":
            name, arguments = read_custom(raw, where)
            raw |= arguments
        elif (name := name.removeprefix("torch.nn.")) not in LOSSES:
            hint = suggest(name, LOSSES)
            raise UsageError(f"{where}: torch.nn has no loss {name!r}. {hint} A loss of your own needs _target_.")
        spec = cls(name, raw, where)
        if name in LOSSES:
            spec._converted_arguments()  # This raises for a wrong argument.
        return spec

    def to_fate(self) -> dict[str, Any]:
        if self.name in LOSSES:
            return self.to_dict()
        module, _, name = self.name.rpartition(".")
        custom = {"loss_module_name": module, "class_name": name, "param": self.arguments, "loss_fn": "CustLoss"}
        return plain_copy(custom, self.where)

    @classmethod
    def from_fate(cls, raw: Any, where: str = "loss") -> Self:
        return cls.from_dict(raw, where)


class _WithTensors(nn.Module):
    """A function whose tensor arguments are buffers, so that they can follow the model to its device."""

    def __init__(self, function: Callable[..., Any], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, output: Any, target: Any) -> Any:
        return self.function(output, target, **dict(self.named_buffers(recurse=False)))
