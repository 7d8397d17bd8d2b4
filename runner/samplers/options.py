"""The config group `sampler`, validated. It imports no heavy library."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias

from runner import imports, typed
from runner.errors import UsageError, suggest
from runner.typed import Count


@dataclass(frozen=True)
class PlainOptions:
    kind: Literal["shuffle", "large"] = "shuffle"


@dataclass(frozen=True)
class ValueOptions:
    """A sampler that needs a value for each row: its class, its weight or its length."""

    kind: Literal["balanced", "weighted", "bucket"]
    column: str | int | None = None
    function: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.column is not None and self.function is not None:
            raise UsageError("sampler: set column or function, not both.")
        if self.kind == "weighted" and self.column is None and self.function is None:
            raise UsageError(
                "sampler.column: sampler=weighted needs each row's weight. Name the column that holds it, or set "
                "sampler.function to the dotted name of a function of an example."
            )
        if isinstance(self.function, str):
            imports.check_dotted_name(self.function, "sampler.function")

    @property
    def node(self) -> dict[str, Any] | None:
        return {"_target_": self.function} if isinstance(self.function, str) else self.function

    @property
    def key(self) -> str:
        """The key to blame for a wrong value."""
        return "sampler.column" if self.function is None else "sampler.function"


@dataclass(frozen=True)
class BucketOptions(ValueOptions):
    max_tokens: Count | None = None


@dataclass(frozen=True)
class CustomOptions:
    node: dict[str, Any]
    kind: Literal["custom"] = "custom"


SamplerOptions: TypeAlias = PlainOptions | ValueOptions | CustomOptions

_KINDS: dict[str, type[PlainOptions | ValueOptions]] = {
    "shuffle": PlainOptions,
    "balanced": ValueOptions,
    "weighted": ValueOptions,
    "bucket": BucketOptions,
    "large": PlainOptions,
}


def parse_sampler(raw: Any) -> SamplerOptions:
    if raw is None:
        return PlainOptions()
    if not isinstance(raw, Mapping):
        raise UsageError(
            f"sampler: expected a mapping, but got {raw!r}. Choose one with, say, sampler=balanced; "
            "in an experiment file, with `defaults: [override /sampler: balanced]`."
        )
    if "_target_" in raw:
        imports.check_dotted_name(raw["_target_"], "sampler._target_")
        return CustomOptions(dict(raw))
    kind = raw.get("kind")
    if kind is None:
        raise UsageError(
            f"sampler: choose one of {', '.join(_KINDS)} with sampler=..., or set sampler._target_. This key says "
            "which rows are trained on, so a value of your own needs another name."
        )
    if not isinstance(kind, str) or kind not in _KINDS:
        raise UsageError(f"sampler.kind: there is no kind {kind!r}. {suggest(kind, _KINDS)}")
    for key in raw:
        if key in _keys(BucketOptions) and key not in _keys(_KINDS[kind]):
            raise UsageError(
                f"sampler.{key}: sampler={kind} has no such key. If an experiment sets it, add '~sampler.{key}'."
            )
    return typed.parse(_KINDS[kind], raw, "sampler")


def _keys(options: type[PlainOptions | ValueOptions]) -> list[str]:
    return [field.name for field in fields(options)]


def has_token_budget(options: SamplerOptions) -> bool:
    return isinstance(options, BucketOptions) and options.max_tokens is not None


def named_code(options: SamplerOptions) -> list[str]:
    return [] if isinstance(options, PlainOptions) else list(imports.named_code(options.node))
